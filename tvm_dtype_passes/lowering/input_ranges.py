"""Notes the ranges of the inputs that a plan's proofs rest on, and has a library test them."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote, unquote

from .. import dtypes
from ..graph.builder import op
from ..graph.casts import cast
from ..graph.plan import Plan
from ..graph.program import INPUT_RANGES, Graph, Program, Value


def with_ranges_noted(program: Program, ranges: Mapping[str, tuple[float, float]]) -> Program:
    """Put the ranges in an attribute of each entry, as text, which both IRs can print and parse."""

    def note(x: Value) -> str:
        low, high = map(float, ranges[x.name])
        return f"{quote(x.name, safe='')},{x.dtype},{low},{high}"

    def noted(graph: Graph) -> Graph:
        text = " ".join(note(x) for x in graph.fed if x.name in ranges)
        return replace(graph, attributes=graph.attributes | {INPUT_RANGES: text}) if text else graph

    entries = {name: noted(program.functions[name]) for name in program.entries}
    return replace(program, functions=program.functions | entries) if ranges else program


def with_ranges_required(program: Program) -> Program:
    """Put a "require_range" on each input whose range is noted."""
    plan = Plan(keep_storage=True)
    for graph in program.entry_graphs():
        inputs = {x.name: x for x in graph.fed}
        for note in graph.attributes.get(INPUT_RANGES, "").split():
            name, dtype, low, high = note.split(",")
            x = inputs.get(unquote(name))
            # A later pass may have quantized the input, which gives its numbers another meaning.
            if x is not None and x.is_float == dtypes.is_float(dtype):
                tested = functools.partial(_tested, low=float(low), high=float(high))
                plan.inputs[x] = x.dtype, tested
    return plan.apply(program)


def _tested(x: Value, low: float, high: float) -> Value:
    held = {"bfloat16": "float32", "bool": "int8"}.get(x.dtype, x.dtype)  # as kernels take it
    return cast(op.require_range(cast(x, held), fed=x.name, low=low, high=high), x.dtype)
