"""Small random graphs over ops, dtypes and edge values."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from modules import build, cast, const, dtypes_in, matmul, ops, pad
from onnx_models import assert_close

import tvm_dtype_passes as dp
from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.analysis.intervals import Interval
from tvm_dtype_passes.analysis.patterns import find_patterns
from tvm_dtype_passes.analysis.propagation import Propagation
from tvm_dtype_passes.formats import LEGALIZING
from tvm_dtype_passes.graph.signatures import Trait
from tvm_dtype_passes.reference.interpreter import Interpreter

SHAPE = (4, 4)
UNEVEN = (np.arange(16).reshape(SHAPE) - 7.5) * [1, 2e-8, 1e-20, 1e6]


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def rms_norm(a, b, number):
    return a / ops.sqrt(ops.mean(a * a, 1, True) + number(1e-6))


# Each takes two tensors, and a function that makes a constant of their dtype.
EXACT_STEPS = {
    "maximum": lambda a, b, number: ops.maximum(a, b),
    "minimum": lambda a, b, number: ops.minimum(a, number(3)),
    "where": lambda a, b, number: ops.where(a < b, a, number(1)),
    "max": lambda a, b, number: ops.broadcast_to(ops.max(a, 1, True), SHAPE),
    "sort": lambda a, b, number: ops.sort(a),
    "clip": lambda a, b, number: ops.clip(a, -1e9, 100),
    "pad": lambda a, b, number: ops.split(pad(a, [(2, 2), (0, 0)], -1e9), 2)[0],
    "take": lambda a, b, number: ops.take(a, const([3, 3, 0, 1]), 1),
}
ARITHMETIC_STEPS = {
    "add": lambda a, b, number: a + b,
    "subtract": lambda a, b, number: a - b,
    "multiply": lambda a, b, number: a * b,
    "scale": lambda a, b, number: a * number(100),
    "abs": lambda a, b, number: ops.abs(a),
    "sum": lambda a, b, number: ops.broadcast_to(ops.sum(a, 0, True), SHAPE),
    "mean": lambda a, b, number: ops.broadcast_to(ops.mean(a, 1, True), SHAPE),
    "matmul": lambda a, b, number: matmul(a, b),
}
FLOAT_STEPS = {
    "divide": lambda a, b, number: a / b,
    "tiny": lambda a, b, number: a * number(1e-7),
    "exp": lambda a, b, number: ops.exp(a),
    "log": lambda a, b, number: ops.log(a),
    "rsqrt": lambda a, b, number: ops.rsqrt(a),
    "power": lambda a, b, number: ops.power(a, number(3)),
    "tanh": lambda a, b, number: ops.tanh(a),
    "sigmoid": lambda a, b, number: ops.sigmoid(a),
    "relu": lambda a, b, number: ops.nn.relu(a),
    "softmax": lambda a, b, number: ops.nn.softmax(a),
    "attend": lambda a, b, number: matmul(ops.nn.softmax(a), b),
    "dense": lambda a, b, number: matmul(a, number(np.arange(16).reshape(SHAPE) * 99 - 700)),
    "layer_norm": lambda a, b, number: ops.nn.layer_norm(a, number([9] * 4), number([1] * 4), -1),
    "rms_norm": rms_norm,
    "sqrt": lambda a, b, number: ops.sqrt(ops.abs(a)),
    "huge": lambda a, b, number: a * number([1, 1e-3, 5e4, 1e9]),
    "shift": lambda a, b, number: a + number(1),
    "prod": lambda a, b, number: ops.broadcast_to(ops.prod(a, 1, True), SHAPE),
    "positive": lambda a, b, number: cast(a > number(0), "bfloat16"),
    "gap": lambda a, b, number: ops.sqrt(ops.broadcast_to(ops.max(a, 1, True), SHAPE) - a),
    "uneven": lambda a, b, number: matmul(a, number(UNEVEN)),
    "tight_norm": lambda a, b, number: ops.nn.layer_norm(
        a, number([1] * 4), number([0] * 4), -1, epsilon=1e-12
    ),
}
STEPS = EXACT_STEPS | ARITHMETIC_STEPS | FLOAT_STEPS


def recipes(steps, most):
    """Each step with two earlier tensors, counted from the last."""
    step = st.tuples(st.sampled_from(list(steps)), st.integers(1, 2), st.integers(1, 4))
    return st.lists(step, min_size=1, max_size=most)


def module_of(recipe, feeds, finish=lambda result: result):
    dtype = feeds["x"].dtype.name

    def body(*tensors):
        tensors = list(tensors)
        for name, *back in recipe:
            a, b = (tensors[-min(count, len(tensors))] for count in back)
            tensors.append(STEPS[name](a, b, lambda number: const(number, dtype)))
        return finish(tensors[-1])

    return build(body, **feeds)


def feeds_among(values, dtype):
    tensor = arrays("int8", SHAPE, elements=st.integers(0, len(values) - 1))
    tensor = tensor.map(lambda indices: np.array(values, dtype)[indices])
    return st.fixed_dictionaries({"x": tensor, "y": tensor})


def assert_compiles_right(module, feeds):
    with warnings.catch_warnings(action="ignore", category=dp.RangeWarning):
        model = dp.compile(module, bf16="keep")
        fixed = dp.FixDtypes()(module)
    for a_pass in dp.FixDtypes(), dp.WidenOps():
        assert a_pass(model.module).same_as(model.module)
    (got,), (declared,) = model.run(feeds).values(), tvm_ir.read(module).main.outputs
    assert got.dtype == declared.dtype
    assert_close([got], dp.evaluate(fixed, feeds, rounded=True).values())


@seeded(40)
@given(st.data(), st.sampled_from(dtypes.FLOATS + dtypes.INTEGERS), recipes(EXACT_STEPS, 4))
@pytest.mark.slow_on_relay
def test_edge_values_pass_through_unharmed(data, dtype, recipe):
    edges = [0, 1, 7, *dtypes.limits(dtype), *dtypes.extremes(dtype)]
    feeds = data.draw(feeds_among(edges, dtype))
    assert_compiles_right(module_of(recipe, feeds), feeds)


@seeded(40)
@given(
    st.data(),
    st.sampled_from(dtypes.FLOATS + dtypes.INTEGERS),
    recipes(ARITHMETIC_STEPS, 2),
    st.sampled_from(dtypes.FLOATS[1:]),
)
def test_arithmetic_matches_the_interpreter(data, dtype, recipe, last):
    feeds = data.draw(feeds_among([0, 1, 2], dtype))
    finish = (lambda x: x) if dtypes.is_float(dtype) else (lambda x: cast(x, last))
    assert_compiles_right(module_of(recipe, feeds, finish), feeds)


ENDS = st.sampled_from([-3e38, -300, -1, -1e-6, 0, 1e-30, 1e-3, 1, 255, 6e4, 3e38])
RANGES = st.tuples(ENDS, ENDS).map(
    lambda ends: tuple(map(float, np.array(sorted(ends), "bfloat16")))
)


def feeds_within(low, high):
    inner = np.clip([0, 1e-38, -1e-5, 0.3, -7, low / 3, high / 3], low, high)
    return feeds_among([low, high, *inner], "bfloat16")


def computed(module, feeds):
    """The program, and each of its tensors as rounded arithmetic gives it."""
    program, found = tvm_ir.read(module), {}
    inputs = [dtypes.convert(feeds[value.name], value.dtype) for value in program.main.inputs]
    Interpreter(program, observe=found.__setitem__, rounded=True).run(inputs)
    return program, {value: dtypes.widen(array) for value, array in found.items()}


@seeded(400)
@given(st.data(), RANGES, recipes(STEPS, 6))
def test_every_value_lies_in_its_interval(data, ends, recipe):
    feeds = data.draw(feeds_within(*ends))
    with warnings.catch_warnings(action="ignore", category=dp.RangeWarning):
        program, tensors = computed(dp.FixDtypes()(module_of(recipe, feeds)), feeds)
    bounds = Propagation(program, LEGALIZING, []).bounds(
        dict.fromkeys(program.main.inputs, Interval(*ends))
    )
    for value, array in tensors.items():
        if np.isinf(array).any() and not bounds[value].peak < 1e38:
            break  # the source itself has overflowed, and what follows means nothing
        assert not ((array < bounds[value].low) | (array > bounds[value].high)).any(), value


def draw_feed(rng, scale):
    """Numbers of one order of magnitude, at times of one sign, or with zeros among them."""
    x = rng.normal(size=SHAPE) * scale
    x = rng.choice([x, np.abs(x), x * (rng.random(SHAPE) < 0.7)])
    return x.astype("bfloat16")


def spread_of_bfloat16(program, inputs, want, rng, scale_loss):
    """How far each element strays when every tensor is off by a step of bfloat16, either way.

    One run with plain rounding would be nearer by luck, where its errors happen to cancel.
    scale_loss: the share of its largest element by which a product's operand is off as well.
    """
    operands = {value for node in program.walk() if node.op == "matmul" for value in node.inputs}
    # A norm's result counts as of size 1, even where its operand lies far below its epsilon.
    norms = [*program.walk(), *(pattern.node for pattern in find_patterns(program))]
    normalized = {node.output for node in norms if node.has(Trait.NORM)}

    def jitter(value, array):
        if value.dtype == "bfloat16":
            array, signs = dtypes.widen(array), rng.choice([-1, 0, 1], array.shape)
            largest = np.abs(array[np.isfinite(array)]).max(initial=0) * (value in operands)
            step = array * 2.0**-8 + 2.0**-14 * (value in normalized) if value.producer else 0
            return dtypes.convert(array + signs * step + signs * scale_loss * largest, "bfloat16")

    runs = [Interpreter(program, rounded=True), *[Interpreter(program, observe=jitter)] * 12]
    distances = [np.abs(interpreter.run(inputs)[0] - want) for interpreter in runs]
    return np.where(np.isnan(distances), np.inf, distances).max(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ranged", [False, True], ids=["no options", "with ranges"])
@pytest.mark.parametrize("graphs", [100, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.slow_on_relay
def test_the_default_plan_is_as_near_as_bfloat16(ranged, graphs):
    compared, narrowed = [], []
    for seed in range(graphs):
        rng = np.random.default_rng(seed)
        steps = rng.choice(list(STEPS), rng.integers(1, 7))
        recipe = [(name, rng.integers(1, 3), rng.integers(1, 5)) for name in steps]
        source = dp.FixDtypes()(module_of(recipe, dict.fromkeys("xy", draw_feed(rng, 1))))
        top = float(rng.choice([2.0**-10, 1, 256]))
        ends = (rng.choice([-top, 0, top / 4]), top) if ranged else (-np.inf, np.inf)
        ranges = dict.fromkeys("xy", ends) if ranged else None
        legalize = dp.LegalizeBF16(input_ranges=ranges)
        module = legalize(source)
        assert "bfloat16" not in dtypes_in(module)
        assert legalize(module).same_as(module)
        before, after = tvm_ir.read(source), tvm_ir.read(module)
        lean = tvm_ir.read(dp.pipeline(input_ranges=ranges, target="llvm")(source))
        narrowed.append("float16" in {v.dtype for v in after.values() if v.constant is None})

        # Stated ranges say how large the output is meant to be, and so what is small beside it.
        bound = Propagation(before, LEGALIZING, []).bounds(
            dict.fromkeys(before.main.inputs, Interval(*ends))
        )
        negligible = 2.0**-14 * min(bound[before.main.outputs[0]].peak, 1) * ranged
        for exponent in -30, -20, -9, -6, -3, 0, 2, 5, 15, 30:
            scales = 10.0**exponent, 10.0 ** rng.choice([exponent, 0])
            inputs = [np.clip(draw_feed(rng, scale), *ends).astype("bfloat16") for scale in scales]
            (want,) = Interpreter(before).run(inputs)
            fed = [dtypes.convert(x, value.dtype) for x, value in zip(inputs, after.main.inputs)]
            # Our kernels do without the run-time scales. Other builds lose what the docs say.
            for program, scale_loss in (lean, 0), (after, 2.0**-38):
                (got,) = Interpreter(program, rounded=True).run(fed)
                spread = spread_of_bfloat16(before, inputs, want, rng, scale_loss)
                judged = np.isfinite(spread)  # the source itself has no number for the others
                allowed = 2 * spread + 2.0**-9 * np.abs(want) + negligible
                assert (np.abs(got - want) <= allowed)[judged].all(), (seed, exponent, scale_loss)
                compared.append(judged.mean())
    assert np.mean(compared) > 0.8
    assert np.mean(narrowed) > (0.6 if ranged else 0.25)
