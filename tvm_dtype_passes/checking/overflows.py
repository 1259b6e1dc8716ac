"""Lets a compiled model notice that a float16 tensor without a proof has overflowed.

Most ops hand an infinity on, as an infinity or a NaN. So the model only sums up what goes into
the others, and the outputs. If that sum is not finite, NumPy finds out why.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import dtypes
from ..analysis.simulation import relative_error, within_limits
from ..backends.opaque import OpaqueRunner
from ..dtypes import all_finite
from ..errors import Error, option_text
from ..graph.builder import Builder, constant, op
from ..graph.casts import cast
from ..graph.plan import Plan
from ..graph.program import Graph, Node, Program, Value, edges, name_values, reachable
from ..graph.signatures import Trait
from ..lowering.legalize import legalize
from ..passes.pipeline import Outcome
from ..reference.interpreter import Interpreter

_PLAINLY_WRONG = 0.1


def unproved(outcome: Outcome) -> set[str]:
    found = outcome.narrowed.decisions.items()
    return {value.name for value, d in found if d.dtype == "float16" and d.verdict != "proved"}


def reference_of(outcome: Outcome) -> Interpreter:
    """Make an interpreter of the source, without the rounding that the plan took out of it."""
    program = outcome.reference
    return Interpreter(program, OpaqueRunner(program), unrounded=outcome.narrowed.unrounded)


def _propagates_infinity(node: Node) -> bool:
    if node.op == "cast":
        return node.output.is_float
    if node.has(Trait.SUM | Trait.ADDS_UP):
        return not node.has(Trait.NORM | Trait.SOFTMAX)
    return node.kind in ("move", "product") or node.op in ("multiply", "square", "negative", "abs")


def _total(value: Value) -> Value:
    """Sum a tensor, shrunk first, or a mask's -3e38 would add up to an infinity."""
    small = cast(value, "float32") * 2.0**-40
    return op.sum(small, axes=tuple(range(value.rank))) if value.rank else small


def with_probe(final: Program) -> Program:
    """Adds an output to each function and branch, which is finite unless something overflowed."""
    program = Plan().rebuild(final)
    nodes = list(program.walk())
    floats = [value for value in program.values() if value.is_float]
    narrow = (value for value in floats if value.dtype == "float16" and not value.is_known)
    suspects = reachable(narrow, edges(filter(_propagates_infinity, nodes)))
    infinite = (value for value in floats if value.is_known and not all_finite(value.array()))
    masks = (value for value in infinite if np.isneginf(dtypes.widen(value.array())).any())
    masked = reachable(masks, edges(filter(_carries_a_mask, nodes)))

    def add_probe(graph: Graph) -> None:
        totals, probed = [], dict.fromkeys(graph.outputs, True)  # whether a -inf may be a mask
        for node in graph.nodes:
            for region in node.regions:
                add_probe(region)
            if node.op in ("if", "call"):
                totals.append(Value("float32", (), producer=node))
                node.outputs.append(totals[-1])
            if not _propagates_infinity(node) or any(value in masked for value in node.outputs):
                ignores_it = node.has(Trait.EXPONENTIAL | Trait.SOFTMAX) or "max" in node.op
                drops_it = ignores_it or _carries_a_mask(node)
                probed |= {value: drops_it and probed.get(value, True) for value in node.inputs}
        with Builder() as builder:
            builder.nodes += graph.nodes
            for value in (value for value in probed if value in suspects and 0 not in value.shape):
                is_masked = value in masked and probed[value]
                totals.append(_total(op.where(value < 0, 0, value) if is_masked else value))
            graph.outputs.append(functools.reduce(op.add, totals, constant(0, "float32")))
        graph.nodes, graph.output_layout = builder.nodes, (None,) * len(graph.outputs)

    for graph in program.functions.values():
        graph.carried = None
        add_probe(graph)
    return legalize(name_values(replace(program, output_names=[*final.output_names, "probe"])))


def _carries_a_mask(node: Node) -> bool:
    return _propagates_infinity(node) and (node.kind == "move" or node.op in ("cast", "add"))


def require_no_overflow(
    outcome: Outcome, inputs: Sequence[np.ndarray], got: Sequence[np.ndarray]
) -> None:
    """Raise if an overflow is why a number is not finite, and not the feeds or the model."""
    program, storage, names = outcome.reference, outcome.narrowed.storage(), unproved(outcome)
    remedy = f"add these feeds to {option_text('samples=')}"
    if outcome.options.precision != "float16":
        remedy += f", or leave out {option_text('unproven', 'float16')}"

    def overflow(tensor: str) -> Error:
        return Error(f"{tensor} overflows on these feeds; {remedy}", "samples")

    def refuse(value: Value, loss: str) -> None:
        if loss == "overflow":
            raise overflow(f"the float16 tensor {value.name!r}")

    stored = {value: "float16" for value in program.values() if value.name in names}
    wanted = within_limits(reference_of(outcome), stored, True, refuse, storage.scales).run(inputs)
    for name, array, want in zip(program.output_names, got, wanted):
        if dtypes.is_float(want.dtype) and relative_error(array, want) > _PLAINLY_WRONG:
            raise overflow(f"a float16 tensor on the way to {name!r}")
