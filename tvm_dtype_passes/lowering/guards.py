"""Guards: each leaves an op as it is, and chooses another value where TVM's result is wrong.

The op becomes LEGALIZED, and the `where` after it a GUARD. Our own kernels get the op right, so the
back end takes the guard off again.
"""

import functools
import math
from typing import Any

from ..graph.builder import in_role, op, repeat
from ..graph.casts import cast, in_float32
from ..graph.program import Node, Role, Value

# The coefficients of x, x**3, x**5 and so on.
_SERIES = {
    "tanh": (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075),
    "sinh": tuple(1 / math.factorial(n) for n in range(1, 15, 2)),
    "atanh": tuple(1 / n for n in range(1, 15, 2)),
}
_NEAR_ZERO = 1 / 16  # each term of a series is then worth eight bits


def _guarded(node: Node, operands: list[Value], is_wrong: Value, right: Any) -> Value:
    (declared,) = node.signature.result_dtypes(operands[0].dtype, None)
    with in_role(Role.LEGALIZED):
        (found,) = repeat(node, operands, [declared])
    with in_role(Role.GUARD):
        return op.where(is_wrong, right, found)


def may_be_nan(value: Value) -> bool:
    return value.constant is None or bool((value.constant != value.constant).any())


def through_nan(node: Node, *operands: Value) -> Value:
    """Guard an op so that a NaN among its operands gives NaN, and differs from everything."""
    tests = [op.isnan(value) for value in operands if may_be_nan(value)]
    right = True if node.output.dtype == "bool" else math.nan
    return _guarded(node, list(operands), functools.reduce(op.logical_or, tests), right)


@in_float32
def extreme(node: Node, x: Value) -> Value:
    """Guard a maximum or a minimum. TVM starts from the last finite value, and drops NaN."""
    start = math.inf if node.op == "min" else -math.inf
    is_number = x < start if node.op == "min" else x > start
    kinds = op.where(op.isnan(x), 2, cast(is_number, "uint8"))
    worst = op.max(kinds, **node.attrs) if node.op == "min" else repeat(node, [kinds], ["uint8"])[0]
    special = op.where(op.equal(worst, 2), math.nan, start, dtype=x.dtype)
    return _guarded(node, [x], op.not_equal(worst, 1), special)


def _series(name: str, x: Value) -> tuple[Value, Value]:
    """Where `x` is near zero, and the function's value there."""
    *lower, highest = _SERIES[name][: 7 if x.dtype == "float64" else 3]
    square = x * x
    total: Any = highest
    for term in reversed(lower):
        total = total * square + term
    return square < _NEAR_ZERO**2, x * total


def near_zero(node: Node, x: Value) -> Value:
    """Guard with a series. TVM subtracts numbers that are nearly 1, so its tanh(1e-10) is 0."""
    return _guarded(node, [x], *_series(node.op, x))


def hyperbolic(node: Node, x: Value) -> Value:
    """Guard `cosh` and `sinh`. TVM halves `exp(x)`, which overflows before they do."""
    signed_half = op.where(x < 0, -0.5, 0.5, dtype=x.dtype)
    root = op.exp(x * signed_half)
    is_far = root > 1e10
    far = (root * (0.5 if node.op == "cosh" else signed_half)) * root
    if node.op == "cosh":
        return _guarded(node, [x], is_far, far)
    is_near, near = _series(node.op, x)
    return _guarded(node, [x], is_far | is_near, op.where(is_near, near, far))
