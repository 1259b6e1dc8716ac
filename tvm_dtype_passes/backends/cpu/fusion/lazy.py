"""Holds a tensor as a formula until it must be stored, so that moving it costs nothing."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ....graph import dims
from ....graph.dims import Dim, Shape
from ....graph.program import Value
from . import terms
from .terms import Buffer, Index, Load, Piece, Scalar, Term, coordinate


class Lazy(NamedTuple):
    """A tensor as a term over a space.

    anchor: what dictates the loops, if the term has a sum: a product, a window, or the axes of
        reductions. An anchored term stays in its space, of which the tensor may be a reshaping.
    """

    space: Shape
    term: Term
    anchor: Hashable = None


# How a rule gets at its node's operands.
Lookup: TypeAlias = Callable[[Value], Lazy]


class MustStore(Exception):
    """A rule can't fuse this operand. It is tried again once the operand is in memory."""

    def __init__(self, value: Value, *, row_major: bool = False) -> None:
        self.value, self.row_major = value, row_major


def row_major(value: Value) -> Lazy:
    if value.constant is not None and value.constant.size == 1:
        return Lazy(value.shape, Scalar(value.dtype, value.constant.item()))
    return Lazy(value.shape, Load(value.dtype, value, Index.dense(enumerate(value.shape))))


def unanchored(lookup: Lookup, value: Value) -> Term:
    if lookup(value).anchor is not None:
        raise MustStore(value)
    return lookup(value).term


def is_free(term: Term) -> bool:
    """Whether computing the term again costs no more than reading it back would."""
    return isinstance(term, Scalar) or terms.as_load(term) is not None


def free(lookup: Lookup, value: Value) -> Term:
    """The term of an operand whose elements are each used many times."""
    if not is_free(lookup(value).term):
        raise MustStore(value)
    return lookup(value).term


def reshape(term: Term, old: Shape, new: Shape) -> Term | None:
    if old == new:
        return term
    changed = {index: index.reshape(old, new) for index in terms.indexes(terms.walk(term))}
    reshaped = {old: new for old, new in changed.items() if new is not None}
    return terms.reindex(term, reshaped.__getitem__) if len(reshaped) == len(changed) else None


def rename(term: Term, axes: Sequence[int]) -> Term:
    """The term with its first axis called `axes[0]`, and so on."""
    if list(axes) == list(range(len(axes))):
        return term
    return terms.substitute(term, {old: Index.of({new: 1}) for old, new in enumerate(axes)})


def broadcast(lookup: Lookup, value: Value, shape: Shape) -> Term:
    added = len(shape) - value.rank
    repeats = (1,) * added + value.shape != shape
    term = (free if repeats else unanchored)(lookup, value)
    term = rename(term, range(added, len(shape)))
    own = dict(enumerate(value.shape, added))
    term = stretched(term, own, shape)
    axes = tuple((axis, shape[axis]) for axis, size in own.items() if size != 1)
    # Vectors load slowly at a symbolic step, so what is read many times is copied first.
    is_slow = value.rank > 0 and value.shape[-1] not in (1, shape[-1])
    return terms.stage(term, axes) if is_slow and terms.volume(axes) != dims.size(shape) else term


def stretched(term: Term, own: Mapping[int, Dim], shape: Shape) -> Term:
    """Let its `own` size decide on an axis's step, where only a run tells if it is broadcast."""
    doubtful = {axis: size for axis, size in own.items() if size not in (1, shape[axis])}

    def change(index: Index) -> Index:
        steps = dict(index.steps)
        for axis in doubtful.keys() & steps.keys():
            steps[axis] *= dims.minimum(doubtful[axis] - 1, 1)
        return Index.of(steps, index.offset)

    return terms.reindex(term, change) if doubtful else term


def assemble(
    shape: Shape, order: Sequence[int], parts: Sequence[tuple[Term, Shape, Shape]]
) -> Load:
    """A buffer with its axes in this order, from terms that each have a shape and a corner."""
    index = Index.dense((axis, shape[axis]) for axis in order)
    pieces = []
    for term, sizes, corner in parts:
        place = {axis: coordinate(axis, sizes[axis], 1, corner[axis]) for axis in order}
        if 0 not in sizes:
            axes = tuple((axis, sizes[axis]) for axis in order)
            pieces.append(Piece(axes, term, index.substitute(place)))
    dtype = parts[0][0].dtype
    return Load(dtype, Buffer(dtype, tuple(shape[axis] for axis in order), tuple(pieces)), index)
