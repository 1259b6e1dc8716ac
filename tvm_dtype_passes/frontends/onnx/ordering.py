"""Putting a graph's nodes in an order in which they can run."""

import graphlib
import heapq
from collections.abc import Iterator, Sequence

import onnx

from ...errors import Error

MAX_NESTING = 16


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Error(f"subgraphs and functions are nested more than {MAX_NESTING} deep")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node after those that it reads from, and otherwise as the file has them."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise Error(f"two nodes compute the tensor {name!r}")
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for position, node in enumerate(nodes):
        sorter.add(position, *(producers[x] for x in names_read_by(node) if x in producers))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [nodes[position].output[0] for position in error.args[1][:8]]
        raise Error(f"the graph has a cycle: {' -> '.join(map(repr, names))}") from None
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        position = heapq.heappop(ready)
        yield nodes[position]
        sorter.done(position)


def names_read_by(node: onnx.NodeProto, depth: int = 0) -> set[str]:
    """A node's inputs, and what its subgraphs take from outside."""
    check_nesting(depth)
    names = set(node.input)
    for graph in subgraphs(node):
        read = (names_read_by(inner, depth + 1) for inner in graph.node)
        used = {info.name for info in graph.output}.union(*read)
        own = {name for inner in graph.node for name in inner.output}
        names |= used - own - {item.name for item in (*graph.input, *graph.initializer)}
    return names
