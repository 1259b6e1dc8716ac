"""Finds a model's caches, and the other tensors that are the same memory to a caller."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..graph.casts import is_copy
from ..graph.program import Node, Program, Value, reachable
from ..graph.signatures import Trait


class Cache(NamedTuple):
    """Keys or values that a model gives out as `written`, and takes back as `read`."""

    read: list[Value]
    written: list[Value]


def find_caches(program: Program) -> list[Cache]:
    """Finds the inputs that an attention reads, and for which some entry returns new values."""
    nodes = list(program.walk())
    products = (n for n in nodes if n.op == "matmul" and not any(v.is_known for v in n.inputs))
    scalings = (n for n in nodes if n.op == "multiply" and any(v.is_known for v in n.inputs))
    steps = [*_moves_back(nodes), *((n.output, v) for n in scalings for v in n.inputs)]
    attended = reachable((node.inputs[1] for node in products), steps)
    written: dict[Value, list[Value]] = {}
    for value, output in _fed_back(program):
        if value in attended and value.is_float and value.dtype == output.dtype:
            written.setdefault(value, []).append(output)
    found = [Cache([value], outputs) for value, outputs in written.items()]
    objects = _in_cache_objects(nodes)
    return [*found, objects] if objects.read and objects.written else found


def aliases(program: Program) -> Iterator[tuple[Value, Value]]:
    """Pair the inputs and outputs that must have one dtype."""
    first: dict[str, Value] = {}
    yield from ((value, first.setdefault(value.name, value)) for value in program.inputs())
    yield from itertools.pairwise(itertools.chain(*_in_cache_objects(list(program.walk()))))
    if len(program.entries) > 1:
        yield from _fed_back(program)


def _in_cache_objects(nodes: list[Node]) -> Cache:
    """Find what comes out of, and what goes into, the caches that the module holds as objects."""
    nodes = [node for node in nodes if node.has(Trait.CACHE)]
    sides = (v for n in nodes for v in n.outputs), (v for n in nodes for v in n.inputs)
    return Cache(*([value for value in side if value.is_float] for side in sides))


def _moves_back(nodes: list[Node]) -> list[tuple[Value, Value]]:
    moves = (node for node in nodes if node.kind == "move" or node.has(Trait.INDEXED))
    copies = ((node.output, node.inputs[-1]) for node in nodes if is_copy(node))
    return [*((new, old) for node in moves for new in node.outputs for old in node.data), *copies]


def _fed_back(program: Program) -> Iterator[tuple[Value, Value]]:
    """Pairs inputs with the outputs that may be fed to them, which only their shapes show.

    The input's own entry returns it with more in it, or another entry does without it.
    """
    graphs = program.entry_graphs()
    outputs = [value for graph in graphs for value in graph.outputs]
    returned = reachable(outputs, _moves_back(list(program.walk())))
    everywhere = set.intersection(*({value.name for value in graph.inputs} for graph in graphs))
    for graph in graphs:
        others = [value for other in graphs if other is not graph for value in other.outputs]
        for value in (value for value in graph.inputs if not value.is_weight):
            if value in returned and (others or _may_be_fed(returned[value], value)):
                yield value, returned[value]
            if value in returned or value.name not in everywhere:
                yield from ((value, output) for output in others if _may_be_fed(output, value))


def _may_be_fed(output: Value, to: Value) -> bool:
    differs = (type(m) is type(n) is int and m != n for m, n in zip(output.shape, to.shape))
    return output.rank == to.rank and not any(differs)
