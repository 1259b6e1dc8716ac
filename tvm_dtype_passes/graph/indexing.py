"""Shorthand for reshaping and indexing while building a graph, with symbolic sizes too."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import Error, require
from . import dims
from .builder import append, constant, once, op, require_at_most, require_equal
from .dims import Dim
from .program import Node, Value

_MAX_COMPLEXITY = 8


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """Reshape as NumPy does: one dimension may be -1."""
    shape = tuple(map(dims.normal, shape))
    if -1 in shape:
        rest = dims.size(dim for dim in shape if dim != -1)
        if rest == 0 or shape.count(-1) > 1:
            raise Error(f"cannot reshape {x} to {shape}")
        inferred = dims.normal(dims.size(x.shape) // rest)
        if not isinstance(inferred, int) and not inferred.is_polynomial():
            require_at_most(1, rest, "cannot reshape {} to {}", x.shape, shape)
        shape = tuple(inferred if d == -1 else d for d in shape)
    if shape == x.shape:
        return x
    if x.constant is not None and dims.is_static(shape) and dims.size(shape) == x.constant.size:
        return constant(x.constant.reshape(shape))
    return op.reshape(x, shape=shape)


def with_shape(x: Value, shape: Sequence[Dim]) -> Value:
    """Require `x` to have these sizes, though its own may be written otherwise."""
    problem, shape = "a tensor of the shape {} must have the shape {}", tuple(shape)
    require(x.rank == len(shape), problem.format(x.shape, shape))
    for own, wanted in zip(x.shape, shape):
        require_equal(own, wanted, problem, x.shape, shape)
    return reshape(x, shape)


def along(x: Value, axes: Sequence[int], rank: int) -> Value:
    """Reshape `x` so that it broadcasts along `axes` of a tensor of `rank`."""
    sizes = dict(zip(axes, x.shape))
    return reshape(x, [sizes.get(axis, 1) for axis in range(rank)])


def broadcast(x: Value, shape: Iterable[Dim]) -> Value:
    shape = tuple(map(dims.normal, shape))
    return x if shape == x.shape else op.broadcast_to(x, shape=shape)


def permute(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return x if axes == tuple(range(x.rank)) else op.transpose(x, axes=axes)


def slice_axis(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """Take `count` elements along `axis`, from `start` on. They must exist."""
    start, count = dims.normal(start), dims.normal(count)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return op.slice(x, axes=(axis % x.rank,), starts=(start,), counts=(count,), steps=(step,))


def scalar(dim: Dim) -> Value:
    """A dimension as an int64 scalar."""
    dim = dims.normal(dim)
    return constant(dim, "int64") if isinstance(dim, int) else op.size(dim=dim, dtype="int64")


def positions(count: Dim) -> Value:
    """0, 1, ..., count - 1 as int64."""
    count = dims.normal(count)
    if isinstance(count, int) and count <= 2**16:
        return constant(np.arange(count, dtype="int64"))
    return op.arange(count=count, dtype="int64")


def coordinates(shape: Sequence[Dim], axis: int) -> Value:
    """Each element's index along `axis`, in a form that broadcasts to `shape`."""
    return along(positions(shape[axis]), [axis % len(shape)], len(shape))


def bind_sizes(sizes: Value) -> tuple[Dim, ...]:
    """Define symbols for the elements of an int64 vector that is known only at run time."""
    *symbols, lack = (dims.fresh() for _ in range(sizes.shape[0] + 1))
    below_zero = -op.min(sizes, axes=(0,), keepdims=True)
    op.bind(op.maximum(op.concat(sizes, below_zero, axis=0), 0), symbols=(*symbols, lack))
    require_at_most(lack, 0, "one of its sizes is -{}", lack)
    return tuple(symbols)


def with_simple_sizes(x: Value) -> Value:
    """Give a symbol to each size of `x` that is deeply nested, as after a chain of slices.

    Each op may mention its operand's size several times, so the expressions would grow
    exponentially, for us and for TVM.
    """

    def named(dim: Dim) -> Dim:
        symbol = dims.fresh()
        op.bind(reshape(scalar(dims.maximum(dim, 0)), [1]), symbols=(symbol,))
        return symbol

    nested = [dim for dim in x.shape if dims.complexity(dim) > _MAX_COMPLEXITY]
    symbols = {dim: once(("symbol", dim), functools.partial(named, dim)) for dim in nested}
    if not symbols:
        return x
    result = Value(x.dtype, tuple(symbols.get(dim, dim) for dim in x.shape))
    return append(Node("reshape", [x], [result], {"shape": result.shape}))[0]


def from_start(indices: Value, size: Dim) -> Value:
    """Make negative indices count from the start, as int64. One outside `size` is an error."""
    return op.take(positions(size), indices, axis=0, mode="raise")
