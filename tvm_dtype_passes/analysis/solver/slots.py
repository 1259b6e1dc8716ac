"""Groups the inputs and outputs of functions and branches that must be held in one form."""

from collections.abc import Hashable, Iterator

from ...graph.program import Node, Program, Value
from .exponents import joined
from .problem import Problem

# A slot is a value that is received, or a place where one is handed over: (a node, a position)
# for an argument, and (a function's name or a branch, a position) for a result.
Slots = dict[Hashable, Value]


def slot_groups(problem: Problem) -> list[Slots]:
    program, sources = problem.program, problem.narrowing.sources
    groups: list[Slots] = []
    places: dict[Value, list[Hashable]] = {}
    for name, graph in program.functions.items():
        groups += [{value: value} for value in graph.fed]
        groups += [{(name, at): value} for at, value in enumerate(graph.outputs)]
        for at, value in enumerate(graph.outputs) if name in program.entries else ():
            places.setdefault(value, []).append((name, at))

    def slots_of(value: Value) -> Slots:
        return dict.fromkeys(
            [value] * (not value.producer and not value.is_known) + places.get(value, []), value
        )

    groups += [slots_of(a) | slots_of(b) for a, b in (*problem.aliases, *zip(places, places))]
    groups += [group for node in program.walk() for group in _of_a_node(program, node)]
    values = {slot: v for group in groups for slot, v in group.items() if v.dtype in sources}
    linked = joined([slot for slot in group if slot in values] for group in groups)
    return [{slot: values[slot] for slot in group} for group in linked]


def _of_a_node(program: Program, node: Node) -> Iterator[Slots]:
    if node.op == "call":
        callee = program.functions[name := node.attrs["function"]]
        for at, (given, taken) in enumerate(zip(node.inputs, callee.inputs)):
            yield {(node, at): given, taken: taken}
        for at, (given, taken) in enumerate(zip(callee.outputs, node.outputs)):
            yield {(name, at): given, taken: taken}
    elif node.op == "if":
        for at, result in enumerate(node.outputs):
            yield {result: result, **{(arm, at): arm.outputs[at] for arm in node.regions}}
    elif node.regions or node.attrs.get("is_container"):  # an ONNX loop or sequence
        handed = [(node, node.inputs), *((body, body.outputs) for body in node.regions)]
        received = [*node.outputs, *(value for body in node.regions for value in body.inputs)]
        yield {(key, at): v for key, values in handed for at, v in enumerate(values)} | dict(
            zip(received, received)
        )
