import json

import numpy as np
import pytest
from modules import IR, build, ops
from onnx_models import assert_close, bfloat16, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.checking.check import check
from tvm_dtype_passes.checking.comparison import Expectation
from tvm_dtype_passes.frontends.sources import read
from tvm_dtype_passes.model import Model
from tvm_dtype_passes.passes.options import Options
from tvm_dtype_passes.passes.pipeline import run_passes

X = noise(4, 8, dtype="bfloat16")
SAMPLES = [{"x": X}]


def trusting(source, samples=SAMPLES, **options):
    """The plan that can go wrong, and so gives `check` something to find."""
    return dp.compile(source, samples=samples, unproven="float16", **options)


def judged(compiled, feeds, *got):
    """The check of a model that had given these outputs."""
    arrays = compiled._arrange(feeds)
    return check(compiled._outcome, arrays, arrays, got, None, None)


def model(body, **constants):
    constants = {name: np.asarray(array).astype(bfloat16) for name, array in constants.items()}
    return parse(f"(bfloat16[4,8] x) => (y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("source", "x", "name", "cause"),
    [
        (model("a = Neg(x)  big = Mul(a, k)  y = Div(big, k)", k=1000), X * 256, "big", "overflow"),
        (
            model("big = Mul(x, k)  scaled = Div(big, m)  y = Tanh(scaled)", k=100, m=6e4),
            np.full((4, 8), 700),
            "big",
            "overflow",
        ),
        (
            model("big = Gemm(x, w, k)  y = Div(big, k)", w=noise(8, 8), k=9),
            np.full((4, 8), 6e4),
            "big",
            "overflow",
        ),
        (
            model("small = Mul(x, k)  a = Mul(small, m)  y = Mul(a, m)", k=2**-8, m=2**4),
            X * 2**-14,
            "small",
            "underflow",
        ),
    ],
    ids=["overflow", "an overflow that leaves the output finite", "inside a Gemm", "underflow"],
)
def test_names_the_first_bad_tensor_and_its_remedy_works(source, x, name, cause):
    result = trusting(source).check({"x": x})
    assert not result
    assert (result.first_divergence.name, result.first_divergence.cause) == (name, cause)
    assert f"Add these feeds to samples=, or pass keep_float32=['{name}']" in str(result)
    assert trusting(source, samples=[*SAMPLES, {"x": x}]).check({"x": x}).ok


def test_only_the_elements_whose_terms_cancel_get_a_wide_tolerance():
    text = "(bfloat16[4000] x) => (y) { big = Add(x, k)  y = Sub(big, k) }"
    feeds = {"x": noise(4000, dtype="bfloat16")}
    k = np.where(np.arange(4000) < 16, 100, 0).astype(bfloat16)
    compiled = trusting(parse(text, k=k), samples=[feeds])
    assert compiled.check(feeds).ok
    assert compiled.check(feeds, rtol=0.003).first_divergence.cause == "rounding"
    for position, ok in (0, True), (100, False):
        got = compiled.run(feeds)["y"].astype("float64")
        got[position] += 0.03
        assert judged(compiled, feeds, got).ok == ok


def test_amplified_rounding_elsewhere_does_not_excuse_an_overflow():
    text = """(bfloat16[n] x, bfloat16[n] w, bfloat16[n] b) => (y) {
        s = Mul(x, x)  q = Div(s, w)  d = Sub(q, b)  y = Tanh(d)
    }"""
    feeds = {name: np.full(400_000, number) for name, number in {"x": 1, "w": 1, "b": 0}.items()}
    compiled = trusting(parse(text), samples=[feeds])
    feeds["x"][:2], feeds["w"][0], feeds["b"][1] = (256, 17), 49152, 288
    assert compiled.check(feeds).first_divergence.cause == "overflow"


def test_a_few_elements_that_underflow_are_not_excused():
    source = parse("(bfloat16[n] x) => (y) { y = Log(x) }")
    x = np.full(100_000, 0.5)
    compiled = dp.compile(source, samples=[{"x": x}], precision="float16")
    x[0] = 1.4 * 2.0**-24
    result = compiled.check({"x": x})
    assert result.outputs["y"].rms_error < 0.001
    assert (result.ok, result.first_divergence.cause) == (False, "underflow")


