"""The loops of elementwise kernels, and of those that reduce rows or windows on the way."""

import functools
import math
from collections.abc import Iterator

from ....graph import dims
from ....graph.dims import Dim
from ....tvm_ir.version import tir
from ..fusion import terms
from ..fusion.terms import Apply, Axes, Index, Piece, Reduce, Term, merge_axes
from .code import Expr, Variable, ceil_divide, convert, integer, literal, load, transposed
from .functions import FUNCTIONS, across_lanes
from .points import Emitter, Known, Point, compute_dtype

_NEUTRAL = {"add": 0.0, "maximum": -math.inf, "minimum": math.inf}
_WORTH_THREADS = 50_000  # terms evaluated; fewer take about as long as waking a thread does
_MOST_IN_FLOAT32 = 4096  # terms that one lane adds up; more could be off by over 1e-4
_SOFTMAX_RUN = 64  # its terms lie from 0 to 1, and so neither cancel nor overflow in float32
_ENOUGH_TASKS = 32  # to share evenly among threads
_FAR = 16  # elements between the lanes of a load, from where each is in a cache line of its own


def write_rows(emitter: Emitter, piece: Piece) -> None:
    """Write a kernel that has no product: for each row its reductions, and then its results."""
    parts = terms.walk(piece.term)
    reductions = [term for term in parts if isinstance(term, Reduce)]
    reduced = dict(reductions[0].axes) if reductions else {}
    indexes = [*terms.indexes(parts), piece.target]
    outer = merge_axes(tuple(pair for pair in piece.axes if pair[0] not in reduced), indexes)

    # Vectors lie along whichever axis is innermost in memory, be it reduced or not.
    order = terms.memory_order(piece.term, tuple((dict(piece.axes) | reduced).items()))
    row = tuple(pair for pair in order if pair[0] in reduced and pair[1] != 1)
    along_row = bool(row) and (order[-1] == row[-1] or not outer)
    along_row &= all(index.step(row[-1][0]) == 0 for index in _bounds(parts)) if row else False

    work = dims.normal(terms.volume(outer) * terms.volume(row) * len(parts))
    parallel = emitter.code.size(work if outer else 0) > _WORTH_THREADS
    if not reductions and (along := _axis_to_read_along(piece.term, outer)):
        return _write_transposed(emitter, piece, outer, along, parallel)
    for point in _outer_points(emitter, outer, not along_row, parallel):
        for inner, value in row_values(emitter, piece, point, row, along_row, {}):
            emitter.write(emitter.result, piece.target, inner, value)


def row_values(
    emitter: Emitter, piece: Piece, point: Point, row: Axes, along_row: bool, given: Known
) -> Iterator[tuple[Point, Expr]]:
    """Reduce one row, and then give each of its results."""
    parts, known = terms.walk(piece.term, known=given), dict(given)
    indexes = [*terms.indexes(parts), piece.target]
    for reduction in (term for term in parts if isinstance(term, Reduce)):
        (operand,) = reduction.operands
        shared = sum(operand in term.operands for term in parts) > 1
        keep = along_row and shared and isinstance(operand, Apply) and operand not in known
        known |= _reduce(emitter, reduction, point, row, indexes, along_row, keep, known)
    results = tuple((axis, size) for axis, _ in row if (size := dict(piece.axes).get(axis, 1)) != 1)
    merged = merge_axes(results, [*indexes, Index.dense(row)])
    for inner in emitter.points(point, merged, along_row):
        yield inner, emitter.evaluate(piece.term, inner, known)


def _axis_to_read_along(term: Term, axes: Axes) -> Axes:
    """The axis that the operand is dense along, if it is far from dense along the result's last."""
    order = terms.memory_order(term, axes)[-1:]
    if term.dtype == "bool" or order == axes[-1:]:
        return ()
    (across, _), (along, _) = pair = axes[-1], order[0]
    indexes = terms.indexes(terms.walk(term))
    is_far = any(i.step(along) == 1 and terms.estimate(i.step(across)) >= _FAR for i in indexes)
    return order if is_far and all(terms.estimate(size) >= 8 for _, size in pair) else ()


