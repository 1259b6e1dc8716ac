"""The main job on a small model, with no download."""

import numpy as np
import onnx

from .. import compiler

# In bfloat16, `hidden` passes float16's limit, and the norm brings it back, as in T5.
_GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
demo ({dtype}[4, 60] x) => ({dtype}[4, 10] scores) {{
    padded = Pad(x, pads, fill)
    hidden = MatMul(padded, w1)
    active = Relu(hidden)
    normed = LayerNormalization(active, gain)
    logits = MatMul(normed, w2)
    scores = Softmax(logits)
}}
"""


def small_model(dtype: str) -> onnx.ModelProto:
    """Build the model with the same numbers, under any dtype's name."""
    rng = np.random.default_rng(0)
    weights = {
        "fill": np.array(-1.0),
        "w1": rng.normal(scale=500, size=(64, 128)),
        "gain": np.ones(128),
        "w2": rng.normal(scale=0.1, size=(128, 10)),
    }
    arrays = {name: array.astype("bfloat16").astype(dtype) for name, array in weights.items()}
    arrays["pads"] = np.array([0, 2, 0, 2])
    model = onnx.parser.parse_model(_GRAPH.format(dtype=dtype.removesuffix("32")))
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
    return model


def show_demo() -> bool:
    """Print the demo, and return whether the legalized model passes its check."""
    feeds = {"x": np.random.default_rng(1).normal(scale=20, size=(4, 60))}
    source = small_model("bfloat16")

    def show_scores(outputs: dict[str, np.ndarray]) -> None:
        print("scores:", " ".join(f"{score:.4f}" for score in outputs["scores"][0]))

    print("1. A bfloat16 model: pad, matmul, relu, layer norm, matmul, softmax. In NumPy:\n")
    show_scores(compiler.evaluate(source, feeds))

    print("\n2. With bfloat16 renamed to float16:\n")
    renamed = compiler.compile(small_model("float16"))
    show_scores(renamed.run(feeds))
    print(renamed.check(feeds))

    print("\n3. With dp.compile(model), where no input overflows:\n")
    model = compiler.compile(source)
    show_scores(model.run(feeds))
    check = model.check(feeds)
    print(check)

    print('4. In float32, with precision="mixed" and input_ranges={"x": (-1, 1)}:\n')
    print(compiler.explain(small_model("float32"), precision="mixed", input_ranges={"x": (-1, 1)}))
    return check.ok
