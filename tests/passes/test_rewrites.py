"""Each rewrite for float16 alone means what its source does, on both sides of its constants."""

import numpy as np
import onnx
import pytest
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error
from tvm_dtype_passes.dtypes import HALVES
from tvm_dtype_passes.frontends.sources import read
from tvm_dtype_passes.passes.options import Options
from tvm_dtype_passes.passes.preparing import for_float16_alone
from tvm_dtype_passes.passes.subject import Subject
from tvm_dtype_passes.reference.interpreter import Interpreter

LOWEST = np.finfo("float32").min


def model(body, inputs="float[4,8] x", **constants):
    arrays = {k: np.asarray(x, "int64" if k[0] == "i" else "float32") for k, x in constants.items()}
    return parse(f"({inputs}) => (y) {{ {body} }}", **arrays)


def assert_same_meaning(source, all_feeds, atol):
    before = read(source)
    after = for_float16_alone(Subject(before), Options(precision="float16").narrowing).program
    for feeds in all_feeds:
        got, want = (Interpreter(p, unrounded=HALVES).run(feeds)[0] for p in (after, before))
        np.testing.assert_allclose(got, want, 1e-5, atol)


SQUARES = "q = Mul(x, x)  s = ReduceSum(q, i)  "
AROUND_A_CONSTANT = {
    "a floored length": "s = ReduceL2(x, i)  d = Max(s, k)  y = Div(x, d)",
    "a clipped length": "s = ReduceL2(x, i)  d = Clip(s, k)  y = Div(x, d)",
    "a length with an epsilon": "s = ReduceL2(x, i)  d = Add(s, k)  y = Div(x, d)",
    "floored squares": SQUARES + "e = Max(s, k)  d = Sqrt(e)  y = Div(x, d)",
    "squares with an epsilon": SQUARES + "e = Add(s, k)  d = Sqrt(e)  y = Div(x, d)",
    "a floored logarithm": "q = Mul(x, x)  e = Max(q, k)  y = Log(e)",
    "a shifted logarithm": "q = Mul(x, x)  e = Add(q, k)  y = Log(e)",
}


@pytest.mark.parametrize("k", [1e-10, 1e-3, 1, 30])
@pytest.mark.parametrize("body", AROUND_A_CONSTANT.values(), ids=AROUND_A_CONSTANT)
def test_floors_and_epsilons_keep_their_meaning(body, k):
    # A floor below any row that float16 holds may become an epsilon, which zeros cannot tell apart.
    sizes = [0, 1e-3, 0.1, 1, 100, *(np.array([0.01, 0.2, 0.5, 2, 100]) * k if k > 1e-6 else [])]
    feeds = ([(noise(4, 8) * size).astype("float32")] for size in sizes)
    assert_same_meaning(model(body, k=k, i=[-1]), feeds, 1e-4)


def test_a_factor_after_a_norms_bias_is_not_its_weight():
    body = """m = ReduceMean(x, i)  d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean(q, i)
        s = Sqrt(v)  k = Reciprocal(s)  a = Mul(x, k)  o = Mul(m, k)  h = Sub(bias, o)
        n = Add(a, h)  y = Mul(n, gain)"""
    source = model(body, i=[-1], bias=np.ones(8), gain=np.linspace(1, 3, 8))
    assert_same_meaning(source, [[noise(4, 8)]], 1e-4)


def test_a_large_gain_with_an_offset_is_no_mask():
    source = model("a = Mul(x, gain)  b = Sub(a, offset)  y = Sigmoid(b)", gain=4e4, offset=2)
    assert_same_meaning(source, [[noise(4, 8) / 2e4]], 1e-6)


@pytest.mark.parametrize("gain", [4e4, -4e4, 1e9])
def test_a_large_gain_beside_another_term_is_no_mask(gain):
    source = model("a = Mul(x, gain)  t = Cos(x)  b = Add(a, t)  y = Sigmoid(b)", gain=gain)
    assert_same_meaning(source, [[noise(4, 8) / gain]], 1e-6)


def test_silence_has_the_level_of_its_floor():
    source = model("q = Mul(x, x)  e = Max(q, k)  y = Log(e)", k=1e-10)
    built = dp.compile(source, precision="float16", samples=[{"x": noise(4, 8) * 300}])
    np.testing.assert_allclose(built.run({"x": np.zeros((4, 8))})["y"], np.log(1e-10), 1e-3)


@pytest.mark.parametrize("low", [-1e9, LOWEST])
@pytest.mark.parametrize("clamp", ["Identity(s)", "Max(s, low)", "Clip(s, low)"])
def test_masks_that_are_summed_and_clamped_hide_the_same_scores(clamp, low):
    body = f"""f = Cast<to=1>(hidden)  p = Mul(f, low)  m = Add(p, causal)  s = Add(x, m)
        c = {clamp}  y = Softmax(c)"""
    source = model(
        body, "float[4,4] x, bool[4] hidden", low=low, causal=np.triu(np.full((4, 4), low), 1)
    )
    sample = {"x": noise(4, 4), "hidden": np.arange(4) > 2}
    converted = dp.to_onnx(source, precision="float16", samples=[sample])
    for pattern in range(15):
        feeds = {"x": noise(4, 4), "hidden": pattern >> np.arange(4) & 1 > 0}
        got, want = (dp.evaluate(m, feeds, rounded=True)["y"] for m in (converted, source))
        assert relative_error(got, want) < 2e-3, pattern


POSITIONS = {
    "rotary": (
        "f = Cast<to=1>(p)  a = Mul(f, rates)  y = Cos(a)",
        {"rates": np.logspace(0, -4, 8)},
    ),
    "buckets": (
        "f = Cast<to=1>(p)  l = Log(f)  m = Mul(l, k)  b = Cast<to=7>(m)  y = Gather(table, b)",
        {"k": 2.9, "table": np.arange(200)},
    ),
}


@pytest.mark.parametrize(("body", "constants"), POSITIONS.values(), ids=POSITIONS)
def test_no_added_integer_needs_more_than_32_bits(body, constants):
    source = model(body, "int64[n,1] p", **constants)
    converted = dp.to_onnx(source, precision="float16", samples=[{"p": np.ones((3, 1), "int64")}])
    positions, peaks = np.arange(1, 2**24, 40_009)[:, None], []

    def note(value, array):
        peaks.append(np.abs(array.astype("float64")).max() * ("int" in value.dtype))

    (got,) = Interpreter(read(converted), observe=note, rounded=True).run([positions])
    for tensor in converted.graph.initializer:
        note(read(converted).main.inputs[0], onnx.numpy_helper.to_array(tensor))
    assert max(peaks) < 2**31
    assert "Mod" not in {node.op_type for node in converted.graph.node}  # an NPU rounds it
    assert relative_error(got, dp.evaluate(source, {"p": positions})["y"]) < 1e-3
