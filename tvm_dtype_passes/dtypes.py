"""Dtypes by name, their limits, and conversion of arrays by value."""

import math
import reprlib
from typing import Any

import ml_dtypes
import numpy as np

from .errors import Error

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
ALL = (*FLOATS, *INTEGERS, "bool")

_NAMES = {
    **{name: name for name in ALL},
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(["fp32", "f32", "float", "single"], "float32"),
    **dict.fromkeys(["fp64", "f64", "double"], "float64"),
}


def parse(dtype: Any) -> str:
    """The canonical name of NumPy's or PyTorch's dtype, or of a dtype's name in any case."""
    if name := _canonical(dtype):
        return name
    raise Error(f"unknown dtype {reprlib.repr(dtype)}; the dtypes are {', '.join(ALL)}")


def is_one_of(dtype: Any, *names: str) -> bool:
    return _canonical(dtype) in names


def _canonical(dtype: Any) -> str | None:
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype)
    return _NAMES.get(name.strip().lower().removeprefix("torch."))


def is_float(dtype: str | np.dtype) -> bool:
    return "float" in (dtype if isinstance(dtype, str) else dtype.type.__name__)


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if dtype == "bool":
        return 0, 1
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def extremes(dtype: str) -> tuple[float, float]:
    """The values that nothing lies below or above."""
    return (-math.inf, math.inf) if is_float(dtype) else limits(dtype)


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def smallest_normal(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def accumulator(dtype: str) -> str:
    """The dtype to compute in: float32 for a 16-bit float, and any other as it is."""
    return "float32" if dtype in HALVES else dtype


def promote(*names: str) -> str:
    """The dtype that holds the values of all, as NumPy would choose it."""
    if len(set(names)) == 1:
        return names[0]
    return np.result_type(*map(accumulator, names)).name


def convert(array: Any, dtype: str) -> np.ndarray:
    """Convert as a cast in the graph does: round to a float, truncate to an integer."""
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        if is_float(array.dtype) and dtype in INTEGERS:
            return _truncate(widen(array), dtype)
        return array.astype(dtype, copy=False)


def carrier(dtype: str) -> str:
    """The integers through which a float is cast to `dtype`, as C compilers for x86 choose them."""
    return "int32" if np.can_cast(dtype, "int32") else "int64"


def _truncate(array: np.ndarray, dtype: str) -> np.ndarray:
    """Truncate as x86 does: what the carrier lacks becomes its lowest value, and then wraps."""
    lowest = float(limits(carrier(dtype))[0])
    carried = np.where(abs(array) < -lowest, array, lowest).astype(carrier(dtype)).astype(dtype)
    if dtype != "uint64":
        return carried
    is_large = (array >= -lowest) & (array < -2 * lowest)
    return np.where(is_large, np.where(is_large, array, 0).astype(dtype), carried)


def widen(array: np.ndarray) -> np.ndarray:
    return convert(array, "float64") if is_float(array.dtype) else array


def all_finite(array: np.ndarray) -> bool:
    if array.dtype == "float16":  # NumPy is ten times quicker on its bits, and this is on every run
        return bool((array.view("uint16") & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(array).all())


def overflows(array: np.ndarray, dtype: str) -> np.ndarray:
    """Which elements lie outside `dtype`. A float dtype holds infinities and NaN."""
    array = widen(array)
    if is_float(dtype):
        return np.isfinite(array) & np.isinf(convert(array, dtype))
    low, high = limits(dtype)
    if not is_float(array.dtype):
        array = array.astype("uint8") if array.dtype == bool else array
        return (array < low) | (array > high)
    # high + 1 is a power of two, which float64 holds, as it does not hold int64's maximum.
    return ~((np.trunc(array) >= low) & (array < float(high + 1)))


def saturate(array: np.ndarray, dtype: str) -> np.ndarray:
    """Convert, with the nearest limit for what lies outside `dtype`, and 0 for an integer's NaN."""
    if dtype == "bool":
        return convert(array, dtype)
    outside, array = overflows(array, dtype), widen(array)
    low, high = (np.array(limit, dtype) for limit in limits(dtype))
    inside = convert(np.where(outside, np.zeros_like(array), array), dtype)
    return np.where(outside & (array < 0), low, np.where(outside & (array > 0), high, inside))


def holds(dtype: str, array: np.ndarray) -> bool:
    """Whether `dtype` keeps every element: an integer exactly, a float to its usual precision."""
    if overflows(array, dtype).any():
        return False
    array = widen(array)
    kept = widen(convert(array, dtype))
    if not is_float(dtype):
        return bool((kept == array).all())
    return bool(np.allclose(kept, array, rtol=epsilon(dtype), atol=0, equal_nan=True))
