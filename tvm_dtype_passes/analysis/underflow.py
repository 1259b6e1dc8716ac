"""Finds each tensor's tolerance: the largest error that underflow may put into its elements.

An error is negligible if it is so beside the typical size of its own channel, or else if the next
op makes it negligible beside its result. So the argument is local, and ends at the next product or
norm. A tensor without a size, such as an input or a probability, has only what its users allow.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..formats import Format
from ..graph.casts import is_copy
from ..graph.program import Node, Program, Value, edges, reachable
from ..graph.signatures import Trait, ops_with
from . import intervals
from .magnitudes import measure, smallest_element, smallest_line, typical_size
from .typical_sizes import ASSURED, NOMINAL, STATED, Sizes, batch_norm_gain, terms_of

Errors = np.ndarray  # one for each case of `typical_sizes.py`
_NONE, _ANY = np.zeros(3), np.full(3, np.inf)


class Tolerance(NamedTuple):
    """The error that is allowed on any input, and where inputs are large, in nominal sizes."""

    assured: float
    nominal: float


def tolerances(program: Program, sizes: Sizes, target: Format) -> dict[Value, Tolerance]:
    with np.errstate(all="ignore"):
        return _Tolerances(program, sizes, target).found


class _Tolerances:
    def __init__(self, program: Program, sizes: Sizes, target: Format) -> None:
        self.sizes, self.target, self.share = sizes, target, target.negligible
        self.allowed: dict[Value, Errors] = {}  # by the users
        self._weights: set[Value] = set()  # of products
        # A typical size leaves out the masks and sentinels among a tensor's numbers.
        known = (v for v in sizes.bounds if v.is_known and v.is_float)
        large = (value for value in known if sizes.bounds[value].peak > 2**target.bits)
        joins = (n for n in program.walk() if n.kind == "move" or n.has(Trait.SUM | Trait.EXACT))
        self._with_sentinels = reachable(large, edges(joins))
        entries = program.uncalled()
        for name, graph in program.functions.items():
            for value in graph.outputs:  # stated ranges say how large an output is meant to be
                is_sized = name in entries and value not in sizes.constants
                size = min(sizes.least(value)[STATED], 1) if is_sized else 0
                self._limit(value, self.share * np.array([size, size, 0]))
        for node in reversed(list(program.walk())):
            for region in node.regions:
                for value, result in zip(region.outputs, node.outputs):
                    self._limit(value, self.allowed.get(result, _ANY))
            for position, value in enumerate(node.inputs):
                if value.is_float:
                    errors = self._allowed_by(node, position)
                    self._limit(value, np.nan_to_num(errors, posinf=np.inf))
        floats = [value for value in program.values() if value.is_float]
        self.found = {value: self._tolerance(value) for value in floats}
        self._allow_for_exact_copies(program)

    def _limit(self, value: Value, errors: Errors) -> None:
        self.allowed[value] = np.minimum(self.allowed.get(value, _ANY), errors)

    def of(self, value: Value) -> Errors:
        allowed = self.allowed.get(value, _ANY)
        if value in self.sizes.constants:
            return allowed
        return np.maximum(allowed, self.share * self.sizes.least(value))

    def _tolerance(self, value: Value) -> Tolerance:
        errors = self.of(value)
        if value not in self.sizes.constants:
            return Tolerance(float(errors[ASSURED]), float(errors[NOMINAL]))
        error, peak = float(errors.min()), self.sizes.bounds[value].peak
        if peak > self.target.largest or error < 2**8 * self.target.loss:
            array = self.sizes.constants[value]
            # Real numbers may lie among masks and sentinels, so there each element counts.
            is_huge = min(peak, measure(array).finite.peak) > self.target.largest
            usual = min(smallest_line(array), typical_size(array) or math.inf)
            own = smallest_element(array) if is_huge else usual
            error = max(error * (not is_huge or value in self._weights), self.share * own)
        return Tolerance(error, error)

    def _allow_for_exact_copies(self, program: Program) -> None:
        # A number that was in the target's format already loses nothing.
        exact = {v for v in self.found if v.dtype == self.target.name and not v.producer}
        for node in program.walk():
            nonzero = (v for v in node.data or node.inputs if self.sizes.bounds[v].peak)
            if (node.has(Trait.EXACT) or node.op == "cast") and exact.issuperset(nonzero):
                exact.update(node.outputs)
        for value in exact & self.found.keys():
            assured, nominal = self.found[value]
            self.found[value] = Tolerance(max(assured, self.target.loss), nominal)

    def _allowed_by(self, node: Node, position: int) -> Errors:
        """Find the error in one operand that leaves the node's result as good as it has to be."""
        if node.has(Trait.CACHE | Trait.TEST) or node.op == "shape_of":
            return _ANY
        if not (node.outputs and node.pure and node.output.is_float):
            return _NONE
        if node.kind == "move" or is_copy(node):
            return np.min([self.allowed.get(value, _ANY) for value in node.outputs], 0)
        if node.has(Trait.EXPONENTIAL):
            return np.full(3, self.share / max(abs(node.attrs.get("beta", 1)), 1))
        if node.kind == "product":
            return self._by_a_product(node, position)
        if node.has(Trait.NORM) and not position:
            squares = np.square(self.sizes[node.inputs[0]])
            squares = squares.mean(tuple(axis + 1 for axis in node.attrs["axes"])).reshape(3, -1)
            epsilon = abs(node.attrs["epsilon"]) * np.array([1, 1, 0])
            return self.share * np.sqrt(squares.min(1) + epsilon)
        gain = _GAINS.get(node.op)
        return self.of(node.output) / (gain(self, node, position) if gain else node.signature.gain)

    def _by_a_product(self, node: Node, position: int) -> Errors:
        x, weight = node.inputs
        after, root = self.of(node.output), math.sqrt(terms_of(node))
        if (lengths := self.sizes.column_lengths.get(node)) is None:
            return after / (root * self.factor(node.inputs[1 - position]))
        columns = np.maximum(self.share * self.sizes[node.output].reshape(3, -1), after[:, None])
        if not position:
            columns = columns if columns.shape[1] == len(lengths) else columns.min(1, keepdims=True)
            return (columns / lengths).min(1, initial=np.inf, where=lengths > 0)
        self._weights.add(weight)
        if x in self.sizes.raw:  # any row of the weight may meet the largest input
            return _NONE
        live = columns[NOMINAL][lengths > 0 if columns.shape[1] == len(lengths) else ...]
        return np.full(3, live.min(initial=np.inf) / (root * self.sizes.overall(x)))

    def factor(self, value: Value) -> Errors:
        """By how much a tensor magnifies an error in what it multiplies."""
        if value in self.sizes.constants or value in self._with_sentinels:
            return np.full(3, self.sizes.bounds[value].peak)
        size = self.sizes[value][NOMINAL].max()
        return np.array([np.inf, np.inf, size] if value in self.sizes.varying else [size] * 3)


