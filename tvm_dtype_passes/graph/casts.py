"""The one source of the casts that we insert. It steers round those that TVM gets wrong."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from .. import dtypes
from .builder import constant, current, in_role, once, op
from .program import Node, Role, Value
from .spilling import evict

_FLOAT32_ULP = 2.0**-23


def cast(value: Value, dtype: str, *, any_nan: bool = False, fold: bool = True) -> Value:
    """Return `value` as `dtype`. No cast is made twice.

    any_nan: `value` may hold NaNs with more payload than bfloat16 has.
    fold: convert a constant now. A scalar always is.
    """

    def convert() -> Value:
        if value.constant is not None and (fold or value.constant.size == 1):
            converted = constant(value.constant, dtype, value.name)
            evict(value)
            return converted
        with in_role(Role.CONVERSION):
            return _convert(value, dtype, any_nan)

    return value if value.dtype == dtype else once((value, dtype), convert)


def explicit_cast(value: Value, dtype: str) -> Value:
    """A cast that is part of what the model means, so that the interpreter rounds at it too."""
    if value.dtype == dtype or value.constant is not None:
        return cast(value, dtype)
    with in_role(Role.CONVERSION):
        result = _convert(value, dtype, any_nan=True)
    current().nodes[-1].role = Role.MODEL
    return result


def is_faulty(node: Node) -> bool:
    """Whether TVM would get this cast wrong as it stands."""
    (value,), dtype = node.inputs, node.output.dtype
    if node.is_our_cast or value.dtype == dtype:
        return False
    if (value.dtype, dtype) == ("float32", "bfloat16"):
        return not (value.producer and is_nan_guard(value.producer))
    return (
        (dtypes.is_float(value.dtype) and dtype == "bool")
        or (value.dtype, dtype) == ("float64", "float16")
        or ("bfloat16" in (value.dtype, dtype) and "float32" not in (value.dtype, dtype))
    )


def is_nan_guard(node: Node) -> bool:
    """Whether this is the `where` that precedes our casts to bfloat16."""
    test = node.inputs[0].producer if node.op == "where" and node.role is Role.CONVERSION else None
    return test is not None and test.op == "isnan" and test.inputs[0] is node.inputs[2]


def copied_operand(node: Node) -> Value | None:
    """The operand whose numbers a node hands on, changed by no more than a float's rounding."""
    to_float = node.op == "cast" and dtypes.is_float(node.output.dtype)
    copies = to_float or node.op in ("identity", "barrier") or is_nan_guard(node)
    return node.inputs[-1] if copies else None


def is_copy(node: Node) -> bool:
    return copied_operand(node) is not None


def uncast(value: Value) -> Value:
    """The value that `value` is a copy of."""
    while value.producer and (source := copied_operand(value.producer)) is not None:
        value = source
    return value


def before_our_casts(value: Value) -> Value:
    """The float that `value` is a copy of, if we made the copy."""
    while value.producer and value.producer.role is not Role.MODEL:
        source = copied_operand(value.producer)
        if source is None or not dtypes.is_float(source.dtype):
            break
        value = source
    return value


def op_of(value: Value) -> str:
    """The op that users would say a tensor comes from."""
    value = before_our_casts(value)
    if value.producer:
        return value.producer.op
    return "input" if value.constant is None else "constant"


def _convert(value: Value, dtype: str, any_nan: bool) -> Value:
    if value.dtype == "bfloat16" and dtype != "float32":
        return _convert(cast(value, "float32"), dtype, any_nan)
    if dtype == "bool" and dtypes.is_float(value.dtype):
        return op.not_equal(value, 0) | op.isnan(value)  # TVM's cast and `!=` make NaN false
    if value.dtype == "float64" and dtype == "float16":
        value = _round_to_float32_off_ties(value)
    if dtype == "bfloat16":
        value = cast(value, "float32")
        if any_nan:  # TVM rounds a NaN's payload, which can carry over into inf or -0
            value = op.where(op.isnan(value), math.nan, value)
    return op.cast(value, dtype=dtype)


def _leading_bits(value: Value, count: int) -> Value:
    """A float64 rounded to `count` significant bits, by Veltkamp's split."""
    spread = value * (2.0 ** (53 - count) + 1)
    return spread - (spread - value)


def _round_to_float32_off_ties(value: Value) -> Value:
    """Round float64 to float32, so that rounding on to float16 gives what one rounding would.

    Two roundings differ from one only where the first lands on a tie of the second. A tie has
    twelve significant bits, so such a result is moved a step back towards the true value.
    """
    rounded = op.cast(op.cast(value, dtype="float32"), dtype="float64")
    may_tie = op.equal(_leading_bits(rounded, 12), rounded)
    step = op.sign(value - rounded) * op.abs(rounded) * _FLOAT32_ULP
    return op.cast(op.where(may_tie, rounded + step, rounded), dtype="float32")


def in_float32(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Make an op of several steps compute 16-bit floats in float32, and round once at the end."""

    def floats_as(dtype: str, items: Iterable[Any]) -> list[Any]:
        return [cast(x, dtype) if isinstance(x, Value) and x.is_float else x for x in items]

    @functools.wraps(emit)
    def widened(*operands: Any, **attributes: Any) -> Any:
        given = [x.dtype for x in operands if isinstance(x, Value) and x.is_float]
        if not given:
            return emit(*operands, **attributes)
        results = emit(*floats_as(dtypes.promote("float32", *given), operands), **attributes)
        if isinstance(results, Value):
            return floats_as(given[0], [results])[0]
        return tuple(floats_as(given[0], results))

    return widened
