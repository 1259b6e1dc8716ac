"""Ops that rearrange, cut or extend a tensor."""

import itertools
from collections.abc import Sequence
from typing import Any

from ....errors import require
from ....graph import dims, shapes
from ....graph.builder import checking_shapes, constant, op, require_at_most, require_equal
from ....graph.dims import Dim
from ....graph.indexing import (
    broadcast,
    permute,
    positions,
    reshape,
    scalar,
    slice_axis,
    with_shape,
)
from ....graph.program import Value
from ....reference.size_arithmetic import is_nonnegative
from .operands import (
    Ints,
    axes_of,
    axis_of,
    choice,
    concat,
    entries,
    flat,
    numbers,
    pick,
    range_length,
    single,
    sizes,
    tensor,
    unsqueeze,
    vector,
)
from .table import CONVERTERS, converts

CONVERTERS["Identity"] = lambda x: x
CONVERTERS["Concat"] = lambda *parts, axis=1: concat(parts, axis_of(axis, parts[0].rank))


@converts("Reshape")
def _reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    wanted = entries(shape)
    if all(dim == -1 or is_nonnegative(dim) for dim in wanted):
        # A symbolic size is taken at its word: it is zero only where the tensor is empty anyway.
        kept = [x.shape[i] if d == 0 and not allowzero else d for i, d in enumerate(wanted)]
        return reshape(x, kept)
    target = flat(tensor(shape))
    if not allowzero:
        copied = vector([*x.shape, *[0] * len(wanted)][: len(wanted)])
        target = op.where(op.equal(target, 0), copied, target)
    rest = op.maximum(op.prod(op.abs(target), axes=(0,)), 1)
    return reshape(x, sizes(op.where(target < 0, scalar(dims.size(x.shape)) // rest, target)))


@converts("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    require(abs(axis) <= x.rank, f"{x} has no axis {axis}")
    return reshape(x, [dims.size(x.shape[:axis]), dims.size(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None or not numbers(axes, "the axes"):
        problem = "Squeeze has no axes, and was imported for symbolic sizes other than 1, not {}"
        for size in (size for size in x.shape if not isinstance(size, int)):
            require_at_most(dims.minimum(size, 2 - size), 0, problem, x.shape)
        return reshape(x, [dim for dim in x.shape if dim != 1])
    dropped = axes_of(axes, x.rank)
    x = with_shape(x, [1 if axis in dropped else dim for axis, dim in enumerate(x.shape)])
    return reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(numbers(axes, "the axes")))):
        shape.insert(axis, 1)
    return reshape(x, shape)


@converts("Transpose")
def _transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return permute(x, reversed(range(x.rank)) if not perm else axes_of(perm, x.rank))


@converts("Split")
def split_up(
    x: Value, split: Ints | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    require(num_outputs in (0, outputs), f"num_outputs is {num_outputs}, not {outputs}")
    if split is None:
        each = dims.normal((length + (outputs - 1 if num_outputs else 0)) // outputs)
        ends = [each * part for part in range(1, outputs + 1)]
        ends = [dims.minimum(end, length) for end in ends] if num_outputs else ends
    else:
        ends = list(itertools.accumulate(sizes(split)))
    require(len(ends) == outputs, f"{len(ends)} sizes do not make {outputs} parts")
    problem = "parts that end at {} do not make the shape {}"
    require_equal(ends[-1], length, problem, tuple(ends), x.shape)
    x = reshape(x, (*x.shape[:axis], ends[-1], *x.shape[axis + 1 :]))  # so that a module has it too
    return tuple(slice_axis(x, axis, a, b - a) for a, b in itertools.pairwise([0, *ends]))


@converts("Slice")
def _slice(
    x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    count = len(entries(starts))
    vectors = [flat(tensor(v)) for v in (starts, ends, [1] * count if steps is None else steps)]
    sliced = axes_of(range(count) if axes is None else axes, x.rank)
    require({len(sliced), *(v.shape[0] for v in vectors)} == {count}, "the lengths differ")
    for position, axis in enumerate(sliced):
        start, stop, step = (entries(v)[position] for v in vectors)
        require(step != 0, "the step is zero")
        if start is None or stop is None or not isinstance(step, int):
            x = _slice_at_run_time(x, axis, *(pick(v, 0, position) for v in vectors))
            continue
        length = x.shape[axis]
        start, stop = (_open_ended(bound, length) for bound in (start, stop))
        if step < 0 and isinstance(start, int) and start < -1:
            start = dims.maximum(start + length, 0)  # unlike Python, ONNX keeps element 0
        first, taken = dims.slice_bounds(length, start, stop, step)
        x = slice_axis(x, axis, first, taken, 1 if taken in (0, 1) else step)
    return x


def _open_ended(bound: Dim, length: Dim) -> Dim:
    """Read exporters' 1e9 as "to the end". Relax would plan memory for as many elements."""
    if not isinstance(bound, int) or isinstance(length, int) or not 1e9 <= abs(bound) < 2**48:
        return bound
    require_at_most(length, abs(bound) - 1, "a slice to {} would cut a size of {}", bound, length)
    return 2**62 if bound > 0 else -(2**62)


def _slice_at_run_time(x: Value, axis: int, start: Value, stop: Value, step: Value) -> Value:
    length = scalar(x.shape[axis])
    step = op.maximum(op.minimum(step, length + 1), -length - 1)
    back = op.where(step < 0, constant(1, "int64"), 0)
    start, stop = (op.where(bound < 0, bound + length, bound) for bound in (start, stop))
    start = op.minimum(op.maximum(start, 0), length - back)
    stop = op.minimum(op.maximum(stop, -back), length - back)
    return op.take(x, start + positions(range_length(start, stop, step)) * step, axis=axis)


@converts("Expand")
def _expand(x: Value, shape: Value) -> Value:
    wanted = tuple(sizes(shape))
    with checking_shapes():
        full = shapes.broadcast(x.shape, wanted)
    return broadcast(x, full)


@converts("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    counts = sizes(repeats)
    require(len(counts) == x.rank, f"the repeats {counts} do not suit {x}")
    for axis, count in enumerate(counts):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            copies = broadcast(unsqueeze(x, axis), (*before, count, size, *after))
            x = reshape(copies, (*before, count * size, *after))
    return x


@converts("Pad")
def _pad(
    x: Value, pads: Ints = (), value: Any = None, axes: Ints | None = None, **attributes: Any
) -> Value:
    mode, pads = attributes["mode"], attributes.get("paddings", pads)  # its name in opset 1
    choice("mode", mode, dict.fromkeys(["constant", "reflect", "edge", "wrap"]))
    padded = axes_of(range(x.rank) if axes is None else axes, x.rank)
    amounts = flat(tensor(pads))
    require(amounts.shape == (2 * len(padded),), f"the pads {amounts} do not suit {x}")
    added, removed = sizes(op.maximum(amounts, 0)), sizes(op.maximum(-amounts, 0))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for position, axis in enumerate(padded):
        widths[axis] = added[position], added[position + len(padded)]
    is_absent = value is None or (isinstance(value, Value) and 0 in value.shape)
    fill = single(tensor(0 if is_absent else value, x.dtype))

    def extend(y: Value) -> Value:
        # Runtimes disagree on a reflection that passes the far edge, so a feed must not cause one.
        for size, own, pair in zip(y.shape, x.shape, widths) if mode == "reflect" else ():
            if pair != (0, 0) and not isinstance(own, int):
                most = dims.maximum(size - 1, 0)
                require_at_most(dims.maximum(*pair), most, "cannot reflect {} by {}", y.shape, pair)
        return op.pad(y, fill, widths=tuple(widths), mode=mode) if set(added) - {0} else y

    def crop(y: Value) -> Value:
        for axis, before, after in zip(padded, removed, removed[len(padded) :]):
            y = slice_axis(y, axis, before, y.shape[axis] - before - after)
        return y

    # A negative pad may cut into a constant border. The other borders repeat what it leaves.
    return crop(extend(x)) if mode == "constant" else extend(crop(x))


@converts("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    return op.trilu(x, single(tensor(0 if k is None else k)), upper=bool(upper))


@converts("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    b, depth = blocksize, channels // blocksize**2
    order = choice("mode", mode, {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)})
    parts = (b, b, depth) if mode == "DCR" else (depth, b, b)
    blocks = permute(reshape(x, (batch, *parts, height, width)), order)
    return reshape(blocks, (batch, depth, height * b, width * b))


@converts("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    b = blocksize
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = permute(reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return reshape(blocks, (batch, channels * b * b, height // b, width // b))