def _write_transposed(
    emitter: Emitter, piece: Piece, axes: Axes, along: Axes, parallel: Expr
) -> None:
    """Transpose through a tile on the stack, so that both sides take whole vectors."""
    code, ((read_axis, _),), (write_axis, _) = emitter.code, along, axes[-1]
    others, lanes = tuple(pair for pair in axes[:-1] if pair not in along), emitter.cpu.lanes
    write = functools.partial(emitter.write, emitter.result, piece.target)
    for source in _outer_points(emitter, (*others, *along), True, parallel):
        for target in emitter.points(Point(source.coordinates), axes[-1:]):
            width, height = source.lanes, target.lanes
            left, top = source.coordinates[read_axis], target.coordinates[write_axis]
            tile = code.allocate(compute_dtype(piece.term.dtype), width * height, "tile")
            with code.loop(0, height) as row:
                point = source.at({write_axis: top + row})
                code.store(tile, row * width, emitter.evaluate(piece.term, point, {}))
            if width % lanes or height % lanes:
                with code.loop(0, width) as column:
                    write(target.at({read_axis: left + column}), load(tile, column, height, width))
                continue
            with code.loop(0, width // lanes) as column, code.loop(0, height // lanes) as row:
                corner = code.let((row * width + column) * lanes)
                rows = [code.let(load(tile, corner + n * width, lanes)) for n in range(lanes)]
                for n, value in enumerate(transposed(code, rows)):
                    point = target.at({read_axis: left + column * lanes + n})
                    write(point.vector(write_axis, top + row * lanes, lanes), value)


def _bounds(parts: list[Term]) -> list[Index]:
    return [index for term in parts if isinstance(term, terms.Load) for index, _ in term.bounds]


def _outer_points(emitter: Emitter, axes: Axes, vectorize: bool, parallel: Expr) -> Iterator[Point]:
    """Share the outer axes among threads, and the vectors' axis too if those are short."""
    code, lanes = emitter.code, emitter.cpu.stride
    shared, own = (axes[:-1], axes[-1:]) if vectorize else (axes, ())
    lines = terms.volume(shared)
    if own and terms.estimate(lines, guess=1) < _ENOUGH_TASKS and own[0][1] // lanes != 0:
        yield from _shared_vectors(emitter, shared, *own[0], parallel)
        return
    if not shared:
        yield from emitter.points(Point(), own)
        return
    *outer, (axis, size) = shared
    for point, start, stop in _in_lines(emitter, tuple(outer), code.size(size), parallel):
        with code.loop(start, stop) as position:
            yield from emitter.points(point.at({axis: position}), own)


def _shared_vectors(
    emitter: Emitter, lines: Axes, axis: int, size: Dim, parallel: Expr
) -> Iterator[Point]:
    """Share the vectors of each line among threads. Its remainder is one more task."""
    code, lanes = emitter.code, emitter.cpu.stride
    whole = code.size(size // lanes)
    for point, start, stop in _in_lines(emitter, lines, whole + 1, parallel):
        with code.loop(start, tir.min(stop, whole)) as number:
            yield point.vector(axis, number * lanes, lanes)
        if dims.normal(size % lanes) != 0:
            with code.when(stop > whole):
                yield from emitter.remainder(point, axis, size, lanes)


def _in_lines(
    emitter: Emitter, lines: Axes, length: Expr, parallel: Expr
) -> Iterator[tuple[Point, Expr, Expr]]:
    """Yield a thread's part of each line of tasks, which spares a division for each task."""
    code = emitter.code
    with code.share(code.size(terms.volume(lines)) * length, parallel) as (start, stop):
        divisor = tir.max(length, 1)
        with code.loop(tir.truncdiv(start, divisor), ceil_divide(stop, divisor)) as line:
            first = code.let(tir.max(start - line * length, 0))
            last = code.let(tir.min(stop - line * length, length))
            yield Point(emitter.unravel(line, lines)), first, last


def _reduce(
    emitter: Emitter,
    reduction: Reduce,
    point: Point,
    row: Axes,
    indexes: list[Index],
    along_row: bool,
    keep: bool,
    known: Known,
) -> Known:
    """Compute a reduction, and if `keep` says so leave its operand in memory for later passes."""
    code, (operand,) = emitter.code, reduction.operands
    lanes = emitter.cpu.stride if along_row else point.lanes
    steps = dims.normal(terms.volume(row) // (lanes if along_row else 1))
    is_short = reduction.op != "add" or (isinstance(steps, int) and steps <= _MOST_IN_FLOAT32)
    neutral = _NEUTRAL[reduction.op.removesuffix("_dropping_nan")]
    partial = code.variable(literal(neutral, "float32", lanes), "partial")
    is_softmax = isinstance(operand, Apply) and operand.op == "exp_of_nonpositive"
    way = (_SOFTMAX_RUN, "float32") if is_softmax else (1, "float64")
    long_sum = None if is_short else _LongSum(partial, *way)
    found = {}
    if keep:
        kept = code.allocate("float32", code.size(terms.volume(row) + 1), "row")
        found[operand] = functools.partial(emitter.read, kept, Index.dense(row))
    for inner in emitter.points(point, merge_axes(row, indexes), along_row):
        value = emitter.evaluate(operand, inner, known)
        if keep:
            emitter.write(kept, Index.dense(row), inner, value)
        so_far = code.let(load(partial.array, 0, inner.lanes))
        partial.set(FUNCTIONS[reduction.op](code, so_far, value))
        if long_sum:
            long_sum.count_a_term()
    total = long_sum.total() if long_sum else code.let(partial.value)
    total = across_lanes(code, reduction.op, total) if along_row else total
    total = code.let(convert(total, "float32"))
    return {**found, reduction: lambda _: total}


class _LongSum:
    """Moves a float32 sum into a second one, of `dtype`, after each `run` of terms."""

    def __init__(self, partial: Variable, run: int, dtype: str) -> None:
        self.code, self.partial, self.run, self.dtype = partial.code, partial, run, dtype
        self.zero = literal(0, "float32", partial.lanes)
        self.wide = self.code.variable(convert(self.zero, dtype), "wide")
        self.count = self.code.variable(integer(0), "count")

    def count_a_term(self) -> None:
        self.count.add(integer(1))
        with self.code.when(tir.EQ(self.count.value, integer(self.run))):
            self.wide.set(self.total())
            self.partial.set(self.zero)
            self.count.set(integer(0))

    def total(self) -> Expr:
        return self.code.let(self.wide.value + convert(self.partial.value, self.dtype))
