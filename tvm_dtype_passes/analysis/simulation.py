"""Runs a source program with some of what its planned dtypes would do to it, to see the harm."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from ..graph.program import Node, Value
from ..reference.interpreter import Interpreter

NEGLIGIBLE_UNDERFLOW = 2.0**-16  # as a share of an output's size, or of 1 if that is less


class Storage(NamedTuple):
    """How a plan holds the tensors of its source. All is by name.

    dtypes: of the tensors that it decided on.
    operands: the dtype of a product's operands.
    scales: what a tensor is divided by before it is stored.
    runtime_scaled: the tensors that a run-time scale keeps within their dtype.
    is_strict: whether the plan may use no float32.
    """

    dtypes: Mapping[str, str] = {}
    operands: Mapping[str, str] = {}
    scales: Mapping[str, float] = {}
    runtime_scaled: Collection[str] = ()
    is_strict: bool = False

    def dtype_of(self, value: Value) -> str:
        return self.dtypes.get(value.name, value.dtype)

    def operands_of(self, node: Node) -> str | None:
        return self.operands.get(node.output.name) if node.kind == "product" else None


def within_limits(
    interpreter: Interpreter,
    stored: Mapping[Value, str],
    overflow: bool = True,
    on_loss: Callable[[Value, str], Any] = lambda value, loss: None,
    scales: Mapping[str, float] = {},
) -> Interpreter:
    """Make an interpreter in which some values underflow, and overflow if asked, in these dtypes.

    Nothing else is rounded. `on_loss` hears of each "overflow" and "underflow".
    """

    def limited(value: Value, array: Any) -> Any:
        if value not in stored:
            return array
        dtype, scale = stored[value], scales.get(value.name, 1)
        sizes = np.abs(dtypes.convert(array, "float32") if array.itemsize < 4 else array)
        largest = dtypes.limits(dtype)[1] * scale if overflow else math.inf
        places = np.flatnonzero((sizes < dtypes.smallest_normal(dtype) * scale) | (sizes > largest))
        before = dtypes.widen(array.flat[places])
        after = dtypes.widen(dtypes.convert(before / scale, dtype)) * scale
        if (is_lost := before != after).any():
            on_loss(value, "overflow" if np.isinf(after[is_lost]).any() else "underflow")
            array = array.copy()
            array.flat[places] = after
        return array

    return dataclasses.replace(
        interpreter, observe=limited, read_constant=lambda value: limited(value, value.array())
    )


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Divide the norm of the difference by that of `want`. Infinities and NaNs must match."""
    got, want = (dtypes.widen(array).astype("float64") for array in (got, want))
    is_finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~is_finite], want[~is_finite], True):
        return math.inf
    got, want = got[is_finite], want[is_finite]
    unit = np.abs(want).max(initial=0) or 1
    with np.errstate(all="ignore"):
        error = np.linalg.norm((got - want) / unit) / max(float(np.linalg.norm(want / unit)), 1)
    return float(error) if np.isfinite(error) else math.inf
