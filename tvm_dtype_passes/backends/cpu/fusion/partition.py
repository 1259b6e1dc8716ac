"""Replaces the nodes that have rules by calls of kernels.

A value stays a term for as long as it can, and so becomes part of its consumer's kernel. It is
stored when a rule says that it must be, when two kernels need it, or when TVM's own op does.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from ....graph import dims
from ....graph.builder import Builder
from ....graph.program import Graph, Node, Program, Value, defined_symbols
from ....graph.spilling import evict
from . import lazy, terms
from .attention import with_attention
from .kernel import Kernel, Launch
from .lazy import Lazy, MustStore
from .product_terms import stored_form
from .rules import RULES, has_rule
from .terms import Axes, Buffer, Index, Load, Scalar
from .tiles import Cpu

# Emits the nodes for a graph's steps: the calls of kernels, and the nodes that are left.
Emit = Callable[[Sequence[Node | Launch]], None]
# Makes a constant of an array, which is not used again.
Keep = Callable[[np.ndarray], Value]

_MOST_NODES = 96  # in one kernel


def fuse(program: Program, cpu: Cpu, emit: Emit, keep: Keep) -> Program:
    def partition(graph: Graph, known: set[dims.Symbol]) -> Graph:
        known = known | dims.symbols_in([value.shape for value in graph.inputs])
        partitioner = _Partitioner(graph, cpu, keep)
        for node in graph.nodes:
            if known.issuperset(defined_symbols(node)) and has_rule(node):
                partitioner.defer(node)
                continue
            partitioner.deliver(node.uses())
            node.regions = [partition(region, known) for region in node.regions]
            known.update(defined_symbols(node))
            partitioner.steps.append(node)
        partitioner.deliver(graph.outputs)
        with Builder() as builder:
            emit(with_attention(partitioner.steps, graph.outputs))
        return dataclasses.replace(graph, nodes=builder.nodes)

    functions = {name: partition(graph, set()) for name, graph in program.functions.items()}
    return dataclasses.replace(program, functions=functions)


class _Partitioner:
    def __init__(self, graph: Graph, cpu: Cpu, keep: Keep) -> None:
        self.cpu, self.keep = cpu, keep
        self.steps: list[Node | Launch] = []
        self.deferred: dict[Value, Node] = {}  # what TVM's own ops can't read yet
        self.stored: dict[Value, Lazy] = {}
        self.lazies: dict[Value, Lazy] = {}  # true until the next value is stored
        self.arrays: dict[Buffer, Value] = {}
        self.results: dict[Hashable, Value] = {}
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.users = _users(graph)

    def defer(self, node: Node) -> None:
        self.deferred[node.output] = node
        found = self._settle(node.output)
        is_assembled = isinstance(found.term, Load) and isinstance(found.term.source, Buffer)
        if is_assembled and None in self.users.get(node.output, ()):
            self._store(node.output)  # straight into the output, if that has its layout
        elif lazy.is_free(found.term) and found.space == node.output.shape:
            self._remember(node.output, found.term)
        elif len(self._cone(node.output)) > _MOST_NODES:
            self._store(node.output)

    def deliver(self, values: Iterable[Value]) -> None:
        """Compute these very values, row-major, for something other than our kernels."""
        for value in values:
            if value in self.deferred:
                self._store(value, row_major=True)
                load = self.stored[value].term
                assert isinstance(load, Load)
                source = self._array(load.source)
                if source is not value and dims.is_static(value.shape):
                    self.steps.append(Node("reshape", [source], [value], {"shape": value.shape}))
                elif source is not value:
                    copy = terms.stage(load, tuple(enumerate(value.shape)))
                    self._emit(copy.source, value)
                del self.deferred[value]

    def _lookup(self, value: Value) -> Lazy:
        if value in self.stored:
            return self.stored[value]
        if value not in self.lazies:
            node = self.deferred.get(value)
            found = RULES[node.op](node, self._lookup, self.cpu) if node else lazy.row_major(value)
            self.lazies[value] = found
        return self.lazies[value]

    def _settle(self, value: Value) -> Lazy:
        while True:
            try:
                return self._lookup(value)
            except MustStore as demand:
                self._store(demand.value, demand.row_major)

    def _cone(self, value: Value) -> set[Node]:
        """The nodes that the value's kernel would compute."""
        found, pending = set(), [value]
        while pending:
            value = pending.pop()
            node = self.deferred.get(value)
            if node and node not in found and value not in self.stored:
                found.add(node)
                pending += node.inputs
        return found

    def _store(self, value: Value, row_major: bool = False) -> None:
        while (earlier := self._stored_first(value)) is not None:
            self._store(earlier)
        found = self._settle(value)
        axes = tuple(enumerate(found.space))
        term = found.term
        if found.anchor is not None or not (row_major or isinstance(term, Load)):
            term = stored_form(found)
        reshaped = lazy.reshape(term, found.space, value.shape)
        if reshaped is None or (row_major and not _is_whole(term, axes)):
            term = terms.stage(term, axes)
        assert isinstance(term, Load)
        if isinstance(term.source, Buffer) and term.source not in self.arrays:
            # Where the layouts agree, the kernel writes the value itself.
            self._emit(term.source, value if _is_whole(term, axes) else None)
        reshaped = lazy.reshape(term, found.space, value.shape)
        assert reshaped
        self._remember(value, reshaped)
        self.lazies.clear()

    def _stored_first(self, value: Value) -> Value | None:
        """The last value on the way to this one that another kernel needs too."""
        self._settle(value)
        cone = self._cone(value)
        for node in sorted(cone, key=self.positions.__getitem__, reverse=True)[1:]:
            if not self.users[node.output] <= cone:
                return node.output
        return None

    def _remember(self, value: Value, term: terms.Term) -> None:
        if load := terms.as_load(term):
            self._array(load.source)
        self.stored[value] = Lazy(value.shape, term)

    def _array(self, source: Value | Buffer) -> Value:
        if isinstance(source, Value):
            return source
        if source not in self.arrays:
            self._emit(source, None)
        return self.arrays[source]

    def _emit(self, buffer: Value | Buffer, result: Value | None) -> None:
        assert isinstance(buffer, Buffer)
        inputs = [self._array(source) for source in buffer.sources()]
        kernel = Kernel(buffer, inputs, buffer.shape if result is None else result.shape)
        key = (kernel, *inputs)
        if _is_rearranged_constant(buffer, inputs):
            if key not in self.results:
                self.results[key] = self.keep(_rearrange(buffer, inputs))
                evict(inputs[0])
        elif result is not None or key not in self.results:
            fresh = Value(buffer.dtype, buffer.shape, kernel.kind)
            self.results[key] = fresh if result is None else result
            self.steps.append(Launch(kernel, inputs, self.results[key]))
        self.arrays[buffer] = self.results[key]


