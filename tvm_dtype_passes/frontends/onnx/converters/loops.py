"""Repeating a step: unrolled if it is short, and otherwise as a recursive function.

TVM's virtual machines recurse on the C stack, so the function runs a range of iterations by
calling itself on each half. It is never more than 64 calls deep.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import Builder, append, branch, call, constant, current, op
from ....graph.dims import Dim, Shape
from ....graph.indexing import reshape, scalar
from ....graph.program import Graph, Node, Value, defined_symbols, flatten, nest
from ..expansion_limit import EXPANSION
from ..folding import known
from .operands import concat, entries, stack, unsqueeze, vector

# From the iteration's number and the state: whether to go on, the next state, and what to collect.
Step: TypeAlias = Callable[[Value, list[Any]], tuple[Value, list[Any], list[Value]]]

_MAX_UNROLLED = 8
_MAX_UNROLLED_NODES = 1000  # or short loops inside each other would multiply
_MAX_UNROLLED_WITH_SEQUENCES = 1024  # which no function can take or return


def always() -> Value:
    return constant(True)


def choose(condition: Value, *arms: Callable[[], Sequence[Any]]) -> list[Any]:
    """An "if", or just one of its arms where the condition is known."""
    if (truth := known(condition)) is not None:
        return list(arms[0 if truth else 1]())
    layouts = []

    def flattened(arm: Callable[[], Sequence[Any]]) -> list[Value]:
        results = tuple(tuple(x) if isinstance(x, list) else x for x in arm())
        layouts.append(nest(results, itertools.repeat(None)))
        require(layouts[-1] == layouts[0], "the branches return different numbers of tensors")
        return _tensors(flatten(results))

    tensors = branch(condition, *(functools.partial(flattened, arm) for arm in arms))
    return nest(layouts[0], tensors, list)


def _tensors(items: Sequence[Any]) -> list[Value]:
    problem = "the length of a sequence, or whether an optional is empty, is known only at run time"
    require(all(isinstance(item, Value) for item in items), problem)
    return list(items)


def _is_true(condition: Value) -> bool:
    return bool(known(condition))


def repeat(
    step: Step, trips: Value, state: list[Any], go: Value | None = None
) -> tuple[list[Any], list[Value]]:
    """Emit at most `trips` steps. Returns the state, and what they collected along a new axis."""
    go = always() if go is None else go
    (count,) = entries(trips)
    if isinstance(count, int) and _is_true(go) and (unrolled := _unroll(step, count, state)):
        return unrolled

    body = _Body.trace(step, _tensors(state))

    def run() -> list[Value]:
        loops = EXPANSION.get().loops
        name = f"loop_{len(loops)}"
        loops[name] = body.as_function(name)
        arguments = [constant(0, "int64"), trips, *state, *body.environment()]
        return call(name, arguments, body.result_types())[1:]

    def skip() -> list[Value]:
        shapes = ([d if body.is_fixed(d) else 0 for d in y.shape] for y in body.collected)
        empty = zip(shapes, body.collected)
        return [*state, *(op.full(0, shape=(0, *shape), dtype=y.dtype) for shape, y in empty)]

    results = choose(go & (trips > 0), run, skip)
    final, collected = results[: len(state)], results[len(state) :]
    if count is not None and _is_true(go) and _is_true(body.go):
        length = dims.maximum(count, 0)
        collected = [reshape(y, (length, *y.shape[1:])) for y in collected]
    return final, collected


def _unroll(step: Step, count: int, state: list[Any]) -> tuple[list[Any], list[Value]] | None:
    """Unroll, or give up if the loop is long or may end early. What was emitted goes unused."""
    has_sequences = not all(isinstance(item, Value) for item in state)
    if not 0 < count <= (_MAX_UNROLLED_WITH_SEQUENCES if has_sequences else _MAX_UNROLLED):
        return None
    rows, start, budget = [], len(current().nodes), EXPANSION.get()
    at_first = budget.left
    for index in range(count):
        left = budget.left
        go, state, row = step(scalar(index), state)
        rows.append(_tensors(row))
        state = list(map(_materialized, state)) if index < count - 1 else state
        work = max(len(current().nodes) - start, at_first - budget.left)  # some emit no node
        is_large = work > _MAX_UNROLLED_NODES and not has_sequences
        if (is_large or known(go) is None) and index < count - 1:
            return None
        if not _is_true(go):
            break
        if has_sequences:  # there is no giving up, so the rest will cost as much
            budget.expect((left - budget.left) * (count - index - 1))
    return state, [stack(column, 0) for column in zip(*rows)]


def _materialized(x: Any) -> Any:
    """Store a value. Fusion would copy its formula to each use, more often with each step."""
    return op.barrier(x) if isinstance(x, Value) and dtypes.is_float(x.dtype) else x


@dataclass
class _Body:
    """One iteration as a graph, which still reads values and symbols from around the loop."""

    graph: Graph
    captured: list[Value]
    symbols: list[dims.Symbol]

    @staticmethod
    def trace(step: Step, initial: list[Value]) -> "_Body":
        """Trace a step, again and again, until each size that it changes has a symbol."""
        state = [Value(x.dtype, x.shape) for x in initial]
        varying: set[Dim] = set()
        while True:
            index = Value("int64", ())
            with Builder() as builder:
                go, after, collected = step(index, state)
            types = [[(x.dtype, x.rank) for x in _tensors(side)] for side in (state, after)]
            require(types[0] == types[1], f"the loop turns {state} into {after}")
            shapes = [_generalized(a.shape, b.shape, varying) for a, b in zip(state, after)]
            if shapes == [x.shape for x in state]:
                break
            varying |= {d for shape, x in zip(shapes, initial) for d in shape if d not in x.shape}
            state = [Value(x.dtype, shape) for x, shape in zip(state, shapes)]
        graph = builder.finish([index, *state], [go, *after, *_tensors(collected)])
        own = {*graph.inputs, *(value for node in graph.walk() for value in node.outputs)}
        captured = [x for x in graph.values() if x.constant is None and x not in own]
        symbols = _free_symbols(graph, captured) - varying
        return _Body(graph, captured, sorted(symbols, key=lambda symbol: symbol.sort_key()))

    @property
    def go(self) -> Value:
        return self.graph.outputs[0]

    @property
    def state(self) -> list[Value]:
        return self.graph.inputs[1:]

    @property
    def collected(self) -> list[Value]:
        return self.graph.outputs[len(self.graph.inputs) :]

    def is_fixed(self, dim: Dim) -> bool:
        """Whether a dimension is the same in every iteration, and known outside the loop."""
        return dims.symbols_in(dim) <= set(self.symbols)

    def environment(self) -> list[Value]:
        return [*self.captured, *([vector(self.symbols)] if self.symbols else [])]

    def result_types(self) -> list[Value]:
        stacked = (Value(y.dtype, (dims.fresh(), *y.shape)) for y in self.collected)
        return [
            Value(y.dtype, tuple(d if self.is_fixed(d) else dims.fresh() for d in y.shape))
            for y in (self.go, *self.state, *stacked)
        ]

    def _parameter(self, x: Value) -> Value:
        """Make a parameter, without the symbols from outside, which are bound only inside."""
        shape = (dims.fresh() if dims.symbols_in(d) and self.is_fixed(d) else d for d in x.shape)
        found = Value(x.dtype, tuple(shape), x.name)
        return x if x in self.state and found.shape == x.shape else found

    def as_function(self, name: str) -> Graph:
        """Build `name(first, count, *state, *environment)`, which runs one iteration or more."""
        first, count = self.graph.inputs[0], Value("int64", ())
        originals, split = [*self.state, *self.captured], len(self.graph.inputs)
        parameters = list(map(self._parameter, originals))
        parameters += [Value("int64", (len(self.symbols),))] if self.symbols else []
        state, environment = parameters[: split - 1], parameters[split - 1 :]

        def once() -> list[Value]:
            for x, p in zip(self.state, state):  # the state's values stay, for a trace to find
                if x is not p:
                    append(Node("reshape", [p], [x], {"shape": x.shape}))
            passed = {x: reshape(p, x.shape) for x, p in zip(self.captured, environment)}
            _substitute(self.graph, passed)
            current().nodes.extend(self.graph.nodes)
            return [*self.graph.outputs[:split], *(unsqueeze(y, 0) for y in self.collected)]

        def in_halves() -> list[Value]:
            half = count // 2
            early = call(name, [first, half, *state, *environment], self.result_types())

            def go_on() -> list[Value]:
                arguments = [first + half, count - half, *early[1:split], *environment]
                late = call(name, arguments, self.result_types())
                return [*late[:split], *(concat(y, 0) for y in zip(early[split:], late[split:]))]

            return go_on() if _is_true(self.go) else branch(early[0], go_on, lambda: early)

        with Builder() as builder:
            if self.symbols:
                op.bind(parameters[-1], symbols=tuple(self.symbols))
            results = branch(count <= 1, once, in_halves)
        carried = len(self.state) if _is_true(self.go) else None
        return builder.finish([first, count, *parameters], results, carried=carried)


def _generalized(before: Shape, after: Shape, varying: set[Dim]) -> Shape:
    return tuple(m if m == n or m in varying else dims.fresh() for m, n in zip(before, after))


def _free_symbols(graph: Graph, captured: list[Value]) -> set[dims.Symbol]:
    """The symbols that a graph uses before any node of its own defines them."""
    free = dims.symbols_in([x.shape for x in (*graph.inputs, *captured)])
    defined: set[dims.Symbol] = set()
    for node in graph.walk():
        if node.op != "bind":
            free |= dims.symbols_in(list(node.attrs.values())) - defined
        defined |= set(defined_symbols(node)) - free
    return free


def _substitute(graph: Graph, replacements: dict[Value, Value]) -> None:
    graph.outputs = [replacements.get(x, x) for x in graph.outputs]
    for node in graph.nodes:
        node.inputs = [replacements.get(x, x) for x in node.inputs]
        for region in node.regions:
            _substitute(region, replacements)
