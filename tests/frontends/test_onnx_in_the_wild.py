"""What converters, optimizers and exporters write, and the spec leaves open or forbids."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import assert_close, assert_identical, compiled, noise, one_node, parse
from onnxruntime.transformers.float16 import convert_float_to_float16

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes

HALF = noise(2, 3, dtype="float16")
WIDE = dtypes.widen(HALF)


def assert_as_onnx_runtime(model, feeds, atol=0):
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_close(compiled(model)(feeds), want, atol=atol)


@pytest.mark.parametrize(("size", "corners"), [([1, 1, 2, 3], 1), ([2, 1, 1, 3, 2], 0)])
def test_affine_grid(size, corners):
    feeds = {"theta": noise(size[0], len(size) - 2, len(size) - 1)}
    model = one_node("AffineGrid", feeds, {"size": size}, align_corners=corners)
    assert_as_onnx_runtime(model, feeds, atol=1e-6)  # terms cancel


def test_an_affine_grid_whose_corners_coincide_is_refused():
    model = one_node("AffineGrid", {"t": noise(2, 2, 3)}, {"size": [2, 1, 1, 3]}, align_corners=1)
    with pytest.raises(dp.Error, match="align_corners is ambiguous"):
        dp.from_onnx(model)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("auto_pad", ["", "VALID"])
def test_an_auto_pad_that_pads_nothing_keeps_ceil_mode(op, auto_pad):
    feeds, window = {"x": abs(noise(1, 1, 5, 6))}, {"kernel_shape": [2, 2], "strides": [2, 2]}
    assert_as_onnx_runtime(one_node(op, feeds, auto_pad=auto_pad, ceil_mode=1, **window), feeds)


@pytest.mark.parametrize(
    ("scales", "transformation", "rounding"),
    [
        ([1, 1, 0.7, 0.6], "asymmetric", "floor"),
        ([1, 1, 2, 2], "tf_half_pixel_for_nn", "round_prefer_ceil"),
    ],
)
def test_nearest_resize(scales, transformation, rounding):
    feeds, given = {"x": noise(2, 3, 10, 10)}, {"roi": np.float32([]), "s": np.float32(scales)}
    how = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    assert_as_onnx_runtime(one_node("Resize", feeds, given, opset=11, **how), feeds)


def test_squeeze_with_an_empty_list_of_axes():
    feeds = {"x": noise(1, 3, 1)}
    model = one_node("Squeeze", feeds, opset=11)
    model.graph.node[0].attribute.add(name="axes", type="INTS")
    assert_as_onnx_runtime(model, feeds)


@pytest.mark.parametrize("shape", ["3,3", "n,m"])
def test_gather_elements_with_smaller_indices(shape):
    model = parse(f"(float[{shape}] x) => (y) {{ y = GatherElements(x, i) }}", i=[[2, 0]])
    assert_as_onnx_runtime(model, {"x": noise(3, 3)})


@pytest.mark.parametrize("shape", ["2,3,4", "n,m,4"])
def test_scatter_elements_with_smaller_indices(shape):
    text = f"(float[{shape}] x) => (y) {{ y = ScatterElements<axis = 1>(x, i, u) }}"
    model = parse(text, i=[[[2, 0]], [[-2, 1]]], u=noise(2, 1, 2))
    assert_as_onnx_runtime(model, {"x": noise(2, 3, 4)})


def test_norms_that_an_optimizer_wrote_into_an_old_opset():
    text = """(float[2,3] x) => (float[2,3] y, float[2,1] inverse) {
        a = LayerNormalization<axis = -1, epsilon = 0.01>(x, gain, gain)
        y, inverse = SimplifiedLayerNormalization<epsilon = 0.1, stash_type = 1>(a, gain)
    }"""
    assert_as_onnx_runtime(parse(text, 14, gain=noise(3)), {"x": noise(2, 3)}, atol=1e-6)


def test_a_float32_constant_follows_float16_data():
    text = "(float16[2,3] x) => (y, z) { y = Mul(x, c)  z = Concat<axis = 0>(x, row) }"
    row = noise(1, 3)
    got = compiled(parse(text, c=np.float32(0.1), row=row))({"x": HALF})
    assert_identical(got, [np.float16(WIDE * np.float32(0.1)), np.float16([*WIDE, *row])])


def test_a_constant_that_float16_would_lose_keeps_float32():
    text = """(float16[2,3] x) => (float16[2,3] y, float16[2,3] p) {
        padded = Add(x, epsilon)
        y = Div(x, padded)
        masked = Add(x, mask)
        p = Softmax(masked)
    }"""
    model = parse(text, epsilon=np.float32(1e-12), mask=np.float32([-1e9] * 3))
    got = compiled(model)({"x": 0 * HALF})
    assert_identical(got, [0 * HALF, np.full((2, 3), 1 / 3, "float16")])


def test_a_cast_that_a_converter_left_at_float32():
    text = """(int64[2,3] i) => (float16[2,3] y) <float16[2,3] a> {
        a = Cast<to = 1>(i)
        y = Mul(a, w)
    }"""
    got = compiled(parse(text, w=HALF))({"i": np.full((2, 3), 3)})
    assert_identical(got, [np.float16(3 * WIDE)])


def test_an_output_that_is_still_declared_as_float32():
    model = parse("(float16[2,3] x) => (float[7] y) <float[9] a> { a = Neg(x)  y = Abs(a) }")
    assert_identical(compiled(model)({"x": HALF}), [np.float32(abs(HALF))])
    assert_close(dp.evaluate(model, {"x": HALF}).values(), [abs(WIDE)], tolerance=0)


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_what_onnx_runtimes_float16_converter_writes(keep_io_types):
    """It leaves the zeros of a ConstantOfShape without a value in float32."""
    text = """(float[2,3] x) => (float[2,3] y) {
        size = Shape(x)
        zeros = ConstantOfShape(size)
        a = Add(x, zeros)
        y = Max(a, floor)
    }"""
    model = parse(text, floor=np.float32(0.5))
    model = convert_float_to_float16(model, keep_io_types=keep_io_types)
    want = np.maximum(WIDE, 0.5).astype("float32" if keep_io_types else "float16")
    assert_identical(compiled(model)({"x": HALF}), [want])


def test_a_function_in_a_function_with_a_norm_and_a_default():
    text = """(float16[2,3] x) => (y) { y = local.Outer(x, gain) }
    <domain: "local", opset_import: ["": 14, "local": 1]>
    Outer(a, g) => (b) { n = SimplifiedLayerNormalization<epsilon = 0.0>(a, g)  b = local.Leak(n) }
    <domain: "local", opset_import: ["": 14]>
    Leak<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    normal = WIDE / np.sqrt(np.square(WIDE).mean(1, keepdims=True))
    got = compiled(parse(text, 14, gain=np.ones(3, "float16")))({"x": HALF})
    assert_close(got, [np.maximum(normal, normal / 2)])


def test_an_stft_of_a_signal_of_rank_2():
    constants = {"hop": np.int64(5), "window": np.hanning(8).astype("float32")}
    feeds = {"x": noise(2, 30)}
    assert_as_onnx_runtime(one_node("STFT", feeds, constants), feeds, atol=1e-5)


@pytest.mark.slow_on_relay
def test_a_squeeze_without_axes_of_a_symbolic_size_in_a_graph_without_a_name():
    model = parse("(float[n,1,3] x) => (y) { y = Squeeze(x) }")
    model.graph.ClearField("name")
    built = dp.compile(model)
    assert_close(built.run({"x": noise(2, 1, 3)}).values(), [noise(2, 1, 3)[:, 0]])
    with pytest.raises(dp.Error, match="symbolic sizes other than 1"):
        built.run({"x": noise(1, 1, 3)})
