"""Terms: what a kernel computes at each point of a space, whose axes are numbered from 0.

Axes below 0 exist only inside a sum, as a window's do or a product's depth.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....graph import dims
from ....graph.dims import Dim, Shape
from ....graph.program import Value

Axes: TypeAlias = tuple[tuple[int, Dim], ...]  # each with its size, the outermost first

T = TypeVar("T")

_NARROW = ("float16", "bfloat16", "int8", "int16")


class Index(NamedTuple):
    """An offset, plus a step for each axis that it depends on. An axis of size 1 has none."""

    steps: tuple[tuple[int, Dim], ...] = ()
    offset: Dim = 0

    @classmethod
    def of(cls, steps: Mapping[int, Dim], offset: Dim = 0) -> Index:
        normal = ((axis, dims.normal(steps[axis])) for axis in sorted(steps))
        return cls(tuple(pair for pair in normal if pair[1] != 0), dims.normal(offset))

    @classmethod
    def dense(cls, axes: Iterable[tuple[int, Dim]]) -> Index:
        """The position in an array that has these axes."""
        steps, step = {}, 1
        for axis, size in reversed(list(axes)):
            if size != 1:
                steps[axis], step = step, step * size
        return cls.of(steps)

    def step(self, axis: int | None) -> Dim:
        return next((step for found, step in self.steps if found == axis), 0)

    def with_step(self, axis: int, step: Dim) -> Index:
        return Index.of(dict(self.steps) | {axis: step}, self.offset)

    def view(self, array: Any, axes: Axes) -> np.ndarray:
        """View the elements of an array that the index reaches along these axes."""
        flat = np.ravel(array)[self.offset :]
        strides = [self.step(axis) * flat.itemsize for axis, _ in axes]
        return as_strided(flat, [size for _, size in axes], strides)

    def substitute(self, coordinates: Mapping[int, Index]) -> Index:
        """The index in another space, given the coordinates that change in terms of the new."""
        steps: dict[int, Dim] = {}
        offset = self.offset
        for axis, step in self.steps:
            place = coordinates.get(axis, Index(((axis, 1),)))
            offset += step * place.offset
            for new, factor in place.steps:
                steps[new] = steps.get(new, 0) + step * factor
        return Index.of(steps, offset)

    def reshape(self, old: Shape, new: Shape) -> Index | None:
        """The same positions in the same order under a new shape, if steps can express them."""
        runs = list(merge_axes(tuple(enumerate(old)), [self]))
        steps, covered = {}, 1
        for axis, size in reversed(list(enumerate(new))):
            if size != 1 and runs:
                steps[axis] = self.step(runs[-1][0]) * covered
                covered = dims.normal(covered * size)
                if covered == runs[-1][1]:
                    covered, runs = 1, runs[:-1]
            elif size != 1:
                return None
        return None if runs else Index.of(steps, self.offset)


def coordinate(axis: int, size: Dim, step: Dim = 1, offset: Dim = 0) -> Index:
    return Index.of({} if size == 1 else {axis: step}, offset)


def merge_axes(axes: Axes, indexes: Iterable[Index]) -> Axes:
    """Coalesce loops: an axis takes over the one outside it where no index can tell."""
    indexes = list(indexes)
    merged: list[tuple[int, Dim]] = []
    for axis, size in axes:
        if size == 1:
            continue
        spans = (dims.normal(index.step(axis) * size) for index in indexes)
        if merged and all(i.step(merged[-1][0]) == span for i, span in zip(indexes, spans)):
            size = dims.normal(size * merged.pop()[1])
        merged.append((axis, size))
    return tuple(merged)


def volume(axes: Axes) -> Dim:
    return dims.size(size for _, size in axes)


def estimate(dim: Dim, guess: int = 32) -> int:
    """A dimension as a number, for choices that bear on speed alone."""
    return dims.substitute(dim, dict.fromkeys(dims.symbols_in(dim), guess))


@dataclass(frozen=True, eq=False)
class Term:
    dtype: str
    operands: tuple[Term, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Scalar(Term):
    number: float | Dim


@dataclass(frozen=True, eq=False)
class Load(Term):
    """An element of `source`, or `fill` where one of `bounds` is not from 0 up to its limit."""

    source: Value | Buffer
    index: Index
    bounds: tuple[tuple[Index, Dim], ...] = ()
    fill: float = 0


@dataclass(frozen=True, eq=False)
class Apply(Term):
    op: str  # an elementwise one


@dataclass(frozen=True, eq=False)
class Gather(Term):
    """A load, its first operand, moved on by `step` times its second operand."""

    step: Dim


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    op: str  # "add", or an elementwise maximum or minimum
    axes: Axes


@dataclass(frozen=True, eq=False)
class CheckedSum(Term):
    """A quick result with a fallback. Its operands are that result, whether it is wrong, and the
    term to add up over `axes` instead."""

    axes: Axes


class Dot(NamedTuple):
    """An instruction that adds to each int32 lane the products of the integers in two others.

    assembly: its name, if it is one instruction. Otherwise each of `intrinsics` halves the number
        of terms, and an addition follows.
    largest: the largest weight with which it does not saturate.
    outruns_floats: whether it is worth converting floats for.
    """

    left: str
    right: str
    assembly: str = ""
    intrinsics: tuple[str, ...] = ()
    largest: float = math.inf
    outruns_floats: bool = False

    @property
    def span(self) -> int:
        """The products in a lane."""
        return 2 if self.left == "int16" else 4


class Encoding(NamedTuple):
    """How quantized weights lie in rows of int32.

    Each `block` of the depth has a row of float32 scales, perhaps one of float32 zero points, and
    then its codes. Those are signed, and the first of a word is in its lowest bits.
    """

    bits: int
    block: int
    has_zeros: bool

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def header(self) -> int:
        return 1 + self.has_zeros

    @property
    def rows(self) -> int:
        return self.header + self.block // self.per_word


@dataclass(frozen=True, eq=False)
class Product(Term):
    """The sum over `depth` of its first operand times its second, which is packed.

    The first does not depend on `column`, and the second not on `rows`. The second is the start
    of a panel, which holds depth by `tile[1]` elements; its `column` axis counts panels. One that
    is read where it lies, and not packed, has a step for the depth too.
    With a `dot` on integers, a panel has `dot.span` of a column's elements side by side. With one
    on floats, a third operand is the start of the panel's scales, as in `block_scales.py`.
    """

    rows: tuple[int, ...]
    column: int
    depth: Axes
    tile: tuple[int, int]
    encoding: Encoding | None = None  # of the panels, if they are quantized
    dot: Dot | None = None
    is_packed: bool = True  # or else the second operand is a plain matrix, for the kernel to pack
    batch_shares_rows: bool = False  # all its items compute a row from the same memory

    def rows_of(self, piece: Piece) -> Axes:
        return tuple(pair for pair in piece.axes if pair[0] in self.rows)


@dataclass(frozen=True, eq=False)
class Blockwise(Term):
    """A term in a space of its own, of which a product needs a block of rows at a time."""

    axes: Axes


class Piece(NamedTuple):
    """Writes `term` to the position `target`, at each point of `axes`."""

    axes: Axes
    term: Term
    target: Index


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that one kernel fills, piece after piece."""

    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...]

    def terms(self) -> list[Term]:
        return walk(*(piece.term for piece in self.pieces))

    def sources(self) -> list[Value | Buffer]:
        return list({term.source: None for term in self.terms() if isinstance(term, Load)})


