"""Limits how far functions and loops may expand a model, or a small file would take for ever."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx

from ...errors import require
from ...graph.program import Graph
from .ordering import MAX_NESTING, subgraphs

LocalFunctions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]

_MAX_ADDED_NODES = 200_000
_MAX_NESTED_LOOPS = 6
_LOOPS = ("Loop", "Scan")


@dataclass
class Expansion:
    """How many more nodes the importer may visit, and the functions that its loops have become."""

    left: int
    loops: dict[str, Graph] = field(default_factory=dict)

    def expect(self, nodes: int) -> None:
        problem = f"functions and loops would add more than {_MAX_ADDED_NODES:,} nodes to the model"
        require(nodes <= self.left, problem)

    def visit(self) -> None:
        self.expect(1)
        self.left -= 1


EXPANSION: ContextVar[Expansion] = ContextVar("expansion")


@contextlib.contextmanager
def limited_expansion(graph: onnx.GraphProto, functions: LocalFunctions) -> Iterator[Expansion]:
    """Refuses at once what the file alone shows to be too large, and sets a budget for the rest."""
    expansion = Expansion(sum(1 for _ in written_nodes(graph, functions)) + _MAX_ADDED_NODES)
    expansion.expect(_expanded_size(graph, functions))
    outer = EXPANSION.set(expansion)
    try:
        yield expansion
    finally:
        EXPANSION.reset(outer)


def written_nodes(graph: onnx.GraphProto, functions: LocalFunctions) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the graph, its subgraphs and the functions that they call, each once."""
    bodies, uncalled = [graph.node], dict(functions)
    for nodes in bodies:
        for node in nodes:
            yield node
            bodies += (subgraph.node for subgraph in subgraphs(node))
            if function := uncalled.pop(call_key(node), None):
                bodies.append(function.node)


def call_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _expanded_size(graph: onnx.GraphProto, functions: LocalFunctions) -> int:
    @functools.cache
    def of_function(key: tuple[str, str, str], depth: int, loops: int) -> int:
        return of_nodes(functions[key].node, depth, loops) if key in functions else 0

    def of_nodes(nodes: Iterable[onnx.NodeProto], depth: int, loops: int) -> int:
        require(loops <= _MAX_NESTED_LOOPS, f"loops are nested more than {_MAX_NESTED_LOOPS} deep")
        total = 0
        for node in nodes if depth <= MAX_NESTING else ():  # the importer refuses what is deeper
            is_loop = node.op_type in _LOOPS
            inner = sum(of_nodes(g.node, depth + 1, loops + is_loop) for g in subgraphs(node))
            # A loop's body is read again if it can't be unrolled, or if its shapes change.
            total += 1 + inner * (1 + is_loop) + of_function(call_key(node), depth + 1, loops)
        return total

    return of_nodes(graph.node, 0, 0)
