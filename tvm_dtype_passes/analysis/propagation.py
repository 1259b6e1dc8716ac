"""Finds intervals that hold on every input, from constants, input ranges and the ops that bound."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from .. import dtypes
from ..formats import FORMATS, Narrowing, with_bits
from ..graph.program import Graph, Node, Program, Value
from ..graph.signatures import Trait
from ..reference.constants import Constants
from . import intervals
from .intervals import ANYTHING, NOTHING, ZERO, Interval, hull
from .magnitudes import measure
from .patterns import Pattern
from .relations import Relations


def as_rounded(stated: Interval) -> Interval:
    """Extend a stated range by what the numbers in it become in a narrower float."""
    for dtype in "float32", "bfloat16", "float16", "bfloat16":
        rounded = dtypes.widen(dtypes.convert(stated, dtype))
        stated = hull(stated, Interval(*map(float, np.where(np.isinf(rounded), stated, rounded))))
    return stated


def _finite(dtype: str) -> Interval:
    # An input's own infinities are no overflow of ours.
    return Interval(*dtypes.limits(dtype)) if dtype == "float16" else _any(dtype)


def _any(dtype: str) -> Interval:
    return Interval(*dtypes.extremes(dtype)) if dtype in dtypes.ALL else ANYTHING


class Propagation:
    """Propagates intervals, and remembers what it has learnt of the weights for another run."""

    def __init__(self, program: Program, narrowing: Narrowing, patterns: Iterable[Pattern]) -> None:
        self.program, self.narrowing = program, narrowing
        self.composites = {pattern.node.output: pattern.node for pattern in patterns}
        self.relations = Relations(Constants(program, with_weights=True))
        self.known = {v: _of_a_constant(v, narrowing) for v in program.values() if v.is_known}

    def bounds(self, given: Mapping[Value, Interval]) -> dict[Value, Interval]:
        """Bound every value, narrowed or not, from what is assumed of some inputs and caches."""
        program, self.given, self.found = self.program, given, dict(self.known)
        self.results: dict[tuple[str, tuple[Interval, ...]], list[Interval]] = {}
        self.active: list[str] = []
        public = [name for name, graph in program.functions.items() if graph.is_public]
        for name in dict.fromkeys([program.entry, *program.uncalled(), *public]):
            inputs = program.functions[name].inputs
            assumed = (self.known.get(v) or given.get(v) or _finite(v.dtype) for v in inputs)
            self.call(name, tuple(assumed))
        return {value: self.found.get(value, _any(value.dtype)) for value in program.values()}

    def call(self, name: str, arguments: tuple[Interval, ...]) -> list[Interval]:
        graph = self.program.functions[name]
        if name in self.active:  # a recursion may get anywhere
            arguments = tuple(_any(value.dtype) for value in graph.inputs)
        if (name, arguments) not in self.results:
            self.results[name, arguments] = [_any(value.dtype) for value in graph.outputs]
            self.active.append(name)
            current = dict(zip(graph.inputs, arguments))
            self.results[name, arguments] = self._run(graph, current)
            self.active.pop()
            for value, interval in current.items():
                self.found[value] = hull(interval, self.found.get(value, NOTHING))
        return self.results[name, arguments]

    def _run(self, graph: Graph, current: dict[Value, Interval]) -> list[Interval]:
        def load(values: list[Value]) -> list[Interval]:
            return [current[v] if v.constant is None else self._constant(v) for v in values]

        for written in (node for node in graph.nodes if node.outputs):
            node = self.composites.get(written.output, written)
            if node.op == "if":
                results = list(map(hull, *(self._run(arm, current) for arm in node.regions)))
            elif node.op == "call":
                results = self.call(node.attrs["function"], tuple(load(node.inputs)))
            else:
                results = _bounds(node, load(node.inputs), self.relations, self.narrowing)
            current.update((v, self.given.get(v, x)) for v, x in zip(node.outputs, results))
        return load(graph.outputs)

    def _constant(self, value: Value) -> Interval:
        return self.known.get(value) or _of_a_constant(value, self.narrowing)


def _of_a_constant(value: Value, narrowing: Narrowing) -> Interval:
    found = measure(value.array()).extent if value.dtype in dtypes.ALL else ANYTHING
    if narrowing.rounds(value.dtype) and found != NOTHING:
        rounded = with_bits(np.array(found, "float64"), narrowing.target.bits)
        return hull(found, Interval(*map(float, rounded)))
    return found


def _bounds(
    node: Node, operands: list[Interval], relations: Relations, narrowing: Narrowing
) -> list[Interval]:
    is_exact = node.has(Trait.EXACT)
    if not is_exact or node.has(Trait.LOSES_NAN):
        operands = [ANYTHING if x == NOTHING else x for x in operands]
    results = intervals.bounds(node, operands)
    if len(results) == 1:
        results = [results[0].within(relations.bound(node, operands))]
    if is_exact and node.output.is_float:
        return results
    # bfloat16 rounds the most, and overflows the last, of what a narrowed tensor may become.
    held = ("bfloat16" if v.dtype in narrowing.sources else v.dtype for v in node.outputs)
    return [_rounded(x, dtype, node) for x, dtype in zip(results, held)]


def _rounded(x: Interval, dtype: str, node: Node) -> Interval:
    everything = _any(dtype)
    if dtype not in dtypes.FLOATS:
        fits = dtype != "bool" and everything.low <= x.low <= x.high <= everything.high
        is_precise = x.peak < 2**53 and dtype in dtypes.ALL
        return Interval(math.floor(x.low), math.ceil(x.high)) if fits and is_precise else everything
    if node.op == "cast" and node.inputs[0].dtype in ("float16", "bool", "int8", "uint8", dtype):
        return x
    slack = max(dtypes.epsilon(dtype), 2.0**-16)  # library functions are a few steps off
    if dtype in dtypes.HALVES:
        x = hull(x, ZERO) if x.floor < FORMATS["float16"].smallest_normal else x
    low, high = intervals.multiply(x, Interval(1 - slack, 1 + slack))
    largest, smallest = dtypes.limits(dtype)[1], dtypes.smallest_normal("float32")
    return Interval(
        -math.inf if low < -largest else 0 if 0 < low < smallest else min(low, largest),
        math.inf if high > largest else 0 if -smallest < high < 0 else max(high, -largest),
    )
