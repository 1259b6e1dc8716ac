"""`Model.run` refuses the feeds on which an overflow of float16 would change an output."""

import numpy as np
import pytest
from onnx_models import noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.analysis.simulation import relative_error

X = noise(4, 8)
HANDS_ON = ["Relu({})", "Neg({})", "Abs({})", "Max({}, one)", "Add({}, mask)", "MatMul({}, w)"]
HIDES = ["Div(r, {})", "Reciprocal({})", "Min({}, top)", "Softmax({})", "Atan({})"]


def assert_right_or_refused(body, inputs="float[4,8] x", choices=({},)):
    """Gives the number of refusals."""
    constants = {"one": 1, "top": 1e3, "w": abs(noise(8, 8)), "mask": np.zeros(8)}
    source = parse(
        f"({inputs}) => (y) {{ {body} }}",
        **{name: np.asarray(x, "float32") for name, x in constants.items() if name in body},
    )
    built, refusals = (
        dp.compile(source, precision="float16", samples=[{"x": X, **others} for others in choices]),
        0,
    )
    for size in 1, 300, 6e3, -300:
        feeds = {"x": ((abs(X) + 1) * size).astype("float16"), **choices[0]}
        try:
            got = built.run(feeds)["y"]
        except dp.Error as error:
            assert "overflows on these feeds" in str(error)
            refusals += 1
        else:
            assert relative_error(got, dp.evaluate(source, feeds)["y"]) < 0.1, (body, size)
    return refusals


def test_an_overflow_after_a_relu():
    assert assert_right_or_refused("r = Relu(x)  a = Mul(r, r)  b = Add(a, one)  y = Div(r, b)")


@pytest.mark.slow_on_relay
def test_an_overflow_that_a_branch_hides():
    body = """y = If(c) <
        then_branch = t () => (p) { a = Mul(x, x)  b = Add(a, one)  p = Div(x, b) },
        else_branch = e () => (q) { q = Neg(x) }>"""
    assert assert_right_or_refused(body, "float[4,8] x, bool c", [{"c": True}, {"c": False}])


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))]
)
@pytest.mark.slow_on_relay
def test_an_overflow_behind_any_ops(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.choice(HANDS_ON, 2)
    steps = f"r = {first.format('x')}  a = Mul(r, r)  b = {second.format('a')}  c = Add(b, one)"
    assert_right_or_refused(f"{steps}  y = {rng.choice(HIDES).format('c')}")
