"""Finds the loops, such as an LSTM's, that one kernel can run from the first step to the last.

As a recursive function, a loop costs the VM a dozen calls a step, and its weights are never packed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ....graph import dims
from ....graph.builder import Builder, constant, op, repeat, symbols_of
from ....graph.dims import Dim
from ....graph.indexing import reshape, slice_axis
from ....graph.plan import Plan
from ....graph.program import Graph, Node, Program, Value
from ....reference.constants import Constants
from .decomposition import size_vector
from .kernel import Launch


class Scan(NamedTuple):
    """A loop whose step takes its `state`, and a row of each of the arrays that are `sliced`.

    state, sliced, shared: for each input of the step, the position of its operand in the call.
    results: the next state, and then what is collected. All end up in one flat array.
    """

    count: Dim  # type: ignore[assignment]  # it hides `tuple.count`
    state: dict[Value, int]
    sliced: dict[Value, int]
    shared: dict[Value, int]
    launches: list[Launch]
    results: list[Value]

    @property
    def inputs(self) -> list[Value]:
        """What a step reads from outside: its own inputs, and then its constants."""
        constants = {v: None for x in self.launches for v in x.inputs if v.constant is not None}
        return [*self.state, *self.sliced, *self.shared, *constants]

    @property
    def key(self) -> Hashable:
        """A key that scans with the same code share, as those of a model's layers do."""
        numbers = {v: n for n, v in enumerate([*self.inputs, *(x.result for x in self.launches)])}
        launches = tuple((x.kernel, *map(numbers.get, x.inputs)) for x in self.launches)
        results = tuple(map(numbers.get, self.results))
        return self.count, len(self.state), len(self.sliced), launches, results

    @property
    def sizes(self) -> list[Dim]:
        steps = [1] * len(self.state) + [self.count] * (len(self.results) - len(self.state))
        return [dims.size((n, *value.shape)) for n, value in zip(steps, self.results)]


# Gives a step's launches and results, or None if something in it is no kernel of ours.
Fuse = Callable[[Graph], tuple[list[Launch], list[Value]] | None]
# Emits the call of a scan on the operands of a loop's call, and gives the flat array.
Call = Callable[[Scan, Sequence[Value]], Value]


def with_scans(program: Program, fuse: Fuse, call: Call) -> Program:
    if all(graph.carried is None for graph in program.functions.values()):
        return program
    plan, constants = Plan(), Constants(program)
    for graph in program.functions.values():
        for node in (node for node in graph.walk() if node.op == "call"):
            callee = program.functions[node.attrs["function"]]
            if callee is not graph and (scan := _as_a_scan(node, callee, constants, fuse)):
                plan.replaced[node] = functools.partial(_scanned, scan, call)
    result = plan.apply(program)
    used = {name for entry in program.entries for name in result.only(entry).functions}
    functions = {n: g for n, g in result.functions.items() if n in used or g.carried is None}
    return dataclasses.replace(result, functions=functions)


def _count(value: Value) -> Dim | None:
    if value.constant is not None:
        return int(value.constant)
    return size.attrs["dim"] if (size := value.made_by("size")) else None


def _as_a_scan(call: Node, callee: Graph, constants: Constants, fuse: Fuse) -> Scan | None:
    choice, carried = callee.nodes[-1] if callee.nodes else call, callee.carried
    count = None if carried is None else _count(call.inputs[1])
    if carried is None or count is None or choice.outputs != callee.outputs:
        return None
    once, index = choice.regions[0], callee.inputs[0]
    known = dims.symbols_in([value.shape for value in call.inputs])
    new: dict[Value, Value] = {}
    state: dict[Value, int] = {}
    sliced: dict[Value, int] = {}
    shared: dict[Value, int] = {}
    for position, (parameter, given) in list(enumerate(zip(callee.inputs, call.inputs)))[2:]:
        if position >= 2 + carried and given in constants:
            new[parameter] = constant(constants[given], given.dtype)
        else:
            new[parameter] = Value(given.dtype, given.shape)
            (state if position < 2 + carried else shared)[new[parameter]] = position
    with Builder() as builder:
        for node in once.nodes:
            operands = [new.get(value, value) for value in node.inputs]
            if node.op == "require" and not symbols_of(node) <= known:
                continue  # of the sizes of a parameter, which is its operand now
            if node.op == "reshape" and operands[0].shape == node.output.shape:
                new[node.output] = operands[0]
            elif node.op == "take" and node.inputs[1] is index and node.attrs["axis"] == 0:
                if operands[0] not in shared or operands[0].shape[0] != count:
                    return None
                new[node.output] = Value(node.output.dtype, operands[0].shape[1:])
                sliced[new[node.output]] = shared[operands[0]]
            elif all(v in new or v.constant is not None for v in node.inputs) and not node.regions:
                new |= zip(node.outputs, repeat(node, operands, [v.dtype for v in node.outputs]))
            else:
                return None
    results = [new.get(value, value) for value in once.outputs[1:]]
    step = builder.finish([*state, *sliced, *shared], results)
    is_closed = dims.symbols_in([value.shape for value in step.values()]) <= known
    is_steady = [v.shape for v in state] == [v.shape for v in results[:carried]]
    are_floats = all(value.dtype == "float32" for value in (*state, *results, *call.outputs[1:]))
    if not (is_closed and is_steady and are_floats and (fused := fuse(step))):
        return None
    launches, results = fused
    if not {launch.result for launch in launches}.issuperset(results):
        return None
    read = {value for launch in launches for value in launch.inputs}
    shared = {value: position for value, position in shared.items() if value in read}
    return Scan(count, state, sliced, shared, launches, results)


def _scanned(scan: Scan, emit: Call, call: Node, *operands: Value) -> list[Value]:
    """Call the scan, and cut its flat array into the loop's results."""
    flat, starts = emit(scan, operands), itertools.accumulate(scan.sizes, initial=0)
    shapes = [value.shape for value in scan.state]
    shapes += [(scan.count, *v.shape[1:]) for v in call.outputs[1 + len(shapes) :]]
    # What follows may know a size by the symbol that the call gave it.
    pairs = (pair for v, shape in zip(call.outputs[1:], shapes) for pair in zip(v.shape, shape))
    if named := {old: size for old, size in pairs if old != size}:
        op.bind(size_vector(tuple(named.values())), symbols=tuple(named))
    parts = (slice_axis(flat, 0, start, size) for start, size in zip(starts, scan.sizes))
    return [constant(True), *map(reshape, parts, shapes)]
