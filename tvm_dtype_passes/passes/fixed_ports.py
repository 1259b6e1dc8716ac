"""Finds the inputs and outputs whose dtype the planner may not change."""

from collections.abc import Collection, Hashable

from ..graph.program import Program, Value
from .boundary.cast_inputs import asked_of_inputs
from .boundary.cast_outputs import asked_of_outputs
from .boundary.specs import dtype_of
from .options import Options


def ports_of(program: Program) -> dict[Hashable, Value]:
    """The inputs that are fed, and the place of each output, with their tensors."""
    graphs = {name: program.functions[name] for name in program.entries}
    ports: dict[Hashable, Value] = {v: v for graph in graphs.values() for v in graph.fed}
    return ports | {(name, at): v for name in graphs for at, v in enumerate(graphs[name].outputs)}


def fixed_ports(
    program: Program, options: Options, sources: Collection[str]
) -> dict[Hashable, str]:
    """Under `keep_io` all of them, and else those that a spec names, each with its dtype."""
    asked = asked_of_inputs(program, options.input_spec) | asked_of_outputs(
        program, options.output_spec
    )
    named: dict[Hashable, str] = {port: dtype_of(entry) for port, entry in asked.items()}
    return {
        port: value.dtype
        for port, value in ports_of(program).items()
        if value.dtype in sources and (options.keep_io or named.get(port) == value.dtype)
    }