def _of_a_quotient(found: _Tolerances, node: Node, position: int) -> Errors | float:
    divisor = node.inputs[1]
    if position:
        return math.inf
    if divisor in found.sizes.constants:
        return 1 / found.sizes.least(divisor)
    return 1 / np.float64(found.sizes.bounds[divisor].floor)


def _of_a_sum(found: _Tolerances, node: Node, position: int) -> float:
    return intervals.total(intervals.ONE, intervals.count_of(node)).peak


def _of_a_factor(found: _Tolerances, node: Node, position: int) -> Errors:
    return np.maximum(found.factor(node.inputs[position - 1]), node.op == "prelu")


def _of_a_batch_norm(found: _Tolerances, node: Node, position: int) -> float:
    is_fixed = all(value in found.sizes.constants for value in node.inputs[1:])
    return batch_norm_gain(found.sizes, node).max() if is_fixed and not position else math.inf


# The gains that are no constant of the op's row: by how much an error in an operand may grow.
_GAINS: Mapping[str, Callable[[_Tolerances, Node, int], Errors | float]] = {
    **dict.fromkeys(["sum", "cumsum"], _of_a_sum),
    **dict.fromkeys(ops_with(Trait.NORM), lambda *_: 1),  # of the weight and the bias
    **dict.fromkeys(["resize", "interpolate"], lambda _, node, at: math.inf if at else 2),
    **dict.fromkeys(["multiply", "square", "prelu"], _of_a_factor),
    "leaky_relu": lambda _, node, at: max(abs(node.attrs["alpha"]), 1),
    "divide": _of_a_quotient,
    "batch_norm": _of_a_batch_norm,
}
