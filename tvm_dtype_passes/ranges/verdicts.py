"""For each bfloat16 tensor: float16 or float32, and why."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from .. import dtypes
from ..garbage import uncollected
from ..graph.casts import uncast
from ..graph.graph import Program, Value
from ..ops.intervals import ZERO, Interval
from ..ops.signatures import signature
from . import hazards
from .calibration import Observations
from .magnitudes import FLOAT16_MAX, FLOAT16_NORMAL, imprecise_share, measure
from .propagation import propagate

HEADROOM = 4  # how far an input may take a tensor beyond what the samples showed
# Rare tokens give a residual stream far larger outliers: in flan-t5-small, 50 times the usual.
RESIDUAL_HEADROOM = 64
_MASK = 1e8  # no activation, but the stand-in for infinity that an attention mask holds


class Decision(NamedTuple):
    dtype: str
    verdict: str  # "proved", "observed", "guarded", "assumed" or "kept"
    reason: str
    range: Interval


@uncollected()
def decide(
    program: Program,
    input_ranges: Mapping[Value, Interval],
    seen: Observations | None,
    unproven: str,
    kept: Collection[Value],
) -> dict[Value, Decision]:
    judge = _Judge(program, input_ranges, seen, unproven, kept)
    return {value: judge.decide(value) for value in program.values() if value.dtype == "bfloat16"}


class _Judge:
    def __init__(
        self,
        program: Program,
        input_ranges: Mapping[Value, Interval],
        seen: Observations | None,
        unproven: str,
        kept: Collection[Value],
    ) -> None:
        self.seen, self.unproven, self.kept = seen or Observations(), unproven, kept
        self.bounds = propagate(program, input_ranges)
        self.sensitive = hazards.sensitive(program, self.bounds)
        constants = [
            v for v in program.values() if v.constant is not None and v.dtype in dtypes.FLOATS
        ]
        self.extents = {value: self._finite_extent(value) for value in constants}
        huge = [value for value in constants if self.extents[value].peak > FLOAT16_MAX]
        self.tiny = {value for value in constants if self._is_tiny(value, sampled=bool(seen))}
        casts = (node for node in program.walk() if node.op == "cast")
        counters = [node.inputs[0] for node in casts if node.inputs[0].dtype in dtypes.INTEGERS]

        def carries_overflow(_: Value, result: Value) -> bool:
            # Samples say enough of a product, and its weights should stay narrow.
            judged = seen and result.producer and signature(result.producer.op).kind == "product"
            return not (self._fits(result) or judged)

        def carries_underflow(source: Value, result: Value) -> bool:
            if source in self.sensitive and (result in self.sensitive or not self._fits(result)):
                return result in self.sensitive or carries_overflow(source, result)
            adds = result.producer and result.producer.op in ("add", "subtract", "bias_add")
            return not (seen or adds or self._fits(result))

        self.guarded = {
            value: f"{cause} {source.name!r}"
            for cause, sources, carries in [
                ("follows from the tiny constant", self.tiny, carries_underflow),
                ("follows from the integers of", counters, carries_overflow),
                ("follows from the huge constant", huge, carries_overflow),
            ]
            for value, source in hazards.downstream(program, sources, carries).items()
        }
        large_sums = [
            value
            for value in hazards.residual_sums(program).difference(self.guarded)
            if self.seen.ranges.get(value, ZERO).peak * RESIDUAL_HEADROOM > FLOAT16_MAX
        ]
        for value in hazards.terms_of(program, large_sums):
            self.guarded.setdefault(value, "part of a large residual sum, where outliers gather")
        for value in hazards.sensitive(program, self.bounds, signed=False):
            self.guarded.setdefault(value, "its underflow could overflow a later op")
        for value in hazards.reachable_overflows(program, self.bounds, input_ranges):
            self.guarded.setdefault(value, "the inputs' ranges let it pass float16's limit")

        # These need float32's precision, even where they fit.
        self.precise = {
            **dict.fromkeys(
                hazards.masked_scores(program, self.bounds), "scores with a mask added"
            ),
            **dict.fromkeys(
                hazards.compared_with_themselves(program), "compared with its own part"
            ),
        }

    def _finite_extent(self, value: Value) -> Interval:
        assert value.constant is not None
        is_finite = self.bounds[value].peak < float("inf")
        return self.bounds[value] if is_finite else measure(value.constant).finite

    def _is_tiny(self, value: Value, sampled: bool) -> bool:
        assert value.constant is not None
        if 0 < self.extents[value].peak < FLOAT16_NORMAL:
            return True
        if sampled and not (value in self.sensitive and value.rank < 2):
            return False  # samples show whether its small elements matter
        return imprecise_share(value.constant) > (0 if value in self.sensitive else 0.5)

    def _fits(self, value: Value) -> bool:
        return self.bounds[value].peak <= FLOAT16_MAX

    def decide(self, value: Value) -> Decision:
        bound, observed = self.extents.get(value, self.bounds[value]), self.seen.ranges.get(value)
        known = observed or bound
        if value in self.kept:
            return Decision("float32", "kept", "keep_float32 matches it", known)
        if value.constant is not None and bound.peak > FLOAT16_MAX:
            return Decision("float32", "proved", "a constant past float16's limit", bound)
        if uncast(value).dtype == "float16":
            return Decision("float16", "proved", "it was float16 before", bound)
        if value in self.tiny or 0 < bound.peak < FLOAT16_NORMAL:
            return Decision("float32", "proved", "too small for float16", bound)
        if value in self.seen.tiny:
            return Decision("float32", "observed", "too small for float16", known)
        if value in self.seen.harmful:
            return Decision(
                "float32", "observed", "its small elements matter to the outputs", known
            )
        if value.constant is not None:
            return Decision("float16", "proved", "a constant that fits", bound)
        if value in self.precise:
            return Decision("float32", "guarded", self.precise[value], known)
        if self._fits(value) and value not in self.sensitive:
            return Decision("float16", "proved", "it fits on every input", known)
        is_masked = value in self.guarded and known.peak > _MASK
        if observed and observed.peak * HEADROOM > FLOAT16_MAX and not is_masked:
            where = "past" if observed.peak > FLOAT16_MAX else "too near"
            return Decision("float32", "observed", f"{where} float16's limit on the samples", known)
        if value in self.guarded:
            return Decision("float32", "guarded", self.guarded[value], known)
        if observed and self.unproven == "float16":
            return Decision("float16", "observed", "it fits on the samples, with headroom", known)
        doubt = "its underflow could overflow a later op" if self._fits(value) else "no bound fits"
        return Decision(self.unproven, "assumed", doubt, known)
