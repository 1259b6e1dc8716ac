"""Settles the forms of the inputs and outputs of functions and branches.

A slot is a tensor that is received, or a place where one is handed over: (a node, a position) for
an argument, and (a function's name or a branch, a position) for a result.
"""

from collections.abc import Hashable, Iterator

from ...errors import option_text
from ...graph.program import Node, Program, Value
from .exponents import joined
from .problem import WIDE, Held, Problem
from .state import State

Slots = dict[Hashable, Value]


def settle_slots(state: State) -> None:
    program, fixed = state.problem.program, state.problem.fixed
    outer = {*program.inputs(), *program.entries}
    for group in _groups(state.problem):
        is_outer = any((s[0] if isinstance(s, tuple) else s) in outer for s in group)
        held = _form_of(state, group, is_outer)
        for slot, value in group.items():
            is_input = slot is value and is_outer
            is_fixed = slot in fixed or (is_input and value.dtype == state.target.name)
            own = Held(fixed.get(slot, value.dtype)) if is_fixed else held
            if isinstance(slot, tuple):
                state.solution.slots[slot] = own
            else:
                state.held[value] = own
            if is_input and not state.is_narrow(own) and value not in state.wide:
                state.boundary.add(value)


def _form_of(state: State, group: Slots, is_outer: bool) -> Held:
    values, target = list(group.values()), state.target.name
    is_fixed_wide = any(state.problem.fixed.get(slot, target) != target for slot in group)
    if is_fixed_wide or not all(value in state.windows for value in values):
        return WIDE
    if state.is_strict and is_outer:
        remedy = f"{option_text('keep_io', True)} leaves those wide"
        state.require_fit(values, "it is an input or an output", remedy)
        return state.narrow
    if state.is_strict:
        lows = (state.windows[value].low for value in values)
        return Held(target, max(state.preferred.get(values[0], 0), *lows))
    owners = (slot[0] for slot in group if isinstance(slot, tuple))
    is_branch = any(not isinstance(x, str) and getattr(x, "op", "") != "call" for x in owners)
    if (is_branch and not state.support.narrow_branches) or state.target.has_full_range:
        return WIDE
    needs_more = any(v in state.wide or state.windows[v].nearest(0) for v in values)
    return WIDE if needs_more else state.narrow


def _groups(problem: Problem) -> list[Slots]:
    """Group the slots that must be held in one form."""
    program, sources = problem.program, problem.narrowing.sources
    groups: list[Slots] = []
    places: dict[Value, list[Hashable]] = {}
    for name, graph in program.functions.items():
        groups += [{value: value} for value in graph.fed]
        groups += [{(name, at): value} for at, value in enumerate(graph.outputs)]
        for at, value in enumerate(graph.outputs) if name in program.entries else ():
            places.setdefault(value, []).append((name, at))

    def slots_of(value: Value) -> Slots:
        is_input = not value.producer and not value.is_known
        return dict.fromkeys([value] * is_input + places.get(value, []), value)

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
        group: Slots = {(key, at): v for key, values in handed for at, v in enumerate(values)}
        yield group | dict(zip(received, received))
