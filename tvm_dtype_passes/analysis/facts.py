"""Gathers what is known of each float tensor, which is all that the solver goes by."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..formats import Narrowing
from ..gc_pause import gc_paused
from ..graph.program import Node, Program, Value
from .caches import Cache, find_caches
from .calibration import Observations
from .intervals import ZERO, Interval, hull
from .magnitudes import measure
from .outliers import scale_obstacles
from .patterns import Pattern, collapsed, find_patterns
from .propagation import Propagation
from .relations import Relations
from .sensitivity import Need, needs_of
from .typical_sizes import NOMINAL, Sizes
from .underflow import Tolerance, tolerances

_MOST_ROUNDS = 3  # in which the bounds of the caches must settle


class Weighting(NamedTuple):
    """What a product with constant weights does to its first operand.

    gain: gives the most by which the result can exceed that operand.
    obstacle: why the operand may have no run-time scale, if there is a reason.
    """

    gain: Callable[[], float]
    obstacle: str


class Facts(NamedTuple):
    """What is known of one tensor.

    bound: holds on every input. A constant's leaves out its infinities, which any float has.
    observed: its range on the samples, if one reached it.
    size: the nominal size of its largest channel.
    need: why it stays float32 even where it fits.
    pattern: the written-out norm or activation that it is a step of.
    weighting: of the product that gives it.
    """

    bound: Interval
    tolerance: Tolerance
    observed: Interval | None = None
    size: float = 1
    is_constant: bool = False
    is_synthetic: bool = False
    need: Need | None = None
    pattern: Pattern | None = None
    weighting: Weighting | None = None


@gc_paused()
def analyse(
    program: Program,
    ranges: Mapping[Value, Interval],
    narrowing: Narrowing,
    observed: Observations,
    trusts_samples: bool,
    kept: Collection[Value] = (),
) -> tuple[dict[Value, Facts], list[Cache]]:
    """Find each tensor's facts, and the caches that fit if they hold what the model gave.

    kept: the inputs that keep their dtypes, and so are taken for no caches.
    """
    patterns = find_patterns(program)
    view, hidden = collapsed(program, patterns)
    propagation = Propagation(program, narrowing, patterns)
    caches = [c for c in find_caches(program) if not any(v in kept or v in ranges for v in c.read)]
    bounds, caches = _with_caches(propagation, ranges, caches)
    bounds |= {v: measure(v.array()).extent for v in view.values() if v not in bounds}
    typical = observed.typical if trusts_samples else {}
    sizes = Sizes(view, bounds, propagation.relations, ranges, caches, typical)
    allowed = tolerances(view, sizes, narrowing.target)
    needs = needs_of(view, sizes, narrowing, trusts_samples)
    obstacles = scale_obstacles(view, sizes)
    weightings = {
        node.output: Weighting(
            functools.partial(_gain, sizes.relations, node, bounds[node.inputs[0]].low < 0),
            obstacles.get(node, ""),
        )
        for node in sizes.column_lengths
    }

    def facts_of(value: Value) -> Facts:
        bound, seen = bounds[value], observed.ranges.get(value)
        is_constant = value in sizes.constants
        if value.is_known and bound.peak == math.inf:
            bound = hull(measure(value.array()).finite, ZERO)
        if pattern := hidden.get(value):
            size = bound.peak if is_constant else observed.typical.get(value, 1)
            tolerance = Tolerance(*[size * narrowing.target.negligible] * 2)
            need = Need(f"a step of {pattern.described}") if pattern.norm else None
            return Facts(bound, tolerance, seen, size, is_constant, need=need, pattern=pattern)
        size = bound.peak if is_constant else float(sizes[value][NOMINAL].max())
        found = is_constant, value in sizes.synthetic, needs.get(value), None, weightings.get(value)
        return Facts(bound, allowed[value], seen, size, *found)

    floats = (value for value in program.values() if value.is_float)
    return {value: facts_of(value) for value in floats}, caches


def _with_caches(
    propagation: Propagation, ranges: Mapping[Value, Interval], caches: list[Cache]
) -> tuple[dict[Value, Interval], list[Cache]]:
    """Bound by induction: if each cache is within its bound, so is what the model adds to it."""
    largest, rounds = propagation.narrowing.target.largest, 0
    assumed: dict[Value, Interval] = {}
    while True:
        given = {value: assumed.get(value, ZERO) for cache in caches for value in cache.read}
        bounds = propagation.bounds({**given, **ranges})
        found = {cache.read[0]: hull(ZERO, *(bounds[v] for v in cache.written)) for cache in caches}
        unsettled = {value for value, x in found.items() if hull(x, given[value]) != given[value]}
        if not unsettled:
            return bounds, caches
        rounds += 1
        failed = {value for value, bound in found.items() if bound.peak > largest}
        failed |= unsettled if rounds >= _MOST_ROUNDS else set()
        caches = [cache for cache in caches if cache.read[0] not in failed]
        assumed = {value: found[cache.read[0]] for cache in caches for value in cache.read}


def _gain(relations: Relations, product: Node, is_signed: bool) -> float:
    above, below = relations.column_sums(product, 1)
    return float((above - below if is_signed else np.maximum(above, -below)).max(initial=0))


def merged(parts: Sequence[Facts]) -> Facts:
    """Combine the facts of several tensors, for one that stands for them all."""
    if len(parts) == 1:
        return parts[0]
    observed = [part.observed for part in parts if part.observed]
    needs = sorted((part.need for part in parts if part.need), key=lambda need: not need.is_exact)
    return Facts(
        hull(*(part.bound for part in parts)),
        Tolerance(*map(min, zip(*(part.tolerance for part in parts)))),
        hull(*observed) if observed else None,
        max(part.size for part in parts),
        all(part.is_constant for part in parts),
        all(part.is_synthetic for part in parts),
        needs[0] if needs else None,
        parts[0].pattern,
        next((part.weighting for part in parts if part.weighting), None),
    )
