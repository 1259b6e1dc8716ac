"""Symbolic sizes, held against Python's integers."""

import itertools
import operator
import random

import numpy as np
import onnxruntime
import pytest
from onnx_models import assert_close, compiled, noise, parse

import tvm_dtype_passes as dp
from tvm_dtype_passes.frontends import onnx as onnx_frontend
from tvm_dtype_passes.graph import dims

m, n = dims.symbol("m"), dims.symbol("n")
POINTS = list(itertools.product([0, 1, 2, 3, 7, 64], repeat=2))
ON_INTEGERS = {
    "add": operator.add,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
}


def random_size(rng, depth):
    """A size, and its value at each of the points."""
    if not depth:
        number = rng.randint(-3, 4)
        ms, ns = zip(*POINTS)
        return rng.choice([(m, ms), (n, ns), (n, ns), (number, [number] * len(POINTS))])
    name = rng.choice([*ON_INTEGERS, "subtract"])
    (a, left), (b, right) = (random_size(rng, rng.randrange(depth)) for _ in "ab")
    if name.startswith("floor"):
        b, right = (2, [2] * len(POINTS)) if rng.random() < 0.5 else (b, right)
        b, right = dims.maximum(b, 1), [max(value, 1) for value in right]
    combine = ON_INTEGERS.get(name, operator.sub)
    size = {"minimum": dims.minimum, "maximum": dims.maximum}.get(name, combine)(a, b)
    return dims.normal(size), list(map(combine, left, right))


def value_at(size, point):
    sizes = dict(zip((m, n), point))
    return dims.translate(size, lambda x: sizes.get(x, x), lambda op, *xs: ON_INTEGERS[op](*xs))


def test_simplifying_keeps_a_size_and_what_is_proved_is_true():
    rng, proved = random.Random(0), 0
    sizes = [random_size(rng, 4) for _ in range(80)]
    for size, values in sizes:
        assert [value_at(size, point) for point in POINTS[::5]] == values[::5], size
    for (a, left), (b, right) in (rng.sample(sizes, 2) for _ in range(400)):
        if dims.is_at_most(a, b):
            proved += 1
            assert all(map(operator.le, left, right)), (a, b)
    assert proved > 40


def test_what_models_need_is_proved():
    assert dims.maximum(n, (n + 7) // 8 * 8) == dims.normal((n + 7) // 8 * 8)
    assert dims.minimum(n + dims.maximum(m - n, 0), m) == m
    assert dims.is_at_most(1, dims.maximum(m, 1) * dims.maximum(n, 1))
    assert dims.normal(((n + 1) // 2 + 1) // 2) == dims.normal((n + 3) // 4)


STEPS = {
    "trim": "{y} = Slice({x}, one, last)",
    "difference": "{y}a = Slice({x}, one, end) {y}b = Slice({x}, zero, last) {y} = Add({y}a, {y}b)",
    "crop": "{y}n = Shape({x}) {y}a = Div({y}n, nine) {y}b = Sub({y}n, {y}a) "
    "{y} = Slice({x}, {y}a, {y}b)",
}


def chain(step, length):
    nodes = " ".join(STEPS[step].format(x=f"x{i}", y=f"x{i + 1}") for i in range(length))
    numbers = {"zero": 0, "one": 1, "nine": 9, "last": -1, "end": 2**62}
    return parse(
        f"(float[n] x0) => (float[m] x{length}) {{ {nodes} }}",
        **{name: np.array([number]) for name, number in numbers.items()},
    )


def in_onnx_runtime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("step", STEPS)
def test_sizes_stay_short_along_a_chain(step):
    """Each step mentions the size before it at least twice."""
    model, feeds = chain(step, 12), {"x0": noise(500)}
    sizes = (size for value in onnx_frontend.read(model).values() for size in value.shape)
    assert max(map(dims.complexity, sizes)) < 100
    assert_close(dp.evaluate(model, feeds).values(), in_onnx_runtime(model, feeds), atol=1e-3)


@pytest.mark.slow_on_relay
def test_a_size_that_got_a_symbol_is_compiled():
    model = chain("trim", 4)
    assert any(node.op == "bind" for node in onnx_frontend.read(model).walk())
    run = compiled(model)
    for feeds in ({"x0": noise(length)} for length in (0, 3, 8, 9, 20)):
        assert_close(run(feeds), in_onnx_runtime(model, feeds))
