"""Conversions by value, as the model's boundary needs them: they round and saturate."""

import numpy as np

from .. import dtypes
from ..graph.builder import in_role, op
from ..graph.casts import cast, explicit_cast
from ..graph.program import Role, Value


def convert(x: Value, dtype: str, *, rounding: bool = True) -> Value:
    """Convert by value. To an integer it rounds to the nearest and saturates, and NaN gives 0.

    rounding: if false, a fraction is cut off instead.
    """
    if x.dtype == dtype or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    if dtype not in dtypes.INTEGERS:
        return explicit_cast(x, dtype)
    if x.dtype in dtypes.INTEGERS:
        (low, high), (lowest, highest) = dtypes.limits(dtype), dtypes.limits(x.dtype)
        x = op.maximum(x, low) if low > lowest else x
        return explicit_cast(op.minimum(x, high) if high < highest else x, dtype)
    x = cast(x, "float32") if x.dtype in dtypes.HALVES else x
    return saturate(op.round(x) if rounding else x, dtype)


def saturate(x: Value, dtype: str) -> Value:
    low, high = dtypes.limits(dtype)
    x = op.where(op.isnan(x), 0, x)
    with in_role(Role.LEGALIZED):  # no NaN reaches these, and nothing out of range the cast
        x = op.maximum(x, low)
        if high < 1 / dtypes.epsilon(x.dtype):
            return explicit_cast(op.minimum(x, high), dtype)
        past = x >= float(high + 1)  # the float has no room for the limit itself
        return op.where(past, high, explicit_cast(op.where(past, 0, x), dtype))


def quantize(x: Value, scale: Value, zero_point: Value, dtype: str, division: str = "") -> Value:
    """Emit `round(x / scale) + zero_point`, saturated. `division` is the dtype to divide in."""
    division = dtypes.promote(division or x.dtype, "float32")
    attrs = {"division": division, "rounding": "round", "integers": dtype}
    return op.quantize(x, scale, zero_point, dtype=dtype, **attrs)


def dequantize(x: Value, scale: Value, zero_point: Value, dtype: str) -> Value:
    work = dtypes.promote(dtype, x.dtype, "float32")  # it holds every integer of x's dtype
    return convert(op.dequantize(x, cast(scale, work), zero_point, dtype=work), dtype)
