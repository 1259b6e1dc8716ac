"""CastInputs and CastOutputs."""

import numpy as np
import pytest
from modules import IR, build, const, ops, pad, run_stock
from onnx_models import assert_close, assert_identical, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir

INF, NAN = float("inf"), float("nan")
X = noise(2, 3, dtype="float16")
TWO = parse(
    """(float16[2,3] x, int64[2] ids) => (scores, best) {
        scores = Gather(x, ids)
        best = ArgMax<axis=1>(scores)
    }"""
)
SCALES, ZEROS = np.float32([0.5, 0.25, 2]), np.int8([1, -2, 0])


def types(values):
    return [value.dtype for value in values]


@pytest.mark.parametrize(
    ("spec", "want"),
    [
        *((name, ["float32"] * 2) for name in ("FP32", "FLOAT32", "OutputType=FP32", np.float32)),
        (["bf16", None], ["bfloat16", "int64"]),
        ({"best": np.dtype("uint8")}, ["float16", "uint8"]),
        ({0: "double", "best": "int32"}, ["float64", "int32"]),
    ],
)
def test_output_specs(spec, want):
    program = tvm_ir.read(dp.CastOutputs(spec)(dp.from_onnx(TWO)))
    assert (types(program.main.outputs), program.output_names) == (want, ["scores", "best"])


def test_one_float_dtype_leaves_token_ids_alone():
    module = dp.CastInputs("float32")(dp.from_onnx(TWO))
    assert types(tvm_ir.read(module).main.inputs) == ["float32", "int64"]
    assert_identical(run_stock(module, X, [1, 0])[:1], [X[::-1]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dp.CastOutputs("float33"), "unknown dtype 'float33'; the dtypes are float16"),
        (lambda: dp.CastOutputs({"score": "half"}), "the outputs are 'scores', 'best'"),
        (lambda: dp.CastOutputs(["half"]), "1 dtypes for 2 outputs"),
        (lambda: dp.CastOutputs({0: "int8", "scores": "int16"}), "two dtypes"),
        (lambda: dp.CastInputs({2: "half"}), "the inputs are 'x', 'ids'"),
        (lambda: dp.CastOutputs(dp.Quantized("int8", 0)), "scale must be positive"),
        (lambda: dp.CastOutputs({0: dp.Quantized("int8", 1, 300)}), "zero point 300 is no int8"),
        (lambda: dp.CastOutputs({0: dp.Quantized("int8", [1, 2], axis=1)}), "no 2 positions"),
    ],
)
def test_bad_specs(make, message):
    with pytest.raises(dp.Error, match=message):
        make()(dp.from_onnx(TWO))


def test_nested_tuples_stay_nested():
    module = dp.CastOutputs(["float32", (None, "int8")])(build(lambda x: (x, (-x, x + x)), x=X))
    assert tvm_ir.read(module).main.output_layout == (None, (None, None))
    assert_identical(run_stock(module, X), [X.astype("f4"), -X, np.rint(X + X).astype("i1")])


@pytest.mark.parametrize("source", dtypes.FLOATS)
def test_floats_round_and_saturate_to_every_integer(source):
    x = np.array([0.5, 1.5, -2.5, 2.75, NAN, INF, -INF, 1024, -1024], source)
    module = build(lambda x: (x,) * len(dtypes.INTEGERS), x=x)
    want = [dtypes.saturate(np.rint(dtypes.widen(x)), dtype) for dtype in dtypes.INTEGERS]
    assert want[0].tolist() == [0, 2, -2, 3, 0, 127, -128, 127, -128]
    assert_identical(run_stock(dp.CastOutputs(list(dtypes.INTEGERS))(module), x), want)


def test_integers_saturate():
    x = np.array([-1, 300, 2**62])
    module = dp.CastOutputs(["uint8", "uint64"])(build(lambda x: (x, x), x=x))
    assert_identical(run_stock(module, x), [np.uint8([0, 255, 255]), np.uint64([0, 300, 2**62])])


def test_an_output_is_made_from_the_wide_value():
    x = np.full(3, 60000, "float16")
    for passes in [dp.WidenOps(), dp.CastOutputs("fp32")], [dp.CastOutputs("fp32"), dp.WidenOps()]:
        module = passes[1](passes[0](build(ops.sum, x=x)))
        assert_identical(run_stock(module, x), [np.float32(180000)])


def quantized(after, **constants):
    text = f"(float[2,3] x) => (y) {{ q = QuantizeLinear<axis=1>(x, scale, zero)  {after} }}"
    return parse(text, **{"scale": SCALES, "zero": ZEROS} | constants)


STEPS = np.float32([[1, -0.75, 4], [-3.5, 0.25, -6]])  # each a whole number of its scale


@pytest.mark.parametrize(
    ("source", "want"),
    [
        (quantized("y = Identity(q)"), STEPS),
        (quantized("y = Identity(q)", scale=np.float32(0.25), zero=np.uint8(100)), STEPS),
        (quantized("t = Transpose(q)  y = Reshape(t, flat)", flat=[6]), STEPS.T.ravel()),
        (
            quantized("y = Pad(q, pads, zero)", pads=[0, 0, 0, 1], scale=SCALES[1], zero=ZEROS[1]),
            np.pad(STEPS, [(0, 0), (0, 1)]),
        ),
        (quantized("y = ArgMax<axis=1, keepdims=0>(q)"), [0, 1]),
    ],
    ids=["per axis", "per tensor", "moved", "padded", "plain integers"],
)
def test_quantized_outputs_are_dequantized(source, want):
    module = dp.CastOutputs("float32")(dp.from_onnx(source))
    assert_identical(run_stock(module, STEPS), [np.float32(want)])


