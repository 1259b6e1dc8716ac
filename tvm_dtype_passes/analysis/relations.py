"""Tightens intervals with the relations between tensors that intervals alone miss.

- x * x is not negative, and x - max(x) is not positive.
- The rows of a softmax add up to 1, so a sum that they weigh lies among its terms.
- A product with constant weights is bounded by their sums along each column.
- A normalized row has the length sqrt(n), so a product with it is bounded by that times the length
  of a column. That is some 20 times tighter.

Each bound on a product holds for its partial sums too, which some devices keep in 16 bits.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..graph import product_axes
from ..graph.casts import copied_operand, uncast
from ..graph.program import Node, Value
from ..graph.signatures import Trait
from ..reference.constants import Constants
from . import intervals
from .intervals import ANYTHING, ZERO, Interval, around_zero, hull
from .magnitudes import pieces, placed_pieces

_ROUNDING = 1 + 2.0**-6  # what a step in a 16-bit float may add, and more


class Rows(NamedTuple):
    """Each row along the last axis is `u * gain + v`, where `u` has a length of at most 1, and no
    element of `v` is larger than that of `offset`."""

    gain: np.ndarray
    offset: np.ndarray


class Relations:
    """Tracks the relations, as it is shown the nodes of a program in order.

    unit_rows: the tensors that are not negative, and add up to at most 1 along their last axis.
    """

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.unit_rows: set[Value] = set()
        self._rows: dict[Value, Rows] = {}
        self.column_sums = functools.cache(self._column_sums)
        self._longest_column = functools.cache(self._of_normalized_rows)

    def bound(self, node: Node, operands: list[Interval]) -> Interval:
        """Bound a node's result by the relations alone."""
        if self._has_unit_rows(node, operands):
            self.unit_rows.add(node.output)
        else:  # it may have had them under other bounds, in an earlier call or round
            self.unit_rows.discard(node.output)
        if rows := self._rows_of(node):
            self._rows[node.output] = rows
        if node.op == "multiply" and uncast(node.inputs[0]) is uncast(node.inputs[1]):
            return intervals.square(operands[0])
        if node.op == "subtract" and _reduces(node.inputs[1], "max", node.inputs[0]):
            return Interval(-math.inf, 0)
        if _is_share_of_sum(node, operands):
            return Interval(0, _ROUNDING)
        return self._product(node, *operands) if node.kind == "product" else ANYTHING

    def _has_unit_rows(self, node: Node, operands: list[Interval]) -> bool:
        last = node.output.rank - 1
        if node.op == "softmax":
            return node.attrs["axis"] == last
        if node.op == "divide":
            return _is_share_of_sum(node, operands, over=last)
        if node.op == "where" and operands[1] == ZERO:
            is_stretched = node.inputs[-1].shape[-1:] == (1,) != node.output.shape[-1:]
            return node.inputs[-1] in self.unit_rows and not is_stretched
        return _with_the_same_rows(node) in self.unit_rows

    def _rows_of(self, node: Node) -> Rows | None:
        if node.has(Trait.NORM):
            last = (node.output.rank - 1,)
            if node.attrs["axes"] != last or node.attrs["along"] != last or node.attrs["groups"]:
                return None
            has_beta = node.attrs["center"] and len(node.inputs) > 2
            gamma = self._vector(node.inputs[1]) if node.attrs["scale"] else np.ones(1)
            beta = self._vector(node.inputs[2]) if has_beta else np.zeros(1)
            length = intervals.normalized_length(node)
            if gamma is None or beta is None or length == math.inf:
                return None
            return Rows(gamma * length, beta)
        for x, other in (node.inputs, node.inputs[::-1]) if node.op in ("multiply", "add") else ():
            rows = self._rows.get(x) if x.shape == node.output.shape else None
            if rows and (vector := self._vector(other)) is not None:
                if node.op == "add":
                    return Rows(rows.gain * _ROUNDING, (rows.offset + vector) * _ROUNDING)
                return Rows(*(part * vector * _ROUNDING for part in rows))
        return self._rows.get(_with_the_same_rows(node))  # type: ignore[arg-type]

    def _vector(self, value: Value) -> np.ndarray | None:
        """Give the magnitudes of a constant that varies along its last axis alone."""
        if value in self.constants and all(size == 1 for size in value.shape[:-1]):
            return np.abs(dtypes.convert(self.constants[value], "float64")).ravel()
        return None

    def _product(self, node: Node, a: Interval, b: Interval) -> Interval:
        x, weight = node.inputs
        takes_rows = node.op == "matmul" and not node.attrs["transpose_a"]
        if takes_rows and x in self.unit_rows:
            return intervals.multiply(hull(b, ZERO), Interval(1, _ROUNDING))
        if takes_rows and x in self._rows and weight in self.constants and weight.rank == 2:
            return around_zero(self._longest_column(node))
        for position, other in (1, a), (0, b):
            if node.inputs[position] in self.constants and math.isfinite(other.peak):
                above, below = self.column_sums(node, position)
                low, high = hull(other, ZERO)
                ends = above * low + below * high, above * high + below * low
                found = Interval(float(ends[0].min(initial=0)), float(ends[1].max(initial=0)))
                return ANYTHING if np.isnan(found).any() else _with_rounding(found, node)
        return ANYTHING

    def _column_sums(self, node: Node, position: int) -> tuple[np.ndarray, ...]:
        """Sum the positive elements of each column of a weight, and the others."""
        weight = self.constants[node.inputs[position]]
        axes = product_axes.summed_axes(node, position)
        parts = (np.maximum, np.minimum)
        return tuple(_summed(weight, axes, functools.partial(part, 0)) for part in parts)

    def _of_normalized_rows(self, node: Node) -> float:
        weight = self.constants[node.inputs[1]]
        weight = weight.T if node.attrs["transpose_b"] else weight
        gain, offset = (np.broadcast_to(x, len(weight)) for x in self._rows[node.inputs[0]])
        squares, sums = np.zeros(1), np.zeros(1)
        for rows, piece in placed_pieces(weight):
            sizes = np.abs(piece, dtype="float64")
            sums = sums + offset[rows] @ sizes
            squares = squares + gain[rows] ** 2 @ np.square(sizes, out=sizes)
        peak = float(np.max(np.sqrt(squares) + sums))
        return math.inf if math.isnan(peak) else _with_rounding(around_zero(peak), node).peak


