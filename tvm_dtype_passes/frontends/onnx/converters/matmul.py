"""Matrix products, and the determinant."""

import collections
import string
from collections.abc import Sequence

from .... import dtypes
from ....dtypes import accumulator
from ....errors import require
from ....graph import dims, shapes
from ....graph.builder import op, require_broadcasts
from ....graph.casts import cast, in_float32
from ....graph.indexing import broadcast, coordinates, permute, positions, reshape, scalar
from ....graph.program import Value
from .loops import always, repeat
from .operands import move_axis, wide
from .reductions import reduce
from .table import CONVERTERS, converts

CONVERTERS["MatMul"] = op.matmul


@converts("Gemm")
def _gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, **flags: int
) -> Value:
    require(b.rank == 2, f"{b} is no matrix")
    a = move_axis(a, -1, -2) if flags["transA"] and a.rank > 1 else a
    b = move_axis(b, -1, -2) if flags["transB"] else b
    if alpha == 1 and (c is None or beta == 0):
        return a @ b
    y = op.matmul(a, b, dtype=accumulator(a.dtype))
    if not dtypes.is_float(a.dtype) and not all(f.is_integer() and f >= 0 for f in (alpha, beta)):
        y = cast(y, "float64")
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        require_broadcasts(c.shape, y.shape)  # the product itself is never stretched
        y = y + (cast(c, y.dtype) if beta == 1 else cast(c, y.dtype) * beta)
    return cast(y, a.dtype)


@converts("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    """Contract the operands from left to right, each pair as one batched matrix product."""
    terms, result = _parse(equation, [x.rank for x in operands])
    dtype = operands[0].dtype
    x, labels = _diagonal(operands[0], terms[0])
    for position in range(1, len(operands)):
        y, others = _diagonal(operands[position], terms[position])
        needed = result + "".join(terms[position + 1 :])
        x, labels = _sum_out(x, labels, needed + others)
        y, others = _sum_out(y, others, needed + labels)
        if x.dtype != y.dtype:
            x, y = wide(x), wide(y)
        is_last = position == len(operands) - 1
        product = x.dtype if is_last else accumulator(x.dtype)
        x, labels = _contract(x, labels, y, others, needed, product)
    x, labels = _sum_out(x, labels, result)
    return cast(permute(x, map(labels.index, result)), dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of each operand, and of the result. An ellipsis becomes digits."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    problem = f"the equation {equation!r} does not suit operands of the ranks {list(ranks)}"
    letters = "".join(term.replace("...", "", 1) for term in terms)
    require(len(terms) == len(ranks) and set(letters) <= set(string.ascii_letters), problem)
    spans = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    digits = string.digits[: max(spans)]
    terms = [term.replace("...", digits[len(digits) - span :]) for term, span in zip(terms, spans)]
    if not arrow:
        counts = collections.Counter(letters)
        result = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    result = result.replace("...", digits)
    require(list(map(len, terms)) == list(ranks), problem)
    require(len(set(result)) == len(result) and set(result) <= set(letters + digits), problem)
    return terms, result


def _diagonal(x: Value, labels: str) -> tuple[Value, str]:
    """Keep one axis for each label that repeats."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, last = labels.index(repeated[0]), labels.rindex(repeated[0])
        rest = [axis for axis in range(x.rank) if axis not in (first, last)]
        size = x.shape[first]
        square = reshape(permute(x, [*rest, first, last]), [*(x.shape[i] for i in rest), size**2])
        x = op.take(square, positions(size) * scalar(size + 1), axis=len(rest))
        labels = "".join(labels[axis] for axis in (*rest, first))
    return x, labels


def _sum_out(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    kept = "".join(label for label in labels if label in needed)
    return (reduce("sum", wide(x), axes, keepdims=False) if axes else x), kept


def _contract(
    x: Value, left: str, y: Value, right: str, needed: str, dtype: str
) -> tuple[Value, str]:
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    size = dict(zip(left, x.shape))
    for label, dim in zip(right, y.shape):
        (size[label],) = shapes.broadcast((size.get(label, 1),), (dim,))

    def matrices(z: Value, labels: str, *groups: list[str]) -> Value:
        order = [label for group in groups for label in group]
        z = broadcast(permute(z, map(labels.index, order)), map(size.get, order))
        return reshape(z, [dims.size(map(size.get, group)) for group in groups])

    a, b = matrices(x, left, batch, rows, inner), matrices(y, right, batch, inner, columns)
    labels = "".join([*batch, *rows, *columns])
    return reshape(op.matmul(a, b, dtype=dtype), map(size.get, labels)), labels


@converts("Det")
@in_float32
def _determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting."""
    size = x.shape[-1]
    require(x.rank >= 2, f"{x} is no matrix")
    matrices = reshape(x, (dims.size(x.shape[:-2]), size, size))
    rows = coordinates(matrices.shape, 1)

    def eliminate(turn: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        a, product = state
        at = reshape(turn, [1])
        heights = op.where(rows >= turn, op.abs(op.take(a, at, axis=2)), -1)
        best = op.argmax(heights, axes=(1,), keepdims=True, dtype="int64")
        swap = op.where(op.equal(rows, turn), best, op.where(op.equal(rows, best), turn, rows))
        a = op.gather_elements(a, broadcast(swap, a.shape), axis=1)
        row, column = op.take(a, at, axis=1), op.take(a, at, axis=2)
        pivot = op.take(row, at, axis=2)
        factors = op.where((rows > turn) & ~op.equal(pivot, 0), column / pivot, 0)
        product = product * op.where(op.equal(best, turn), pivot, -pivot)
        return always(), [a - factors * row, product], []

    one = op.full(1, shape=(matrices.shape[0], 1, 1), dtype=x.dtype)
    (_, determinant), _ = repeat(eliminate, scalar(size), [matrices, one])
    return reshape(determinant, x.shape[:-2])
