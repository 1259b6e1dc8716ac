"""What TVM's own ONNX importers get wrong, or cannot import, with the right values."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import (
    assert_close,
    assert_identical,
    bfloat16,
    compiled,
    noise,
    one_node,
    parse,
    reference,
)

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir

OTHER_FLOATS = ["float16", "bfloat16", "float64"]


def assert_as_reference(model, feeds, dtype, tolerance=None, atol=0):
    got = compiled(model)(feeds)
    assert {array.dtype.name for array in got} == {dtype}
    assert_close(got, reference(model, feeds), tolerance, atol=atol)


@pytest.mark.parametrize("dtype", OTHER_FLOATS)
def test_constants_inside_an_op_follow_its_dtype(dtype):
    model = parse("""(float[2, 3, 2, 2] x) => (a, b, c, d, e, f) {
        a = Elu<alpha = 0.75>(x)
        b = Selu(x)
        c = ThresholdedRelu<alpha = 0.5>(x)
        d = Softsign(x)
        e = HardSigmoid(x)
        f = HardSwish(x)
    }""")
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].type.tensor_type.elem_type = code
    x = noise(2, 3, 2, 2, dtype=dtype)
    # The reference rounds HardSwish's 1/6 to float32.
    of_hard_swish = dtypes.widen(x) ** 2 * abs(float(np.float32(1 / 6)) - 1 / 6)
    assert_as_reference(model, {"x": x}, dtype, atol=[0, 0, 0, 0, 0, of_hard_swish])


@pytest.mark.parametrize("dtype", OTHER_FLOATS)
def test_constants_inside_a_norm_or_a_pool_follow_its_dtype(dtype):
    model = parse("""(float[2, 3, 2, 2] x) => (a, b, c) {
        a = LRN<size = 3, alpha = 0.75, beta = 0.5>(x)
        b = MeanVarianceNormalization(x)
        c = LpPool<kernel_shape = [2, 2], p = 3>(x)
    }""")
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.input[0].type.tensor_type.elem_type = code
    narrow = noise(2, 3, 2, 2, dtype=dtype)
    x, axes = dtypes.widen(narrow), (0, 2, 3)
    squares = np.pad(x**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    want = [
        x / np.sqrt(1 + 0.25 * (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:])),
        (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9),
        np.cbrt((abs(x) ** 3).sum((2, 3), keepdims=True)),
    ]
    got = compiled(model)({"x": narrow})
    assert {array.dtype.name for array in got} == {dtype}
    assert_close(got, want)


@pytest.mark.parametrize(
    ("base", "exponent", "want"),
    [
        (np.int64([3, -7, 2]), np.int64([39, 21, 62]), [3**39, -(7**21), 2**62]),
        (np.int32([3, 46340]), np.uint8([19, 2]), [3**19, 46340**2]),
        (np.int32([9, 2]), np.float32([0.5, 30]), [3, 2**30]),
        (np.float16([-1, 2]), np.int64([2049, -3]), [-1, 0.125]),
        (np.array([16, 2], bfloat16), np.float32([0.25, 100]), [2, 2.0**100]),
    ],
)
def test_power_of_two_dtypes(base, exponent, want):
    feeds = {"base": base, "exponent": exponent}
    assert_identical(compiled(one_node("Pow", feeds))(feeds), [np.array(want, base.dtype)])


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_batch_norm_with_float32_statistics(dtype):
    feeds = {"x": noise(2, 2, 3, dtype=dtype) * np.array(1000, dtype)}
    parameters = {"scale": [1, 2], "bias": [0, 1], "mean": [10, -5], "variance": [1e6, 4e6]}
    constants = {name: np.float32(numbers) for name, numbers in parameters.items()}
    assert_as_reference(one_node("BatchNormalization", feeds, constants), feeds, dtype)


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_quantization_with_a_16_bit_scale(dtype):
    model = parse(
        f"""({dtype}[5] x) => (q, y) {{
            q = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(q, scale, zero)
        }}""",
        scale=np.array(0.25, dtype),
        zero=np.uint8(100),
    )
    got = compiled(model)({"x": np.array([-1000, -0.375, 0.125, 1, 1000], dtype)})
    want = [np.uint8([0, 98, 100, 104, 255]), np.array([-25, -0.5, 0, 1, 38.75], dtype)]
    assert_identical(got, want)


def test_quantized_product_with_float16_scales():
    a, b = noise(3, 64, dtype="int8"), noise(64, 2, dtype="int8")
    small = np.float16(2**-13)  # the product of two is zero in float16
    constants = {"sa": small, "za": np.int8(1), "b": b, "sb": small, "zb": np.int8(-2)}
    constants |= {"sy": np.float16(2**-20), "zy": np.int8(3)}
    total = (a.astype(int) - 1) @ (b.astype(int) + 2)
    want = np.clip(np.round(total / 64) + 3, -128, 127).astype("int8")
    assert_identical(compiled(one_node("QLinearMatMul", {"a": a}, constants))({"a": a}), [want])


def test_integer_product_of_unsigned_with_signed():
    feeds = {"a": np.full((2, 300), 255, "uint8"), "zero": np.array(3, "uint8")}
    b = np.tile(np.int8([-128, 127]), (300, 1))
    model = one_node("MatMulInteger", feeds, {"b": b}, inputs=["a", "b", "zero"])
    assert_identical(compiled(model)(feeds), [np.int32([[-128, 127]] * 2) * 252 * 300])


def test_no_op_is_hidden_from_the_passes():
    model = parse(
        """(bfloat16[1, 1, 2, 2] x, bfloat16 high) => (y) {
            a = Pad<mode = "reflect">(x, pads)
            b = Clip(a, , high)
            c = CumSum<reverse = 1>(b, axis)
            d = Tile(c, repeats)
            e = Resize<mode = "linear">(d, , scales)
            y = Einsum<equation = "abij,abkj->ik">(e, e)
        }""",
        pads=[0, 0, 1, 0, 0, 0, 0, 1],
        axis=3,
        repeats=[1, 1, 2, 1],
        scales=np.float32([1, 1, 1, 2]),
    )
    assert "call_tir" not in str(dp.from_onnx(model))
    assert not [node for node in tvm_ir.read(dp.from_onnx(model)).walk() if node.pinned]
    feeds = {"x": np.array([[[[1, 2], [3, 9]]]], bfloat16), "high": np.array(4, bfloat16)}
    assert_as_reference(model, feeds, "bfloat16")


def test_names_stay_as_the_model_spells_them():
    model = parse("""(float[2] "in:0", float[2] "in_0") => ("z/y.1", "a b") {
        "layer/sum:0" = Sub("in:0", "in_0")
        "z/y.1" = Relu("layer/sum:0")
        "a b" = Neg("layer/sum:0")
    }""")
    outputs = dp.compile(model).run({"in:0": [3, 1], "in_0": [1, 2]})
    assert [(k, v.tolist()) for k, v in outputs.items()] == [("z/y.1", [2, 0]), ("a b", [-2, 1])]
    assert "layer/sum:0" in [value.name for value in tvm_ir.read(dp.from_onnx(model)).values()]


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.slow_on_relay
def test_pads_and_their_value_may_come_at_run_time(mode):
    x, value = np.int64([[1, 2, 3], [4, 5, 2**62 + 1]]), np.array(2**53 + 1)
    feeds = {"x": x, "pads": np.zeros(2, int), "value": value}
    run = compiled(one_node("Pad", feeds, {"axes": [-1]}, mode=mode))
    options = {"constant_values": value} if mode == "constant" else {}
    for pads in [0, 0], [2, 5]:
        assert_identical(run(feeds | {"pads": pads}), [np.pad(x, [[0, 0], pads], mode, **options)])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8", "uint64"])
def test_clip_with_either_bound_or_both(dtype):
    x, low, high = np.array([0, 3, 9], dtype), np.array(2, dtype), np.array(5, dtype)
    feeds = {"x": x, "low": low}
    model = one_node("Clip", feeds, {"high": high}, outputs=["both"])
    for name, inputs in ("below", ["x", "", "high"]), ("above", ["x", "low"]):
        model.graph.node.append(helper.make_node("Clip", inputs, [name]))
        model.graph.output.add(name=name)
    assert_identical(compiled(model)(feeds), np.array([[2, 3, 5], [0, 3, 5], [2, 3, 9]], dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.slow_on_relay
def test_sampling_keeps_its_dtype(dtype):
    feeds = {"x": noise(1, 2, 4, 4, dtype=dtype), "grid": noise(1, 2, 3, 2, dtype=dtype)}
    tolerance = 1e-6 if dtype == "float64" else None  # the reference has steps in float32
    assert_as_reference(one_node("GridSample", feeds), feeds, dtype, tolerance)
    feeds = {"x": feeds["x"], "boxes": np.array([[0, 0.5, 3, 2.5]], dtype), "images": np.int64([0])}
    model = one_node("RoiAlign", feeds, output_height=2, output_width=2, sampling_ratio=2)
    assert_as_reference(model, feeds, dtype, tolerance)


@pytest.mark.parametrize("values", [np.array([0.5, 3e38], bfloat16), np.int64([-1, 2**53 + 1])])
def test_one_hot_keeps_its_dtype(values):
    feeds = {"indices": np.int64([0, -1, 7])}
    model = one_node("OneHot", feeds, {"depth": 3, "values": values})
    assert_identical(compiled(model)(feeds), [values[[[1, 0, 0], [0, 0, 1], [0, 0, 0]]]])


@pytest.mark.parametrize("dtype", dtypes.HALVES)
@pytest.mark.parametrize("raw", [True, False])
def test_both_encodings_of_16_bit_constants(dtype, raw):
    def encoded(name, array):
        tensor = numpy_helper.from_array(array, name)
        if not raw:
            tensor.ClearField("raw_data")
            tensor.int32_data.extend(array.view("uint16").tolist())
        return tensor

    numbers = np.array([0.1, -3, dtypes.limits(dtype)[1]], dtype)
    model = one_node("Identity", {}, {"shape": [2]}, inputs=["w"], outputs=["a"])
    model.graph.initializer.append(encoded("w", numbers))
    model.graph.node.extend([
        helper.make_node("Constant", [], ["b"], value=encoded("", numbers)),
        helper.make_node("ConstantOfShape", ["shape"], ["c"], value=encoded("", numbers[:1])),
    ])  # fmt: skip
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, "bc"))
    assert_identical(compiled(model)({}), [numbers, numbers, numbers[[0, 0]]])


@pytest.mark.parametrize("number", [np.int64(2**53 + 1), np.uint64(2**63 + 1), np.float64(0.1)])
def test_no_constant_loses_a_bit(number):
    zero = np.zeros(1, number.dtype)
    model = parse(
        f"""({number.dtype.name.replace("float64", "double")}[1] x) => (a, b, c, d, e) {{
            a = Add(x, number)
            b = Pad(x, pads, number)
            c = Clip(x, number)
            d = Add(zero, number)
            e = Expand(number, pads)
        }}""",
        number=number,
        zero=zero,
        pads=[1, 1],
    )
    one = zero + number
    want = [one, np.concatenate([one, zero, one]), one, one, one[None]]
    assert_identical(compiled(model)({"x": zero}), want)


def test_mean_over_axes_that_are_an_input():
    feeds = {"x": noise(2, 3, 4, 5)}
    model = one_node("ReduceMean", feeds, {"axes": [-1, -2]})
    assert_close(compiled(model)(feeds), [feeds["x"].mean((2, 3), keepdims=True)])


def test_erf_of_a_symbolic_length():
    model = parse("(float[1, length, 4] x) => (y) { y = Erf(x) }")
    run = compiled(model)
    for feeds in {"x": noise(1, 1, 4)}, {"x": noise(1, 9, 4)}:
        assert_close(run(feeds), reference(model, feeds))


def test_erf_has_the_precision_of_float64():
    x = np.array([*np.linspace(-7, 7, 57), 1e-200, np.inf, np.nan])
    (got,) = compiled(one_node("Erf", {"x": x}))({"x": x})
    np.testing.assert_allclose(got, list(map(math.erf, x)), rtol=1e-14)


def test_the_remainder_of_floats_is_exact():
    feeds = {"a": np.float32([-3, 3, 1e10, -1e10]), "b": np.float32([np.inf, np.inf, 7, 7])}
    got = compiled(one_node("Mod", feeds, opset=28))(feeds)
    assert_identical(got, [np.float32([np.inf, 3, 4, 3])])


def test_sign_of_unsigned_integers():
    feeds = {"x": np.uint64([0, 1, 2**63 + 1])}
    assert_identical(compiled(one_node("Sign", feeds))(feeds), [np.uint64([0, 1, 1])])


def test_bitwise_not_of_a_symbolic_length():
    x = np.uint8([0, 5, 255])
    assert_identical(compiled(parse("(uint8[n] x) => (y) { y = BitwiseNot(x) }"))({"x": x}), [~x])


@pytest.mark.parametrize("shape", ["batch, 2, 3, 4", "1, 2, height, 4"])
def test_transposed_convolution_of_a_symbolic_size(shape):
    attributes = "strides = [2, 3], dilations = [2, 1], pads = [1, 2, 0, 1]"
    text = f"(float[{shape}] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    model = parse(text, w=noise(2, 3, 3, 2))
    assert_as_reference(model, {"x": noise(1, 2, 3, 4)}, "float32")


def test_round_takes_ties_to_even():
    ties = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2**23 - 0.5])
    beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([ties, *beside, np.float32([2**23 + 1, -1e-30, np.inf, np.nan])])
    assert_identical(compiled(one_node("Round", {"x": x}))({"x": x}), [np.rint(x)])


def test_a_width_that_the_schema_does_not_list():
    """PyTorch exports bfloat16 convolutions in opsets whose Conv takes none."""
    feeds = {"x": noise(1, 2, 4, 4, dtype="bfloat16")}
    model = one_node("Conv", feeds, {"w": noise(3, 2, 3, 3, dtype="bfloat16")}, opset=18)
    assert_as_reference(model, feeds, "bfloat16")


def test_dtypes_that_attributes_hold():
    model = parse(f"""(float[2, 2] x) => (a, b) {{
        a = EyeLike<dtype = {TensorProto.BFLOAT16}, k = 1>(x)
        b = Cast<to = {TensorProto.UINT16}>(x)
    }}""")
    got = compiled(model)({"x": np.float32([[0, 1.9], [2, 65535]])})
    assert_identical(got, [np.eye(2, k=1, dtype=bfloat16), np.uint16([[0, 1], [2, 65535]])])


@pytest.mark.parametrize("batch", ["", "1,"], ids=["matrices", "stacks"])
def test_a_product_of_sizes_that_differ_at_run_time_is_an_error(batch):
    run = compiled(
        parse(f"(float[{batch}2,j] a, float[{batch}k,3] b) => (y) {{ y = MatMul(a, b) }}")
    )
    a, b = (x[None] if batch else x for x in (noise(2, 5), noise(5, 3)))
    assert_close(run({"a": a, "b": b}), [a @ b])
    with pytest.raises(dp.Error):
        run({"a": a, "b": b[..., 1:, :]})


@pytest.mark.parametrize("joining", ["Concat<axis = 1>(x, rows)", "Concat<axis = 1>(rows, x)"])
def test_a_size_that_must_equal_an_expression_of_itself(joining):
    table, x = noise(16, 3), noise(5, 3)
    text = f"""(float[n,3] x) => (y) {{
        n = Shape<end = 1>(x)  rows = Slice(table, zero, n)  y = {joining}
    }}"""
    run = compiled(parse(text, table=table, zero=np.array([0])))
    parts = [x, table[:5]][:: 1 if "(x" in joining else -1]
    assert_identical(run({"x": x}), [np.concatenate(parts, 1)])
    with pytest.raises(dp.Error):
        run({"x": noise(17, 3)})


def test_a_recurrent_softplus_keeps_the_digits_of_float64():
    x, weights = np.full((1, 1, 1), 21.0), {"w": np.ones((1, 1, 1)), "r": np.zeros((1, 1, 1))}
    model = one_node("RNN", {"x": x}, weights, hidden_size=1, activations=["Softplus"])
    assert_close(compiled(model)({"x": x}), [np.logaddexp(x, 0)[None]])