def test_an_underflow_that_does_no_harm_is_not_the_cause():
    x = np.where(np.arange(32).reshape(4, 8), X, 1e-7).astype(bfloat16)
    result = trusting(model("h = Tanh(x)  y = Neg(h)")).check({"x": x}, rtol=1e-5)
    assert result.first_divergence.cause == "rounding"


def test_a_feed_that_underflows_its_input_is_found():
    compiled = trusting(model("y = Mul(x, k)", k=1000))
    divergence = compiled.check({"x": np.full((4, 8), 2e-8)}).first_divergence
    assert (divergence.name, divergence.cause) == ("x", "underflow")


def test_a_cast_that_legalizing_removed_does_not_round_the_reference():
    source = parse("(int64[1] at) => (y) { p = Cast<to=16>(at)  y = Sin(p) }")
    for bf16 in "float16", "keep":
        assert trusting(source, bf16=bf16, samples=[{"at": [1]}]).check({"at": [3001]}).ok


def test_an_integer_may_move_as_far_as_rounding_takes_it():
    feeds = {"x": np.linspace(-3, 3, 32).reshape(4, 8).astype(bfloat16)}
    source = model("t = Tanh(x)  y = Mul(t, k)", k=8192)
    compiled = trusting(source, samples=[feeds], outputs="int32")
    assert compiled.check(feeds).ok
    assert "pass atol" in compiled.check(feeds, rtol=0).first_divergence.remedy
    assert compiled.check(feeds, rtol=0, atol=8).ok


def test_tolerances_follow_the_dtypes_and_can_be_overridden():
    source = model("h = MatMul(x, w)  y = Tanh(h)", w=noise(8, 8))
    models = [trusting(source, bf16=to) for to in ("float32", "float16", "keep")]
    checks = [compiled.check({"x": X}) for compiled in models]
    assert all(checks)
    assert all(check.first_divergence is None for check in checks)
    wide, half, kept = (check.outputs["y"].tolerance for check in checks)
    assert wide < 1e-4 < half < kept < 0.1
    strict = models[1].check({"x": X}, rtol=1e-7)
    assert (strict.ok, strict.first_divergence.cause) == (False, "rounding")
    assert models[1].check({"x": X}, rtol=0, atol=0.01).ok
    for rtol in -1, "1":
        with pytest.raises(dp.Error, match="rtol must be"):
            models[1].check({"x": X}, rtol=rtol)


@pytest.mark.parametrize(
    ("got", "want", "ok"),
    [
        ([2**60], [2**60 + 1], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.inf], False),
        ([np.nan, -np.inf], [np.nan, -np.inf], True),
        ([-3e38, 5.0], [-3e38, 1.0], False),
        ([1e-9], [2e-9], False),
    ],
)
def test_what_counts_as_equal(got, want, ok):
    assert Expectation(np.array(want), 0.01, None).is_met_by(np.array(got)) == ok


def test_a_mask_excuses_none_of_the_real_elements():
    mask = np.where(np.arange(40) < 8, 0, -3e38).astype(bfloat16)
    compiled = dp.compile(parse("(bfloat16[40] x) => (y) { y = Add(x, m) }", m=mask))
    feeds = {"x": noise(40, dtype="bfloat16")}
    (got,) = compiled.run(feeds).values()
    assert judged(compiled, feeds, got).ok
    assert judged(compiled, feeds, got + 0.01).first_divergence.cause == "fault"


def test_a_lost_nan_is_a_fault():
    compiled = dp.compile(model("y = Relu(x)"))
    feeds = {"x": np.where(X > 1, np.nan, X.astype("float32"))}
    (got,) = compiled.run(feeds).values()
    assert judged(compiled, feeds, np.nan_to_num(got)).first_divergence.cause == "fault"


@pytest.mark.parametrize("x", [np.full(4, np.nan), np.zeros(0)], ids=["NaN", "empty"])
def test_feeds_that_show_nothing_do_not_pass(x):
    result = dp.compile(parse("(float[n] x) => (y) { y = Tanh(x) }")).check({"x": x})
    assert (result.ok, result.first_divergence.cause) == (False, "feeds")