def test_tvms_own_quantize_is_seen_through():
    def body(x):
        qnn = ops.qnn if IR == "relay" else ops
        zeros = const(ZEROS, "int32" if IR == "relay" else "int8")
        return pad(qnn.quantize(x, const(SCALES), zeros, 1, "int8"), [(0, 1), (0, 0)], 0)

    module = dp.pipeline(outputs="float32")(build(body, x=STEPS))
    assert_close(run_stock(module, STEPS), [np.vstack([STEPS, -ZEROS * SCALES])])


def quantize(x):
    zero = const(3, "int32" if IR == "relay" else "int8")
    return (ops.qnn if IR == "relay" else ops).quantize(x, const(0.25, "float32"), zero, 0, "int8")


@pytest.mark.parametrize(
    ("after", "want"),
    [
        (ops.sort, np.sort(STEPS)),
        (lambda q: ops.topk(q, 1, ret_type="values"), STEPS.max(1, keepdims=True)),
        (lambda q: ops.topk(q, 1, ret_type="indices"), [[2], [1]]),
        (lambda q: ops.nn.avg_pool1d(ops.reshape(q, (1, 1, 6)), 1), STEPS.reshape(1, 1, 6)),
    ],
)
def test_a_scale_is_carried_through_the_whole_pipeline(after, want):
    module = dp.pipeline(outputs="float32")(build(lambda x: after(quantize(x)), x=STEPS))
    assert_identical(run_stock(module, STEPS), [np.float32(want)])


def test_a_scale_that_cannot_be_followed_is_refused():
    with pytest.raises(dp.Error, match=r"through cumsum .*dp\.Quantized"):
        dp.CastOutputs("float32")(build(lambda x: ops.cumsum(quantize(x), 1), x=STEPS))
    text = "(int8[3] q) => (y) { a = Abs(q)  y = DequantizeLinear(a, scale) }"
    with pytest.raises(dp.Error, match=r"through abs .*dp\.Quantized"):
        dp.CastInputs({"q": "float32"})(dp.from_onnx(parse(text, scale=SCALES[0])))


@pytest.mark.relay
def test_qnn_ops_state_their_scales():
    x, w = np.int8([[[[10]], [[-20]]]]), np.arange(6, dtype="int8").reshape(3, 2, 1, 1)

    def body(x):
        zero, half = ops.const(0), ops.const(0.5)
        total = ops.qnn.conv2d(x, const(w), ops.const(2), zero, half, const(SCALES), (1, 1), 3)
        return total, ops.qnn.requantize(total, const(SCALES / 2), zero, ops.const(2.0), zero, 1)

    want = (w[..., 0, 0] @ [4.0, -11.0] * SCALES).reshape(1, 3, 1, 1)
    total, coarse = dp.compile(build(body, x=x), outputs="float32").run({"x": x}).values()
    assert_close([total], [want])
    np.testing.assert_allclose(coarse, want, atol=1)


def test_a_float_input_is_quantized_for_a_quantized_model():
    text = "(int8[3,2] q) => (y) { t = Transpose(q)  y = DequantizeLinear<axis=1>(t, scale, zero) }"
    module = dp.CastInputs({"q": "float32"})(dp.from_onnx(parse(text, scale=SCALES, zero=ZEROS)))
    assert_identical(run_stock(module, STEPS.T + 0.01), [STEPS])


def test_quantized_states_what_the_graph_does_not():
    relation = {"scale": SCALES, "zero_point": ZEROS, "axis": -1}
    integers = (STEPS / SCALES + ZEROS).astype("int8")
    floats, bytes_ = (build(lambda x: x, x=array) for array in (STEPS, integers))
    for module, a_pass, given, want in [
        (floats, dp.CastOutputs(dp.Quantized("int8", **relation)), STEPS, integers),
        (floats, dp.CastInputs(dp.Quantized("int8", **relation)), integers, STEPS),
        (bytes_, dp.CastOutputs(dp.Quantized("float32", **relation)), integers, STEPS),
        (bytes_, dp.CastInputs(dp.Quantized("float32", **relation)), STEPS, integers),
    ]:
        assert_identical(run_stock(a_pass(module), given), [want])


def caches():
    return parse(
        "(float[2] k0, float[2] k1, float[2] x) => (y0, y1) { y0 = Add(k0, x)  y1 = Add(k1, x) }"
    )


@pytest.mark.parametrize("inputs", [{"k*": "half", "k1": None}, {"k1": None, "k[01]": "half"}])
def test_a_spec_takes_patterns_and_an_exact_name_wins(inputs):
    options = {"inputs": inputs, "outputs": {"y?": "float64"}}
    converted = dp.to_onnx(caches(), return_report=True, **options)[1]
    for report in dp.explain(caches(), **options), converted:
        assert report.inputs == {"k0": "float16", "k1": "float32", "x": "float32"}
        assert report.outputs == {"y0": "float64", "y1": "float64"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"v*": "half"}, "no input 'v"), ({"k*": "half", "*1": "double"}, "two dtypes .* 'k1'")],
)
def test_a_pattern_that_is_idle_or_ambiguous_is_refused(inputs, message):
    with pytest.raises(dp.Error, match=message):
        dp.explain(caches(), inputs=inputs)