def _summed(
    array: np.ndarray, axes: tuple[int, ...], term: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    sums = [term(piece).sum(axes, "float64").ravel() for piece in pieces(array)] or [np.zeros(1)]
    return np.sum(sums, 0) if 0 in axes else np.concatenate(sums)


def _with_rounding(x: Interval, product: Node) -> Interval:
    """Allow for the rounding of the operands to 16 bits, and of a sum in float32."""
    count = product_axes.term_count(product)
    return intervals.multiply(x, Interval(1, _ROUNDING + count * 2.0**-23))


def _with_the_same_rows(node: Node) -> Value | None:
    """Find the operand of which the result has some rows, or copies of them."""
    if (copied := copied_operand(node)) is not None:
        return copied
    last = node.output.rank - 1
    keeps_rows = (
        node.has(Trait.RESHAPE)
        or node.op == "broadcast_to"
        or (node.op == "transpose" and node.attrs["axes"][-1:] == (last,))
        or (node.op == "slice" and last not in node.attrs["axes"])
        or (node.op == "take" and node.attrs["axis"] not in (None, node.inputs[0].rank - 1))
    )
    keeps_length = keeps_rows and node.inputs[0].shape[-1:] == node.output.shape[-1:]
    return node.inputs[0] if keeps_length else None


def _is_share_of_sum(node: Node, operands: list[Interval], over: int | None = None) -> bool:
    is_positive = node.op == "divide" and operands[0].low >= 0
    return is_positive and _reduces(node.inputs[1], "sum", node.inputs[0], over)


def _reduces(value: Value, op: str, x: Value, over: int | None = None) -> bool:
    node = uncast(value).made_by(op)
    if node is None or not node.attrs["keepdims"]:
        return False
    return uncast(node.inputs[0]) is uncast(x) and over in (None, *node.attrs["axes"])