def test_a_float16_source_that_overflows_does_not_pass():
    result = dp.compile(parse("(float16[4] x) => (y) { y = Mul(x, x) }")).check({"x": [300] * 4})
    assert (result.ok, result.first_divergence.cause) == (False, "overflow")


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(x, k)  y = Sin(p)",
        "p = Mul(x, m)  s = Sigmoid(p)  y = ArgMax<axis=1>(s)",
    ],
)
def test_float32_passes_where_its_own_rounding_is_magnified(body):
    source = parse(f"(float[4,8] x) => (y) {{ {body} }}", k=np.float32(3001.7), m=np.float32(60))
    result = dp.compile(source).check({"x": noise(4, 8)})
    assert (result.ok, result.references) == (True, ("NumPy", "ONNX Runtime"))


def test_a_wrong_import_is_found_by_the_sources_own_runtime():
    meant, imported = (
        read(parse(f"(float[4] x) => (y) {{ y = {op}(x) }}")) for op in ("Sin", "Tanh")
    )
    imported.runtimes = meant.runtimes
    result = Model(run_passes(imported, Options()), None).check({"x": noise(4)})
    assert (result.ok, result.first_divergence.cause) == (False, "fault")
    assert "after its import" in str(result)


def test_evaluate_rounds_only_at_the_models_casts():
    source = parse("(float16[1] x) => (y, z) { y = Mul(x, x)  z = Cast<to=16>(y) }")
    assert [x.item() for x in dp.evaluate(source, {"x": [301]}).values()] == [90601, 90624]
    assert dp.evaluate(source, {"x": [301]}, rounded=True)["y"].item() == np.inf


@pytest.mark.parametrize(
    ("call", "shape"),
    [("ArgMax<axis=1>(x)", (0, 1, 3)), ("GroupNormalization<num_groups=2>(x, g, g)", (0, 4, 3))],
)
def test_evaluate_takes_an_empty_batch(call, shape):
    source = parse(f"(float[n,4,3] x) => (y) {{ y = {call} }}", g=noise(4))
    assert dp.evaluate(source, {"x": np.zeros((0, 4, 3))})["y"].shape == shape


def test_the_reference_truncates_a_float32_as_float32_holds_it():
    text = "(float[1] x) => (y) { a = Log(x)  b = Div(a, log16)  c = Mul(b, k)  y = Cast<to=7>(c) }"
    source = parse(text, log16=np.log(np.float32(16)), k=np.float32(8))
    assert dp.evaluate(source, {"x": [2]})["y"].tolist() == [2]


def test_an_opaque_op_is_named_until_it_is_taught(monkeypatch):
    from tvm_dtype_passes.analysis import intervals
    from tvm_dtype_passes.reference import kernels

    x = noise(2, 3, dtype="bfloat16")
    module = build(lambda x: ops.einsum([x], "ab->ba"), x=x)
    options = {"input_ranges": {"x": (-9, 9)}}
    compiled = dp.compile(module, **options)
    assert_close(compiled.run({"x": x}).values(), [x.T])
    (name,) = compiled.check({"x": x}).unchecked
    assert name == f"{IR}.einsum"
    assert compiled.report.outputs == {"output_0": "float32"}

    for table in kernels.KERNELS, intervals.RULES:  # so that the test leaves no row behind
        monkeypatch.setitem(table, name, None)
    dp.register_op(name, kernel=lambda x, **_: x.T, bounds=lambda x, **_: x)
    compiled = dp.compile(module, **options)
    assert compiled.report.outputs == {"output_0": "float16"}
    result = json.loads(compiled.check({"x": x}).to_json())
    assert (result["ok"], result["unchecked"]) == (True, [])


def test_a_zero_that_other_runtimes_miss_by_their_rounding_is_right():
    x = np.arange(100, dtype="float32").reshape(1, 10, 10, 1)
    model = dp.compile(parse("(float[1,10,10,1] x) => (y) { y = DFT<axis=2>(x) }", 17))
    assert model.check({"x": x})


def test_float16_alone_may_lose_a_dead_channel_and_no_live_one():
    gamma, feeds = np.r_[1e-9, np.ones(15)].astype("float32"), {"x": noise(8, 16)}
    source = parse("(float[8,16] x) => (y) { y = LayerNormalization(x, g) }", g=gamma)
    compiled = dp.compile(source, precision="float16", samples=[feeds])
    assert compiled.check(feeds)
    assert not judged(compiled, feeds, compiled.run(feeds)["y"] * (np.arange(16) != 1))
