"""What proofs take for granted of each op, held against the op's NumPy kernel."""

import dataclasses

import numpy as np
import pytest
from modules import build
from native_calls import CALLS, is_defined, operands

from tvm_dtype_passes import dtypes, tvm_ir
from tvm_dtype_passes.analysis import intervals
from tvm_dtype_passes.analysis.intervals import Interval
from tvm_dtype_passes.analysis.underflow import _GAINS
from tvm_dtype_passes.graph.program import Node, Value
from tvm_dtype_passes.graph.signatures import SHUFFLES, SIGNATURES, Operand
from tvm_dtype_passes.reference.interpreter import Interpreter, compute
from tvm_dtype_passes.reference.kernels import KERNELS

ENDS = [-1e4, -30, -2, -1, -0.3, -1e-6, 0, 1e-6, 0.3, 1, 2, 3, 30, 1e4]
X, VECTOR, SCALAR = np.zeros((2, 2, 4)), np.zeros(2), np.zeros(())
NORM = {"axes": (2,), "along": (1,), "epsilon": 1e-5}
POOL = {"window": (2,), "strides": (1,), "dilation": (1,), "padding": ((2, 1),)}
# The ops, and the attributes, that the native calls of one IR or both leave out.
NEUTRAL = [
    *(
        (op, [X], {})
        for op in ("identity", "barrier", "round_bfloat16", "round_float16", "round", "round_away")
    ),
    *((op, [X], {}) for op in ("log2", "log10", "square", "gelu", "gelu_tanh", "silu")),
    ("softplus", [X], {"beta": -2.0}),
    ("softplus", [X], {"beta": 0.5, "threshold": 1.0}),
    ("leaky_relu", [X], {"alpha": -3.0}),
    ("bias_add", [X, VECTOR], {"axis": 1}),
    ("rms_norm", [X, VECTOR], NORM),
    ("layer_norm", [X, VECTOR, VECTOR], NORM | {"scale": False, "center": False}),
    ("std", [X], {"axes": (2,), "correction": 1}),
    ("variance", [X], {"axes": (2,), "correction": 3}),
    ("cumsum", [X], {"axis": None, "exclusive": True}),
    ("cumprod", [X], {"axis": 2, "exclusive": True}),
    ("max_pool", [X], POOL),
    ("avg_pool", [X], POOL | {"count_padding": True}),
    ("adaptive_max_pool", [X], {"axes": (2,), "sizes": (3,)}),
    ("clip", [X, SCALAR, SCALAR], {}),
    ("reshape_to", [X, np.array([4, 4])], {}),
    ("broadcast_to_shape", [X, np.array([3, 2, 2, 4])], {}),
    ("one_hot", [np.array([0, 2, 7]), SCALAR, SCALAR], {"depth": 3, "axis": 0}),
    ("dequantize", [np.array([-128, 127], "int8"), SCALAR, np.array(3, "int8")], {"axis": 0}),
    ("interpolate", [X, np.array([[0, 1]]), np.zeros((1, 2))], {"axes": (2,), "method": "cubic"}),
    ("eye", [], {"shape": (2, 3), "k": 0}),
    ("arange", [], {"count": 5, "start": 3, "step": -2}),
    *(
        ("scatter_elements", [VECTOR, np.array([0, 0]), VECTOR], {"axis": 0, "reduction": how})
        for how in ("update", "add", "mul", "max", "min")
    ),
]


def neutral_cases():
    for op, arrays, attrs in NEUTRAL:
        inputs = [Value(array.dtype.name, array.shape) for array in arrays]
        yield Node(op, inputs, [Value("float64", ())], SIGNATURES[op].defaults | attrs), arrays


def native_cases(dtype):
    feeds = operands(dtype)
    for name in (name for name in CALLS if is_defined(name, dtype) and "resize" not in name):
        try:
            program, found = tvm_ir.read(build(CALLS[name], **feeds)), {}
        except (RuntimeError, TypeError, ValueError):
            assert (
                not dtypes.is_float(dtype) or name.startswith("logical") or name in ("all", "any")
            )
            continue  # Relax's constructors refuse, say, the sine of an integer
        if all(node.op in KERNELS for node in program.walk()):
            Interpreter(program, observe=found.__setitem__).run(list(feeds.values()))
            for node in program.walk():
                yield node, [found.get(value, value.constant) for value in node.inputs]


