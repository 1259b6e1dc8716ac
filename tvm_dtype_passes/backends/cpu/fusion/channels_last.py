"""Expansions that let an image keep its channels innermost, as the convolutions want them."""

import math

from ....graph import dims
from ....graph.builder import constant, op, repeat
from ....graph.indexing import along, broadcast, permute, reshape, slice_axis
from ....graph.program import Node, Value
from ....lowering.definitions import DEFINITIONS


def channel_norm(node: Node, x: Value, gamma: Value, beta: Value) -> Value | list[Value]:
    """Expand a group or instance norm. PyTorch exports the first as the second, reshaped."""
    attrs, image = node.attrs, x
    if not attrs["groups"] and x.rank == 3 and (reshaping := x.made_by("reshape")):
        whole = reshaping.inputs[0]
        if whole.rank > 3 and whole.shape[0] == x.shape[0] and _divides(x.shape[1], whole.shape[1]):
            image = whole
    is_usual = attrs["along"] == (1,) and attrs["axes"] == tuple(range(2, x.rank))
    is_affine = attrs["scale"] and attrs["center"]
    if not (is_usual and is_affine and image.rank > 3 and x.dtype == "float32"):
        return DEFINITIONS[node.op](node, x, gamma, beta)
    (count, channels), groups = image.shape[:2], attrs["groups"] or x.shape[1]

    def per_channel(y: Value, rows: dims.Dim) -> Value:
        if dims.size(y.shape) != dims.size((rows, channels)):
            y = broadcast(reshape(y, (rows, groups, 1)), (rows, groups, channels // groups))
        return along(reshape(y, (rows, channels)), [0, 1], image.rank)

    def mean(y: Value) -> Value:
        """Average line by line at first, so that threads share the work in any layout."""
        lines = op.mean(y, axes=(y.rank - 1,), keepdims=True)
        planes = op.mean(lines, axes=tuple(range(2, y.rank - 1)), keepdims=True)
        return op.mean(reshape(planes, (count, groups, channels // groups)), axes=(2,))

    centre = per_channel(mean(image), count)
    deviations = image - centre
    inverse = per_channel(1 / op.sqrt(mean(deviations * deviations) + attrs["epsilon"]), count)
    # The deviations are computed anew, which costs less than storing them.
    y = (image - centre) * (inverse * per_channel(gamma, 1)) + per_channel(beta, 1)
    return reshape(y, x.shape)


def _divides(part: dims.Dim, whole: dims.Dim) -> bool:
    return isinstance(part, int) and isinstance(whole, int) and whole % part == 0


def undone_reshape(node: Node, x: Value) -> Value | list[Value]:
    """Drop a reshape that undoes another, and would store the tensor row by row on the way."""
    if (first := x.made_by("reshape")) and first.inputs[0].shape == node.output.shape:
        return first.inputs[0]
    return repeat(node, [x], [x.dtype])


def conv_transpose(node: Node, x: Value, weight: Value) -> Value | list[Value]:
    """Write a strided transposed convolution as an ordinary one, with channels for each phase.

    A phase meets only some taps, so none of the zeros in between is multiplied.
    """
    attrs, (inputs, outputs, *window) = node.attrs, weight.shape
    strides, rank = attrs["strides"], len(window)
    is_plain = attrs["groups"] == 1 and set(attrs["dilation"]) == {1} and math.prod(strides) > 1
    is_cropped = all(before >= 0 for before, _ in attrs["padding"])
    if not (is_plain and is_cropped and dims.is_static((*weight.shape, *x.shape[2:]))):
        return DEFINITIONS[node.op](node, x, weight)
    taps = [-(-size // stride) for size, stride in zip(window, strides)]
    widths = [(0, n * stride - size) for n, stride, size in zip(taps, strides, window)]
    if any(after for _, after in widths):
        weight = op.pad(weight, constant(0, weight.dtype), widths=((0, 0), (0, 0), *widths))
    kernels = reshape(weight, (inputs, outputs, *(n for pair in zip(taps, strides) for n in pair)))
    for axis, count in enumerate(taps):
        kernels = slice_axis(kernels, 2 + 2 * axis, count - 1, count, -1)
    kernels = permute(kernels, [*range(3, 2 + 2 * rank, 2), 1, 0, *range(2, 2 + 2 * rank, 2)])

    starts = [before for before, _ in attrs["padding"]]
    ends = (start + size for start, size in zip(starts, node.output.shape[2:]))
    lengths = [max(-(-end // stride), n) for end, stride, n in zip(ends, strides, x.shape[2:])]
    padding = tuple((n - 1, length - size) for n, length, size in zip(taps, lengths, x.shape[2:]))
    ones = {"strides": (1,) * rank, "dilation": (1,) * rank, "dtype": node.output.dtype}
    y = op.conv(x, reshape(kernels, (-1, inputs, *taps)), padding=padding, **ones)
    y.producer.has_rounded_operands = node.has_rounded_operands
    y = reshape(permute(y, [0, *range(2, 2 + rank), 1]), (x.shape[0], *lengths, *strides, outputs))
    interleaved = (1 + axis + side for axis in range(rank) for side in (0, rank))
    y = permute(y, [0, *interleaved, y.rank - 1])
    y = reshape(y, (x.shape[0], *(n * stride for n, stride in zip(lengths, strides)), outputs))
    y = permute(y, [0, rank + 1, *range(1, rank + 1)])
    for axis, start in enumerate(starts, 2):
        y = slice_axis(y, axis, start, node.output.shape[axis])
    return y
