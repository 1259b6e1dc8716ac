"""Flattens a scatter whose indices cover only a corner of the data, which TVM gets wrong."""

from . import dims
from .builder import op
from .casts import cast
from .indexing import coordinates, reshape, scalar
from .program import Value


def uncovered_sizes(x: Value, indices: Value, axis: int) -> list[tuple[dims.Dim, dims.Dim]]:
    """The sizes of `x` and of the indices, along the other axes where they may differ."""
    pairs = enumerate(zip(x.shape, indices.shape))
    return [(size, count) for other, (size, count) in pairs if other != axis and size != count]


def flat_operands(x: Value, indices: Value, updates: Value, axis: int) -> list[Value]:
    """Vectors, whose scatter along axis 0 has the same elements as this one."""
    indices = cast(indices, "int64")
    offsets = op.where(indices < 0, indices + scalar(x.shape[axis]), indices)
    offsets = offsets * scalar(dims.size(x.shape[axis + 1 :]))
    for other in range(x.rank):
        if other != axis:
            stride = scalar(dims.size(x.shape[other + 1 :]))
            offsets = offsets + coordinates(indices.shape, other) * stride
    return [reshape(y, [dims.size(y.shape)]) for y in (x, offsets, updates)]
