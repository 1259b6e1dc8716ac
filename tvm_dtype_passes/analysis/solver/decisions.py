"""Says what became of each tensor, and why, in the words of a report."""

from ...graph.casts import copied_operand
from ...graph.program import Node, Value
from ..intervals import ANYTHING
from .problem import Decision, Held, Problem, Solution
from .verdicts import Finding, Verdicts


def decisions_of(problem: Problem, verdicts: Verdicts, solution: Solution) -> dict[Value, Decision]:
    """A tensor is narrow if it is stored so, or if narrow ops take it and nothing forbids that."""
    target = problem.narrowing.target.name
    taken: dict[Value, Held] = {}
    obstacles: dict[Value, str] = {}
    for node, step in reversed(solution.steps.items()):
        for at, held in step.operands.items():
            is_copied = (
                not step.is_narrow
                and node.outputs
                and node.output in taken
                and copied_operand(node) is not None
            )
            if step.is_narrow or is_copied:
                taken[node.inputs[at]] = taken[node.output] if is_copied else held
        facts = problem.facts.get(node.output) if node.kind == "product" else None
        if facts and facts.weighting and facts.weighting.obstacle and not step.is_narrow:
            obstacles[node.inputs[0]] = facts.weighting.obstacle
    for (key, at), held in solution.slots.items():
        if held.dtype == target and not isinstance(key, Node):
            graph = problem.program.functions[key] if isinstance(key, str) else key
            taken[graph.outputs[at]] = held

    def decide(value: Value) -> Decision:
        facts, stored = problem.facts.get(value), solution.held.get(value)
        interval = (facts.observed or facts.bound) if facts else ANYTHING
        held = stored if stored and stored.dtype == target else None
        if (
            held is None
            and value in taken
            and value not in verdicts.boundary
            and not (value.is_known and stored)
        ):
            is_scaled = stored and stored.scale and taken[value].scale
            held = taken[value] if value not in verdicts.wide or is_scaled else None
        if held is None:
            verdict, reason = verdicts.wide.get(value) or _why_wide(value, verdicts)
            return Decision(
                "float32",
                verdict,
                obstacles.get(value, reason) if verdict == "unproven" else reason,
                interval,
            )
        if (
            value in verdicts.windows
            and held.exponent > verdicts.windows[value].high
            and not held.scale
        ):
            solution.strained.append(value)
        found = _why_narrow(value, held, verdicts)
        return Decision(target, *found, interval, 2.0**held.exponent, bool(held.scale))

    return {value: decide(value) for value in verdicts.floats}


def _why_wide(value: Value, verdicts: Verdicts) -> Finding:
    if value in verdicts.boundary:
        return Finding("kept", "an input keeps its dtype")
    if verdicts.target.has_full_range:
        return Finding("guarded", "neither a weight nor the operand of a product")
    if not verdicts.windows[value].admits(0):
        verdict = (
            "proved"
            if verdicts.problem.facts[value].observed is None or value.is_known
            else "observed"
        )
        return Finding(verdict, "it needs a scale, and its users need its true size")
    return Finding("kept", "only float32 ops and outputs take it")


def _why_narrow(value: Value, held: Held, verdicts: Verdicts) -> Finding:
    window, facts = verdicts.windows.get(value), verdicts.problem.facts.get(value)
    if held.factors:
        return Finding("proved", "a weight, stored under a power of two for each row or column")
    if held.scale:
        return Finding("proved", f"it fits under the run-time scale of {held.scale.source.name!r}")
    if value in verdicts.assumed:
        return Finding("assumed", "no sample reaches it")
    if window is None or facts is None or held.exponent >= window.proved:
        return Finding(
            "proved", "a constant that fits" if value.is_known else "it fits on every input"
        )
    peak = facts.observed.peak if facts.observed else 0
    if value.is_known or not peak:
        return Finding("observed", "it is zero, or only a limit, on the samples")
    spare = verdicts.target.largest * 2.0**held.exponent / peak
    return Finding("observed", f"it fits on the samples, with {spare:.3g} times to spare")