def _users(graph: Graph) -> dict[Value, set[Node | None]]:
    """The nodes that use each value; None stands for the graph's caller."""
    users: dict[Value, set[Node | None]] = {value: {None} for value in graph.outputs}
    for node in graph.nodes:
        for value in node.uses():
            users.setdefault(value, set()).add(node)
    return users


def _is_whole(term: terms.Term, axes: Axes) -> bool:
    """Whether the term reads all of an array, in order."""
    if not isinstance(term, Load):
        return False
    return term.index == Index.dense(axes) and dims.size(term.source.shape) == terms.volume(axes)


def _is_rearranged_constant(buffer: Buffer, inputs: Sequence[Value]) -> bool:
    copies = all(lazy.is_free(piece.term) for piece in buffer.pieces)
    constants = bool(inputs) and all(value.constant is not None for value in inputs)
    return copies and constants and not dims.symbols_in(Kernel(buffer, inputs, ()).key)


def _rearrange(buffer: Buffer, inputs: Sequence[Value]) -> np.ndarray:
    """Fill a buffer of copies now, and not at each run."""
    constants = {source: value.constant for source, value in zip(buffer.sources(), inputs)}
    result = np.empty(buffer.shape, buffer.dtype)
    for axes, term, target in buffer.pieces:
        if load := terms.as_load(term):
            target.view(result, axes)[...] = load.index.view(constants[load.source], axes)
        elif isinstance(term, Scalar):
            target.view(result, axes)[...] = term.number
    return result
