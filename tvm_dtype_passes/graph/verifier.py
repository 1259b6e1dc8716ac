"""Finds what is malformed in a program, so that a faulty pass fails where its fault is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import dims
from .shapes import SHAPES

if TYPE_CHECKING:
    from .program import Graph, Node, Program, Value


def faults(program: Program) -> Iterator[str]:
    for graph in program.functions.values():
        yield from _in_graph(program, graph, set(graph.inputs))
    if len(program.output_names) != len(program.main.outputs):
        yield f"{len(program.main.outputs)} outputs are called {program.output_names}"


def _in_graph(program: Program, graph: Graph, defined: set[Value]) -> Iterator[str]:
    for node in [*graph.nodes, None]:
        for value in node.inputs if node else graph.outputs:
            if value not in defined and value.constant is None:
                yield f"{node or 'the result'} uses {value} before it is computed"
        if node:
            for region in node.regions:
                yield from _in_graph(program, region, {*defined, *region.inputs})
            if defined.intersection(node.outputs):
                yield f"the result of {node} is computed twice"
            if fault := _in_types(program, node):
                yield f"{node} on {node.inputs} gives {node.outputs}: {fault}"
            defined.update(node.outputs)


def _in_types(program: Program, node: Node) -> str | None:
    def differ(these: list[Value], those: list[Value]) -> bool:
        return [(v.dtype, v.rank) for v in these] != [(v.dtype, v.rank) for v in those]

    if node.op == "call":
        callee = program.functions[node.attrs["function"]]
        is_wrong = differ(node.inputs, callee.inputs) or differ(node.outputs, callee.outputs)
        return "its callee has other types" if is_wrong else None
    if any(differ(region.outputs, node.outputs) for region in node.regions):
        return "a branch gives other types"
    found = {value.dtype for value in node.data}
    found |= {v.dtype for v, kind in zip(node.outputs, node.signature.results) if kind == "data"}
    if len(found) > 1 and not (node.kind == "product" and "int" in node.output.dtype):
        return "its data has several dtypes"
    if node.op in SHAPES and not node.origin:  # a call that was read brings its own shape
        shape = SHAPES[node.op](*(value.shape for value in node.inputs), **node.attrs)
        if dims.is_static((*shape, *node.output.shape)) and shape != node.output.shape:
            return f"its shape should be {shape}"
    return None
