"""Finds the fewest bytes that must be float32 for a plan to meet `max_error`.

The squared errors of separate roundings add up. So the tensors that round are split into groups,
the most harmful group first, by simulation. They are ranked by harm for each byte, and
a bisection over real plans finds how many of the first must be wide.
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import dtypes
from ..errors import Error, option_text
from ..formats import with_bits
from ..graph.program import Program, Value, reachable
from ..graph.signatures import Trait
from ..progress import counted
from ..reference.interpreter import Interpreter
from .patterns import collapsed, find_patterns

MOST_RUNS = 38  # of the samples. Calibration takes two more
_RANKING_RUNS = 24
Widened = dict[Value, str]  # each with its reason
Units = dict[Value, list[Value]]  # tensors with their copies, which are kept or rounded together


def rounding(interpreter: Interpreter, values: Collection[Value], bits: int) -> Interpreter:
    """Make an interpreter that rounds these values, and no others, to so many bits."""

    def rounded(value: Value, array: np.ndarray) -> np.ndarray:
        return with_bits(dtypes.widen(array), bits) if value in values else array

    return replace(interpreter, observe=rounded, read_constant=lambda v: rounded(v, v.array()))


def widened_for(
    budget: float,
    program: Program,
    sizes: Mapping[Value, int],
    harm_of: Callable[[set[Value]], float],
    error_of: Callable[[Widened], float],
) -> tuple[Widened, float]:
    """Find the tensors to keep float32, and the error that is left.

    sizes: of the tensors that the plan rounds.
    harm_of: the error if only some of them round.
    error_of: the error of the plan in which some are kept.
    """
    if (error := error_of({})) <= budget:
        return {}, error
    everything = dict.fromkeys(program.values(), f"{option_text('max_error')} allows no rounding")
    if not (least := error_of(everything)) <= budget:
        raise Error(
            f"{option_text('max_error', budget)} cannot be met: with every tensor in float32, and "
            "the inputs and outputs as they were asked for, the error on the samples is "
            f"{least:.2g}",
            "max_error",
        )
    with counted("Meeting the budget", MOST_RUNS - 2) as runs:
        units = _with_their_copies(program, sizes)
        shares = _shares(sizes)
        costs = {unit: sum(shares[value] for value in units[unit]) for unit in units}
        harms = _harms(units, error, harm_of, runs)
        ranked = sorted(units, key=lambda unit: -harms[unit] / costs[unit])

        def kept(chosen: Collection[Value]) -> Widened:
            reason = option_text("max_error") + ": its rounding would add an error of about {:.1g}"
            return {v: reason.format(math.sqrt(harms[u])) for u in chosen for v in units[u]}

        best, low, high = (everything, least), 0, len(ranked) + 1  # `low` fails, and `high` meets
        while high - low > 1 and next(runs, False):
            middle = (low + high) // 2
            if (error := error_of(kept(ranked[:middle]))) <= budget:
                best, high = (kept(ranked[:middle]), error), middle
            else:
                low = middle
        chosen = set(ranked[:high]) if high <= len(ranked) else set()
        for unit, _ in zip(sorted(chosen, key=ranked.index)[::-1], runs):  # the last may be enough
            if len(chosen) > 1 and (error := error_of(kept(chosen - {unit}))) <= budget:
                chosen.remove(unit)
                best = kept(chosen), error
    return best


def _shares(sizes: Mapping[Value, int]) -> dict[Value, float]:
    # Weights count as much as activations in all, since a sample says nothing of batch sizes.
    totals = {x: sum(n for v, n in sizes.items() if v.is_known == x) for x in (True, False)}
    return {value: max(size, 1) / max(totals[value.is_known], 1) for value, size in sizes.items()}


def _with_their_copies(program: Program, rounded: Collection[Value]) -> Units:
    """Group each tensor with its copies, which would round in its place, and with the steps of a
    written-out activation of it, which have one dtype."""
    copies = (node for node in program.walk() if node.has(Trait.EXACT) or node.op == "cast")
    steps = [(old, new) for n in copies for old in n.data or n.inputs for new in n.outputs]
    for step, pattern in collapsed(program, find_patterns(program))[1].items():
        steps += [(pattern.node.inputs[0], value) for value in (step, pattern.node.output)]
    steps = [step for step in steps if step[0] in rounded and step[1] in rounded]
    copied = {new for _, new in steps}
    units: Units = {value: [] for value in rounded if value not in copied}
    for value, unit in reachable(units, steps).items():
        units[unit].append(value)
    return units


def _harms(
    members: Units, error: float, harm_of: Callable[[set[Value]], float], runs: Iterator[Any]
) -> dict[Value, float]:
    """Estimate the squared error that each unit adds."""
    units = list(members)
    found: dict[Value, float] = {}
    pending: list[tuple[float, int, int]] = []

    def note(start: int, stop: int, squared: float) -> None:
        found.update(dict.fromkeys(units[start:stop], squared / max(stop - start, 1)))
        if stop - start > 1:
            heapq.heappush(pending, (-squared, start, stop))

    def measured(start: int, stop: int) -> float:
        next(runs)
        return min(harm_of({v for unit in units[start:stop] for v in members[unit]}), 1) ** 2

    note(0, len(units), min(error, 1) ** 2)
    left = _RANKING_RUNS
    while pending and left > 1:
        negated, start, stop = heapq.heappop(pending)
        middle, whole = (start + stop) // 2, -negated
        first = measured(start, middle)
        # Errors may also cancel, so the rest is measured too unless the first half explains all.
        is_explained = whole * 3 / 4 < first < whole * 4 / 3
        note(start, middle, first)
        second = max(whole - first, whole / 64) if is_explained else measured(middle, stop)
        note(middle, stop, second)
        left -= 1 if is_explained else 2
    return found
