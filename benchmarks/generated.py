"""ONNX models with seeded weights: a way to write them, a transformer, and a chain of layers."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

OPS_PER_LAYER = 20


class Writer:
    """Weights go straight to the external data file, so that a model may be larger than memory."""

    def __init__(self, path: Path, dtype: str) -> None:
        self.path, self.data = path, path.with_suffix(".data")
        self.dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)
        self.data.write_bytes(b"")

    def op(self, name: str, *inputs: str, **attrs: object) -> str:
        result = f"{name}{len(self.nodes)}"
        self.nodes.append(helper.make_node(name, inputs, [result], **attrs))
        return result

    def constant(self, array: np.ndarray) -> str:
        tensor = numpy_helper.from_array(array, f"constant{len(self.tensors)}")
        if array.nbytes > 1024:
            with self.data.open("ab") as file:
                place = file.tell(), file.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, self.data.name, *place)
            tensor.ClearField("raw_data")
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())  # frees the bytes
        self.tensors.append(tensor)
        return tensor.name

    def weight(self, *shape: int, depth: int = 1) -> str:
        numbers = (self.rng.random(shape, "float32") - 0.5) * math.sqrt(12 / depth)
        return self.constant(numbers.astype(self.dtype))

    def save(self, shapes: dict[str, tuple[int | str, ...]], ranks: dict[str, int]) -> Path:
        """The inputs' shapes, and the outputs' ranks."""
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        inputs = [helper.make_tensor_value_info(name, element, x) for name, x in shapes.items()]
        outputs = [
            helper.make_tensor_value_info(name, element, [None] * n) for name, n in ranks.items()
        ]
        graph = helper.make_graph(self.nodes, self.path.stem, inputs, outputs, self.tensors)
        opsets = [helper.make_opsetid("", 20)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        self.path.write_bytes(model.SerializeToString())
        return self.path


def transformer(path: Path, layers: int, width: int, heads: int, dtype: str = "bfloat16") -> Path:
    """Writes an encoder that takes `x` of shape (batch, length, width)."""
    writer = Writer(path, dtype)
    op, x = writer.op, "x"
    split, join = (writer.constant(np.array(s)) for s in ([0, 0, heads, -1], [0, 0, width]))

    def dense(x: str, rows: int, columns: int, spread: int = 1) -> str:
        return op("MatMul", x, writer.weight(rows, columns, depth=rows * spread))

    def by_head(x: str, order: list[int], spread: int = 1) -> str:
        return op("Transpose", op("Reshape", dense(x, width, width, spread), split), perm=order)

    for _ in range(layers):
        query = by_head(x, [0, 2, 1, 3], spread=width // heads)
        scores = op("Softmax", op("MatMul", query, by_head(x, [0, 2, 3, 1])))
        mixed = op("Transpose", op("MatMul", scores, by_head(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = op("Add", x, dense(op("Reshape", mixed, join), width, width))
        hidden = dense(op("Gelu", dense(x, width, 4 * width)), 4 * width, width)
        x = op("LayerNormalization", hidden, writer.weight(width), writer.weight(width))
    assert len(writer.nodes) == layers * OPS_PER_LAYER
    return writer.save({"x": ("batch", "length", width)}, {x: 3})


def chain(path: Path, nodes: int, width: int) -> Path:
    """Writes float32 dense layers on such an `x`. No norm bounds them, so they need scales."""
    writer, x = Writer(path, "float32"), "x"
    while len(writer.nodes) < nodes:
        product = writer.op("MatMul", x, writer.weight(width, width, depth=width))
        x = writer.op("Relu", writer.op("Add", product, writer.weight(width)))
    return writer.save({"x": ("batch", "length", width)}, {x: 3})
