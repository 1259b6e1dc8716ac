"""Finds the inputs and outputs whose dtype the planner may not change."""

from collections.abc import Collection, Hashable
from typing import Any

from ..graph.program import Program, Value
from .boundary.cast_inputs import asked_of_inputs
from .boundary.cast_outputs import asked_of_outputs
from .boundary.specs import Entry, dtype_of
from .options import Options


def slots_of(program: Program) -> dict[Hashable, Value]:
    """List the inputs that are fed, and the place of each output, with their tensors."""
    graphs = {name: program.functions[name] for name in program.entries}
    slots: dict[Hashable, Value] = {v: v for graph in graphs.values() for v in graph.fed}
    return slots | {(name, at): v for name in graphs for at, v in enumerate(graphs[name].outputs)}


def fixed_slots(
    program: Program, options: Options, sources: Collection[str]
) -> dict[Hashable, str]:
    """Give the dtypes of all slots under `keep_io`, and else of those that a spec names."""
    asked: dict[Any, Entry] = asked_of_inputs(program, options.input_spec)
    asked |= asked_of_outputs(program, options.output_spec)
    named: dict[Hashable, str] = {slot: dtype_of(entry) for slot, entry in asked.items()}
    return {
        slot: value.dtype
        for slot, value in slots_of(program).items()
        if value.dtype in sources and (options.keep_io or named.get(slot) == value.dtype)
    }