def walk(*roots: Term, known: Iterable[Term] = ()) -> list[Term]:
    """Every term once, each after its operands, without what lies behind the `known` ones."""
    found: dict[Term, None] = {}
    opaque = set(known)

    def visit(term: Term) -> None:
        if term not in found:
            for operand in () if term in opaque else term.operands:
                visit(operand)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def find(kind: type[T], term: Term) -> list[T]:
    """The terms of one kind within a term."""
    return [part for part in walk(term) if isinstance(part, kind)]


def indexes(terms: Iterable[Term]) -> list[Index]:
    loads = [term for term in terms if isinstance(term, Load)]
    return [index for load in loads for index in (load.index, *(i for i, _ in load.bounds))]


def replace(root: Term, changes: Mapping[Any, Term]) -> Term:
    new = dict(changes)
    for term in walk(root, known=changes):
        if term not in new:
            new[term] = dataclasses.replace(term, operands=tuple(new[x] for x in term.operands))
    return new[root]


def reindex(root: Term, change: Callable[[Index], Index]) -> Term:
    """A term without sums or bounds, with each of its indexes changed."""
    loads = find(Load, root)
    return replace(root, {x: dataclasses.replace(x, index=change(x.index)) for x in loads})


def substitute(root: Term, coordinates: Mapping[int, Index]) -> Term:
    return reindex(root, lambda index: index.substitute(coordinates))


def apply(op: str, *operands: Term) -> Term:
    return Apply(operands[0].dtype, op, operands=operands)


def cast(term: Term, dtype: str) -> Term:
    return term if term.dtype == dtype else Apply(dtype, "cast", operands=(term,))


def as_load(term: Term) -> Load | None:
    """The load, if the term is no more than one, or than a narrow one that is widened."""
    if isinstance(term, Apply) and (term.op, term.dtype) == ("cast", "float32"):
        term = term.operands[0] if term.operands[0].dtype in _NARROW else term
    return term if isinstance(term, Load) else None


def constant_behind(term: Term) -> np.ndarray | None:
    """The constant array that a term is a load from, if it is one."""
    load = as_load(term)
    return load.source.constant if load and isinstance(load.source, Value) else None


def memory_order(term: Term, axes: Axes) -> Axes:
    """Sort axes as an operand that spans them all has them in memory, if there is one."""
    long = [axis for axis, size in axes if size != 1]
    for load in find(Load, term):
        if all(load.index.step(axis) != 0 for axis in long):
            steps = {axis: abs(estimate(load.index.step(axis))) for axis, _ in axes}
            return tuple(sorted(axes, key=lambda a: (a[1] != 1, -steps[a[0]], a[0])))
    return axes


def stage(term: Term, axes: Axes) -> Load:
    """The term, read back from a buffer that has these axes."""
    index = Index.dense(axes)
    buffer = Buffer(term.dtype, tuple(size for _, size in axes), (Piece(axes, term, index),))
    return Load(term.dtype, buffer, index)