@pytest.fixture(scope="module")
def cases():
    return [*neutral_cases(), *native_cases("float32"), *native_cases("int32")]


def draws(node, arrays, count):
    """Bounds for the operands, and arrays that reach them. Indices and conditions stay."""
    rng, roles = np.random.default_rng(0), SIGNATURES[node.op].roles(len(arrays))

    def draw(array, role):
        is_float = dtypes.is_float(array.dtype)
        if role is Operand.INDEPENDENT and not is_float:
            return Interval(float(array.min()), float(array.max())), array
        low, high = np.sort(rng.choice(ENDS, 2)).astype("float64" if is_float else "int64")
        inside = rng.choice([low, high, *rng.uniform(low, high, 2), np.clip(0, low, high)], 3)
        drawn = rng.choice(inside[: rng.integers(1, 4)], array.shape)
        return Interval(float(low), float(high)), np.asarray(drawn, low.dtype)

    for _ in range(count):
        pairs = list(map(draw, arrays, roles))
        yield [bound for bound, _ in pairs], [array for _, array in pairs]


def results_of(node, arrays):
    wide = [Value(v.dtype.replace("int32", "int64"), v.shape) for v in node.outputs]
    with np.errstate(all="ignore"):
        return compute(dataclasses.replace(node, outputs=wide), arrays, {})


def test_every_rule_has_a_case(cases):
    without_kernels = {"resize", *SHUFFLES}
    assert without_kernels.isdisjoint(KERNELS)
    assert intervals.RULES.keys() - {node.op for node, _ in cases} == without_kernels


def test_results_lie_within_each_rules_bounds(cases):
    wrong = {}
    for node, arrays in cases:
        if node.op == "cast" and not dtypes.is_float(node.output.dtype):
            continue  # propagation truncates and wraps the bounds of every integer
        for bounds, drawn in draws(node, arrays, 60):
            for found, result in zip(intervals.bounds(node, bounds), results_of(node, drawn)):
                if not dtypes.is_float(result.dtype):
                    if found.peak >= 2**53 or result.dtype == bool:
                        continue
                    found = Interval(np.floor(found.low), np.ceil(found.high))
                low, high = intervals.multiply(found, Interval(1 - 1e-9, 1 + 1e-9))
                if ((result < low - 1e-9) | (result > high + 1e-9)).any():
                    wrong[node.op] = node.attrs, bounds, found, result.min(), result.max()
    assert not wrong


def test_no_op_magnifies_a_small_error_past_its_gain(cases):
    step, wrong = 2.0**-25, {}
    rng, tried = np.random.default_rng(0), set()
    for node, arrays in cases:
        if node.op in _GAINS or node.kind == "product":  # theirs follow from typical sizes
            continue
        floats = [i for i, value in enumerate(node.inputs) if dtypes.is_float(value.dtype)]
        node = dataclasses.replace(node, inputs=[Value(v.dtype, v.shape) for v in node.inputs])
        for bounds, drawn in draws(node, arrays, 30 * dtypes.is_float(node.output.dtype)):
            for position in floats:
                gain, moved = node.signature.gain, list(drawn)
                shift = rng.choice([step, -step, 0], drawn[position].shape)
                moved[position] = np.clip(drawn[position] + shift, *bounds[position])
                before, after = results_of(node, drawn)[0], results_of(node, moved)[0]
                with np.errstate(invalid="ignore"):
                    if (abs(after - before) > 1.001 * gain * step + 1e-12 * abs(before)).any():
                        wrong[node.op] = position, bounds, gain
                tried.update([node.op] if gain < np.inf else [])
    assert not wrong
    assert {"add", "tanh", "relu", "mean", "max_pool", "clip"} <= tried
