"""Loops over the points of a space, a vector at a time, and a term's value at a point."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from .... import dtypes
from ....graph import dims
from ....graph.dims import Dim
from ....graph.signatures import Trait, ops_with
from ....tvm_ir.version import tir
from ..fusion import terms
from ..fusion.terms import Apply, Axes, CheckedSum, Gather, Index, Load, Scalar, Term
from ..fusion.tiles import Cpu
from .code import Code, Expr, any_lane, convert, integer, lanes_of, literal, load, splat
from .functions import FUNCTIONS

# Ops whose result on float16 needs no rounding.
_EXACT = ops_with(Trait.EXACT | Trait.WHOLE)


class Point(NamedTuple):
    """A vector of `lanes` neighbours along `axis`. A coordinate that is not given is 0."""

    coordinates: Mapping[int, Expr] = {}
    axis: int | None = None
    lanes: int = 1

    def at(self, coordinates: Mapping[int, Expr]) -> "Point":
        return self._replace(coordinates={**self.coordinates, **coordinates})

    def vector(self, axis: int, start: Expr, lanes: int) -> "Point":
        return Point({**self.coordinates, axis: start}, axis, lanes)


# Terms that were computed before, and how to get at each.
Known: TypeAlias = Mapping[Term, Callable[[Point], Expr]]


class Emitter:
    def __init__(self, code: Code, cpu: Cpu, arrays: Mapping[Any, Any], result: Any) -> None:
        self.code, self.cpu, self.arrays, self.result = code, cpu, arrays, result

    def points(self, point: Point, axes: Axes, vectorize: bool = True) -> Iterator[Point]:
        """Loop over the axes. A `for` over this is written for whole vectors, and for the rest."""
        if not axes:
            yield point
        elif len(axes) == 1 and vectorize:
            (axis, size), lanes = axes[0], self.cpu.stride
            if size // lanes != 0:
                with self.code.loop(0, self.code.size(size // lanes)) as number:
                    yield point.vector(axis, number * lanes, lanes)
            yield from self.remainder(point, axis, size, lanes)
        else:
            with self.code.loop(0, self.code.size(axes[0][1])) as position:
                yield from self.points(point.at({axes[0][0]: position}), axes[1:], vectorize)

    def remainder(self, point: Point, axis: int, size: Dim, lanes: int) -> Iterator[Point]:
        """Yield what whole vectors leave of an axis: one shorter vector, or else loops of them."""
        if isinstance(rest := dims.normal(size % lanes), int):
            if rest:
                yield point.vector(axis, self.code.size(size - rest), rest)
            return
        count = self.code.size(size)
        for length in (8 if lanes > 16 else 4, 1) if lanes > 4 else (1,):
            start = tir.truncdiv(count, lanes) * lanes
            with self.code.loop(0, tir.truncdiv(tir.truncmod(count, lanes), length)) as number:
                yield point.vector(axis, start + number * length, length)
            lanes = length

    def unravel(self, number: Expr, axes: Axes) -> dict[int, Expr]:
        """The coordinates of the point that has this number."""
        coordinates = {}
        for axis, size in axes[:0:-1]:
            coordinates[axis] = self.code.let(tir.truncmod(number, self.code.size(size)))
            number = self.code.let(tir.truncdiv(number, self.code.size(size)))
        return coordinates | {axis: number for axis, _ in axes[:1]}

    def position(self, index: Index, point: Point) -> Expr:
        parts = [
            point.coordinates[axis] * self.code.size(step)
            for axis, step in index.steps
            if axis in point.coordinates
        ]
        return functools.reduce(lambda a, b: a + b, parts, self.code.size(index.offset))

    def read(self, array: Any, index: Index, point: Point, offset: Expr = 0) -> Expr:
        """Load the point's lanes. `offset` may be a vector, with one for each lane."""
        start, step = self.position(index, point), index.step(point.axis)
        if lanes_of(integer(offset)) > 1:
            ramp = tir.Ramp(start, self.code.size(step), point.lanes)
            return tir.BufferLoad(array, [ramp + offset])
        start += offset
        if step == 0:
            return splat(load(array, start), point.lanes)
        return load(array, start, point.lanes, self.code.size(step))

    def write(self, array: Any, index: Index, point: Point, value: Expr) -> None:
        step = self.code.size(index.step(point.axis))
        self.code.store(array, self.position(index, point), value, step)

    def evaluate(self, root: Term, point: Point, known: Known) -> Expr:
        """Compute a term. A float16 is held as float32, and rounded after each op as in NumPy."""
        values: dict[Term, Expr] = {}
        shortcuts = [term for term in terms.walk(root, known=known) if isinstance(term, CheckedSum)]
        for term in terms.walk(root, known=[*known, *shortcuts]):
            if term in known:
                value = splat(known[term](point), point.lanes)
            elif isinstance(term, Load):
                value = self._load(term, point)
            elif isinstance(term, Gather):
                value = self._gather(term, point)
            elif isinstance(term, CheckedSum):
                value = self._checked_sum(term, point)
            elif isinstance(term, Scalar):
                value = splat(self._scalar(term), point.lanes)
            else:
                assert isinstance(term, Apply)
                value = self._apply(term, [values[operand] for operand in term.operands])
            values[term] = self.code.let(value)
        return values[root]

    def _checked_sum(self, term: CheckedSum, point: Point) -> Expr:
        code, lanes, (quick, is_wrong, summand) = self.code, point.lanes, term.operands
        value = self.evaluate(quick, point, {})
        wrong = self.evaluate(is_wrong, point, {quick: lambda _: value})
        total = code.variable(value, "total")
        with code.when(any_lane(wrong)):
            total.set(literal(0, "float32", lanes))
            for inner in self.points(point, term.axes, vectorize=False):
                total.add(self.evaluate(summand, inner, {}))
        return total.value

    def _scalar(self, term: Scalar) -> Expr:
        if isinstance(term.number, int | float):
            return literal(term.number, term.dtype)
        return convert(self.code.size(term.number), compute_dtype(term.dtype))

    def _gather(self, term: Gather, point: Point) -> Expr:
        data, rows = term.operands
        assert isinstance(data, Load)
        varies = any(index.step(point.axis) != 0 for index in terms.indexes([rows]))
        row = self.evaluate(rows, point if varies else Point(point.coordinates), {})
        offset = convert(row, "int64") * self.code.size(term.step)
        return self._load(data, point, offset)

    def _load(self, term: Load, point: Point, offset: Expr = 0) -> Expr:
        value = self.read(self.arrays[term.source], term.index, point, offset)
        if term.dtype == "bool":
            return tir.NE(value, literal(0, "int8", point.lanes))
        value = convert(value, compute_dtype(term.dtype))
        if not term.bounds:
            return value
        assert all(index.step(point.axis) == 0 for index, _ in term.bounds)
        places = [(self.position(index, point), self.code.size(n)) for index, n in term.bounds]
        inside = tir.all(*(tir.And(integer(0) <= at, at < limit) for at, limit in places))
        met = self.code.variable(literal(term.fill, term.dtype, point.lanes), "met")
        with self.code.when(inside):
            met.set(value)
        return met.value

    def _apply(self, term: Apply, operands: list[Expr]) -> Expr:
        if term.op != "cast":
            value = FUNCTIONS[term.op](self.code, *operands)
        elif term.dtype == "bool":
            zero = literal(0, term.operands[0].dtype, lanes_of(operands[0]))
            value = FUNCTIONS["not_equal"](self.code, operands[0], zero)
        else:
            value = convert(operands[0], compute_dtype(term.dtype))
        if term.dtype == "float16" and term.op.removesuffix("_dropping_nan") not in _EXACT:
            value = convert(self.code.let(convert(value, "float16")), "float32")
        return value


def compute_dtype(dtype: str) -> str:
    return "float32" if dtypes.is_float(dtype) else dtype
