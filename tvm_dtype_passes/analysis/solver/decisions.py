"""Says what became of each tensor, and why, in the words of a report."""

from ...graph.casts import is_copy
from ...graph.program import Node, Value
from ..intervals import ANYTHING
from .problem import Decision, Held
from .state import State
from .verdicts import Finding


def decisions_of(state: State) -> dict[Value, Decision]:
    """Decide on each tensor: narrow if it is stored so, or if narrow ops take it and may."""
    solution = state.solution
    taken: dict[Value, Held] = {}
    obstacles: dict[Value, str] = {}
    for node, step in reversed(solution.steps.items()):
        is_copied = not step.is_narrow and is_copy(node) and node.output in taken
        for at, held in step.operands.items() if step.is_narrow or is_copied else ():
            taken[node.inputs[at]] = taken[node.output] if is_copied else held
        facts = state.facts.get(node.output) if node.kind == "product" else None
        if facts and facts.weighting and facts.weighting.obstacle and not step.is_narrow:
            obstacles[node.inputs[0]] = facts.weighting.obstacle
    for (key, at), held in solution.slots.items():
        if state.is_narrow(held) and not isinstance(key, Node):
            graph = state.problem.program.functions[key] if isinstance(key, str) else key
            taken[graph.outputs[at]] = held

    def narrow_form(value: Value) -> Held | None:
        if state.is_narrow(stored := solution.held.get(value)):
            return stored
        if value not in taken or value in state.boundary or (value.is_known and stored):
            return None
        is_scaled = stored and stored.scale and taken[value].scale
        return taken[value] if value not in state.wide or is_scaled else None

    def decide(value: Value) -> Decision:
        facts, window = state.facts.get(value), state.windows.get(value)
        interval = (facts.observed or facts.bound) if facts else ANYTHING
        if (held := narrow_form(value)) is None:
            verdict, reason = state.wide.get(value) or _why_wide(value, state)
            reason = obstacles.get(value, reason) if verdict == "unproven" else reason
            return Decision("float32", verdict, reason, interval)
        if window and held.exponent > window.high and not held.scale:
            solution.strained.append(value)
        found = _why_narrow(value, held, state)
        return Decision(state.target.name, *found, interval, 2.0**held.exponent, bool(held.scale))

    return {value: decide(value) for value in state.floats}


def _why_wide(value: Value, state: State) -> Finding:
    """Give the reason for a tensor that could be narrow by itself."""
    if value in state.boundary:
        return Finding("kept", "an input keeps its dtype")
    if state.target.has_full_range:
        return Finding("guarded", "neither a weight nor the operand of a product")
    if not state.windows[value].admits(0):
        is_proved = state.facts[value].observed is None or value.is_known
        reason = "it needs a power of two, which its users cannot take"
        return Finding("proved" if is_proved else "observed", reason)
    return Finding("kept", "only float32 ops and outputs take it")


def _why_narrow(value: Value, held: Held, state: State) -> Finding:
    window, facts = state.windows.get(value), state.facts.get(value)
    if held.factors:
        return Finding("proved", "a weight, stored under a power of two for each row or column")
    if held.scale:
        return Finding("proved", f"it fits under the run-time scale of {held.scale.source.name!r}")
    if value in state.assumed:
        return Finding("assumed", "no sample reaches it")
    if window is None or facts is None or held.exponent >= window.proved:
        reason = "a constant that fits" if value.is_known else "it fits on every input"
        return Finding("proved", reason)
    peak = facts.observed.peak if facts.observed else 0
    if value.is_known or not peak:
        return Finding("observed", "it is zero, or only a limit, on the samples")
    spare = state.target.largest * 2.0**held.exponent / peak
    return Finding("observed", f"it fits on the samples, with {spare:.3g} times to spare")
