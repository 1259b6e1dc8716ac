"""Ops that read or write elements by index."""

from .... import dtypes
from ....errors import require
from ....graph import dims, indexing
from ....graph.builder import op
from ....graph.casts import cast, in_float32
from ....graph.dims import Shape
from ....graph.indexing import broadcast, coordinates, reshape, scalar, slice_axis, with_shape
from ....graph.program import Value
from ....graph.scattering import flat_operands, uncovered_sizes
from ..folding import known
from .operands import axis_of, choice, in_range, pick, static, tensor
from .table import converts


@converts("Gather")
def _gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    if known(indices) is not None and isinstance(x.shape[axis], int):
        indices = in_range(indices, x.shape[axis])
    return op.take(x, indices, axis=axis)


@converts("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    return _gather_from_corner(x, in_range(indices, x.shape[axis]), axis)


def _gather_from_corner(x: Value, indices: Value, axis: int) -> Value:
    for other, count in enumerate(indices.shape):  # Relay wants the other axes equal
        x = x if other == axis or count == x.shape[other] else slice_axis(x, other, 0, count)
    return op.gather_elements(x, indices, axis=axis)


def _rows(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value]:
    """Merge the indexed axes of `x`, and find the row that each tuple of indices then means."""
    depth = batch_dims + static(indices.shape[-1], "the length of an index")
    require(0 <= batch_dims < indices.rank and depth <= x.rank, f"{indices} cannot index {x}")
    indices = with_shape(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]))
    tuples: Shape = indices.shape[:-1]
    row = tensor(0)
    for axis, size in enumerate(x.shape[:depth]):
        if axis < batch_dims:
            index = coordinates((*x.shape[:batch_dims], *tuples[batch_dims:]), axis)
        else:
            index = in_range(pick(indices, -1, axis - batch_dims), size)
        row = index if axis == 0 else row * scalar(size) + index
    return reshape(x, (dims.size(x.shape[:depth]), *x.shape[depth:])), broadcast(row, tuples)


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return op.take(*_rows(x, indices, batch_dims), axis=0)


@converts("Scatter", "ScatterElements")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    axis = axis_of(axis, x.rank)
    indices = in_range(indices, x.shape[axis])
    return _scatter(x, indices, with_shape(updates, indices.shape), axis, reduction)


@converts("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    table, rows = _rows(x, indices, 0)
    updates = with_shape(updates, (*rows.shape, *table.shape[1:]))
    shape = dims.size(rows.shape), dims.size(table.shape[1:])
    table = reshape(table, (table.shape[0], shape[1]))
    rows = broadcast(reshape(rows, (shape[0], 1)), shape)
    return reshape(_scatter(table, rows, reshape(updates, shape), 0, reduction), x.shape)


def _scatter(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    if reduction == "mean":
        return _scatter_mean(x, indices, updates, axis)
    names = {"none": "update"} | {name: name for name in ("add", "mul", "max", "min")}
    name = choice("reduction", reduction, names)
    if uncovered_sizes(x, indices, axis):
        operands = flat_operands(x, indices, updates, axis)
        return reshape(op.scatter_elements(*operands, axis=0, reduction=name), x.shape)
    return op.scatter_elements(x, indices, updates, axis=axis, reduction=name)


@in_float32
def _scatter_mean(x: Value, indices: Value, updates: Value, axis: int) -> Value:
    def total(start: Value, terms: Value) -> Value:
        return _scatter(start, indices, terms, axis, "add")

    working = x.dtype if x.dtype in (*dtypes.FLOATS, "uint64") else "int64"
    count = total(*(op.full(1, shape=y.shape, dtype=working) for y in (x, updates)))
    if dtypes.is_float(x.dtype):
        return total(x, updates) / count
    # Quotients and remainders are summed apart, since the sum itself may not fit.
    start, terms = cast(x, working), cast(updates, working)
    shared = _gather_from_corner(count, indices, axis)
    whole, parts = total(start // count, terms // shared), total(start % count, terms % shared)
    return cast(whole + parts // count, x.dtype)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = axis_of(axis, cache.rank)
    require(axis > 0, "the axis cannot be the batch's")
    indices = coordinates(update.shape, axis)
    if starts is not None:
        indices = indices + indexing.along(starts, [0], cache.rank)
    length = cache.shape[axis]
    if choice("mode", mode, {"linear": False, "circular": True}):
        indices = indices % scalar(dims.maximum(length, 1))
    else:  # no start counts from the end
        indices = in_range(op.where(indices < 0, scalar(length), indices), length)
    indices = broadcast(indices, update.shape)
    return op.scatter_elements(cache, indices, update, axis=axis)


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    time = coordinates(x.shape, time_axis)
    lengths = with_shape(cast(lengths, "int64"), [x.shape[batch_axis]])
    lengths = indexing.along(lengths, [batch_axis], x.rank)
    source = in_range(op.where(time < lengths, lengths - 1 - time, time), x.shape[time_axis])
    return op.gather_elements(x, broadcast(source, x.shape), axis=time_axis)
