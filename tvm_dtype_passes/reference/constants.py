"""Finds the values that follow from constants alone, and computes one when it is asked for."""

import math

import numpy as np

from ..graph.builder import symbols_of
from ..graph.program import Graph, Node, Program, Value
from .interpreter import Interpreter
from .kernels import KERNELS

_MOST_ELEMENTS = 2**27  # of a result that outgrows its operands: 1 GB in the interpreter


class Constants:
    """Maps each value that follows from constants to its array.

    with_weights: count the parameters whose values are known, as a proof may and a rewrite may not.
    """

    def __init__(self, program: Program, with_weights: bool = False) -> None:
        self._with_weights = with_weights
        self._order: dict[Node, int] = {}
        for node in program.walk():
            is_known = node.op in KERNELS and node.outputs and all(v in self for v in node.inputs)
            if is_known and not symbols_of(node) and not _is_huge(node):
                self._order[node] = len(self._order)

    def __contains__(self, value: Value) -> bool:
        is_stored = value.is_known if self._with_weights else value.constant is not None
        return is_stored or value.producer in self._order

    def __getitem__(self, value: Value) -> np.ndarray:
        if value.is_known:
            return value.array()
        needed: set[Node] = set()
        pending = [value]
        while pending:
            node = pending.pop().producer
            if node and node not in needed:
                needed.add(node)
                pending += node.inputs
        graph = Graph([], sorted(needed, key=self._order.__getitem__), [value])
        return Interpreter(Program({"main": graph}, [])).run_unwidened([])[0]


def _is_huge(node: Node) -> bool:
    """Whether a result is left for the compiled model. A few bytes of a file can ask for it."""

    def elements(value: Value) -> int:
        return math.prod(dim for dim in value.shape if isinstance(dim, int))

    return elements(node.output) > max(_MOST_ELEMENTS, sum(map(elements, node.inputs)))
