"""Ops whose result has a size that depends on the data."""

import math
from typing import Any

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import op
from ....graph.casts import cast
from ....graph.indexing import broadcast, coordinates, positions, reshape, scalar, slice_axis
from ....graph.program import Value
from .layout import flatten, split_up
from .loops import always, repeat
from .operands import (
    axis_of,
    concat,
    flat,
    move_axis,
    optional,
    single,
    sizes,
    stack,
    tensor,
    unsqueeze,
    vector,
)
from .reductions import first_true, reduce
from .table import converts


def _true_positions(mask: Value) -> Value:
    """Where a vector is true. Each such position goes to its rank, the others to a spare slot."""
    (length,), ones = mask.shape, cast(mask, "int64")
    if length == 0:
        return ones
    (count,) = sizes(op.sum(ones, axes=(0,)))
    ranks = op.cumsum(ones, axis=0) * ones
    slots = op.full(0, shape=(length + 1,), dtype="int64")
    return slice_axis(op.scatter_elements(slots, ranks, positions(length), axis=0), 0, 1, count)


def _unravel(places: Value, shape: dims.Shape) -> list[Value]:
    """The index along each axis, for positions in the flattened tensor."""
    bounds = [dims.maximum(size, 1) for size in shape]
    strides = (dims.size(bounds[axis + 1 :]) for axis in range(len(shape)))
    return [places // scalar(stride) % scalar(size) for stride, size in zip(strides, bounds)]


@converts("NonZero")
def _non_zero(x: Value) -> Value:
    places = _true_positions(flat(cast(x, "bool")))
    if not x.rank:
        return op.full(0, shape=(0, *places.shape), dtype="int64")
    return stack(_unravel(places, x.shape), 0)


@converts("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (flat(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    condition = slice_axis(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis]))
    return op.take(x, _true_positions(condition), axis=axis)


def _take(x: Value, indices: Value) -> Value:
    return op.take(x, indices, axis=0)


def _argsort(x: Value) -> Value:
    return op.argsort(x, axis=0, dtype="int64")


@converts("Unique")
def _unique(x: Value, *, sorted: int, axis: int | None = None) -> tuple[Value, ...]:
    x, axis = (flat(x), 0) if axis is None else (x, axis_of(axis, x.rank))
    rows = flatten(move_axis(x, axis, 0), axis=1)
    length, width = rows.shape
    index = positions(length)
    if length == 0:
        return x, index, index, index

    def sort_by_column(turn: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        """Stable sorts, from the last column to the first, order the rows as words are."""
        (order,) = state
        keys = _take(op.take(rows, scalar(width - 1) - turn, axis=1), order)
        return always(), [_take(order, _argsort(keys))], []

    (order,), _ = repeat(sort_by_column, scalar(width), [index])
    this, last = _take(rows, order), _take(rows, _take(order, op.maximum(index - 1, 0)))
    same = op.equal(this, last)
    if dtypes.is_float(x.dtype):
        same = same | (op.isnan(this) & op.isnan(last))
    is_new = op.equal(index, 0) | ~op.all(same, axes=(1,))
    starts = _true_positions(is_new)
    ends = slice_axis(concat([starts, vector([length])], 0), 0, 1, starts.shape[0])
    first, counts = _take(order, starts), ends - starts
    groups = op.cumsum(cast(is_new, "int64"), axis=0) - 1
    inverse = op.scatter_elements(index, order, groups, axis=0)
    if not sorted:
        arrival = _argsort(first)
        first, counts = _take(first, arrival), _take(counts, arrival)
        inverse = _take(_argsort(arrival), inverse)
    return op.take(x, first, axis=axis), first, inverse, counts


@converts("NonMaxSuppression")
def _non_max_suppression(boxes: Value, scores: Value, *limits: Any, center_point_box: int) -> Value:
    """Each step takes the best remaining box of every image and class, and drops its overlaps."""
    most, max_overlap, min_score = (x if x is None else single(x) for x in optional(limits, 3))
    require(boxes.rank == scores.rank == 3 and boxes.shape[2] == 4, f"{boxes} are no boxes")
    a, b = split_up(unsqueeze(boxes, 1), outputs=2, axis=3)
    corners = (a - b / 2, a + b / 2) if center_point_box else (op.minimum(a, b), op.maximum(a, b))
    low, high = (broadcast(corner, (*scores.shape, 2)) for corner in corners)

    def area(start: Value, end: Value) -> Value:
        return op.prod(op.maximum(end - start, 0), axes=(3,))

    def step(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        (alive,) = state
        peak = reduce("max", op.where(alive, scores, -math.inf), (2,))
        best = first_true(alive & ~(scores < peak), 2)
        found = op.where(reduce("any", alive, (2,)), best, -1)
        index = broadcast(unsqueeze(best, 3), (*best.shape, 2))
        start, end = (op.gather_elements(corner, index, axis=2) for corner in (low, high))
        shared = area(op.maximum(low, start), op.minimum(high, end))
        overlap = shared / (area(low, high) + area(start, end) - shared)
        is_dropped = overlap > (0 if max_overlap is None else max_overlap)
        alive = alive & ~is_dropped & ~op.equal(coordinates(scores.shape, 2), best)
        return op.any(alive, axes=(0, 1, 2)), [alive], [reshape(found, scores.shape[:2])]

    alive = broadcast(always(), scores.shape) if min_score is None else scores > min_score
    trips = op.minimum(tensor(0 if most is None else most), scalar(scores.shape[2]))
    _, (chosen,) = repeat(step, trips, [alive])
    chosen = move_axis(chosen, 0, 2)
    places = _true_positions(flat(chosen) >= 0)
    image, label, _ = _unravel(places, chosen.shape)
    return stack([image, label, _take(flat(chosen), places)], 1)
