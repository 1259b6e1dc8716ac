"""Ops that combine or order the elements along axes."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from .... import dtypes
from ....graph.builder import emit, op
from ....graph.casts import cast
from ....graph.indexing import coordinates, reshape
from ....graph.program import Value
from .layout import flatten
from .operands import Ints, axes_of, axis_of, flip, sizes, wide
from .table import CONVERTERS, Converter, converts

Axes: TypeAlias = tuple[int, ...]


def reduce(name: str, x: Value, axes: Axes, keepdims: bool = True) -> Value:
    """A neutral reduction, which may be over no axes."""
    return emit(name, x, axes=tuple(sorted(axes)), keepdims=keepdims) if axes else x


def first_true(mask: Value, axis: int) -> Value:
    return op.argmax(cast(mask, "int32"), axes=(axis,), keepdims=True, dtype="int64")


def _real(x: Value) -> Value:
    return wide(x) if dtypes.is_float(x.dtype) else cast(x, "float64")


def _sum_of_squares(x: Value, axes: Axes, keepdims: bool) -> Value:
    return reduce("sum", x * x, axes, keepdims)


def _log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Value:
    peak = reduce("max", x, axes)
    peak = op.where(op.isinf(peak), 0, peak)
    total = reduce("sum", op.exp(x - peak), axes, keepdims)
    return op.log(total) + reshape(peak, total.shape)


def _reduction(function: Callable[[Value, Axes, bool], Value]) -> Converter:
    def convert(
        x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = () if axes is None else axes_of(axes, x.rank)
        if not chosen and not noop_with_empty_axes:
            chosen = tuple(range(x.rank))
        return cast(function(x, chosen, bool(keepdims)), x.dtype)

    return convert


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, *how: reduce("sum", op.abs(x), *how),
    "ReduceL2": lambda x, *how: op.sqrt(_sum_of_squares(_real(x), *how)),
    "ReduceLogSum": lambda x, *how: op.log(reduce("sum", _real(x), *how)),
    "ReduceLogSumExp": lambda x, *how: _log_sum_exp(_real(x), *how),
    "ReduceMax": lambda *how: reduce("max", *how),
    "ReduceMean": lambda *how: reduce("mean", *how),
    "ReduceMin": lambda *how: reduce("min", *how),
    "ReduceProd": lambda *how: reduce("prod", *how),
    "ReduceSum": lambda *how: reduce("sum", *how),
    "ReduceSumSquare": lambda x, *how: _sum_of_squares(wide(x), *how),
}


def _position(
    name: str, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    how = {"keepdims": bool(keepdims), "last": bool(select_last_index)}
    return emit(name, x, axes=(axis_of(axis, x.rank),), dtype="int64", **how)


def _running(name: str, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    along = axis_of(axis, x.rank)
    result = emit(name, flip(x, along) if reverse else x, axis=along, exclusive=bool(exclusive))
    return flip(result, along) if reverse else result


def _normalized(function: Callable[..., Value], x: Value, *, axis: int, opset: int) -> Value:
    """Apply a softmax. Before opset 13, it works on all the axes from `axis` on together."""
    axis = axis_of(axis, x.rank)
    if opset >= 13 or axis == x.rank - 1:
        return function(x, axis=axis)
    return reshape(function(flatten(x, axis=axis), axis=1), x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    first = op.argmax(x, axes=(axis,), keepdims=True, dtype="int64")
    return cast(op.equal(first, coordinates(x.shape, axis)), x.dtype)


CONVERTERS.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})
CONVERTERS.update(
    ArgMax=partial(_position, "argmax"),
    ArgMin=partial(_position, "argmin"),
    CumProd=partial(_running, "cumprod"),
    CumSum=partial(_running, "cumsum"),
    Hardmax=partial(_normalized, _hardmax),
    LogSoftmax=partial(_normalized, op.log_softmax),
    Softmax=partial(_normalized, op.softmax),
)


@converts("TopK")
def _top_k(x: Value, k: Ints, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, ...]:
    axis = axis_of(axis, x.rank)
    (count,) = sizes(k)
    return op.topk(x, k=count, axis=axis, largest=bool(largest), dtype="int64")
