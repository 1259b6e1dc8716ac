"""The one planner: it gathers the evidence, asks the solver, and measures what its answer does."""

import contextlib
import fnmatch
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from ..analysis import budget
from ..analysis.caches import aliases, find_caches
from ..analysis.calibration import Observations, calibrate
from ..analysis.facts import analyse
from ..analysis.intervals import Interval
from ..analysis.propagation import as_rounded
from ..analysis.seeded_feeds import is_quick_to_run, seeded_feeds
from ..analysis.solver.assign import solve
from ..analysis.solver.problem import WIDE, Mode, Problem, Solution, Support
from ..analysis.trials import Trials
from ..errors import Error, listing, option_text
from ..formats import Narrowing
from ..graph import dims
from ..graph.casts import op_of
from ..graph.program import NARROWED, PRECISION, Program, Value
from ..graph.spilling import collect_if_spilled
from .applying import plan_for
from .fixed_slots import slots_of
from .options import Options
from .samples import inputs_by_entry
from .subject import Subject

BUDGET_ON_SAMPLES, BUDGET_ON_A_SEEDED_FEED = 0.01, 0.05  # for a float32 source, by default


class Planner:
    """Plans one model.

    fixed: the inputs and outputs of the subject that keep their dtypes.
    measures: whether the caller wants the error on the samples, even without a budget.
    """

    def __init__(
        self,
        subject: Subject,
        options: Options,
        narrowing: Narrowing,
        fixed: Mapping[Hashable, str],
        measures: bool,
    ) -> None:
        self.subject, self.options, self.narrowing = subject, options, narrowing
        self.mode, meaning = options.mode, subject.meaning
        self.ranges = ranges_by_value(meaning, options.ranges)
        reason = f"{option_text('keep_float32')} matches it"
        self.kept = dict.fromkeys(_matching(meaning, options.patterns), reason)
        self.budget = options.max_error or self._default_budget()
        is_measured = options.samples is not None and (measures or self.budget)
        self.trials = Trials() if is_measured else None
        self.seen = observed(subject, options, narrowing, self.trials)
        self.counts = self.seen.counts if self.seen else self._run_a_seeded_feed()
        self._constants: dict[Any, Value] = {}  # that any of its plans has converted
        self.problem = self._problem(self.mode, fixed)
        self._fixed = fixed

    def _default_budget(self) -> float | None:
        is_float32 = any(value.dtype == "float32" for value in self.subject.meaning.values())
        if self.options.precision != "mixed" or not is_float32:
            return None
        return BUDGET_ON_A_SEEDED_FEED if self.options.samples is None else BUDGET_ON_SAMPLES

    def _run_a_seeded_feed(self) -> dict[Value, int]:
        """Let a random feed stand in for samples in the measurement, and nowhere else."""
        program, trials = self.subject.meaning, Trials()
        if self.budget and is_quick_to_run(program):
            caches = {value for cache in find_caches(program) for value in cache.read}
            with contextlib.suppress(Error):  # random numbers may make no sense to the model
                draw = functools.partial(seeded_feeds, ranges=self.options.ranges, caches=caches)
                inputs = {x: list(draw(program.only(x)).values()) for x in program.entries}
                interpreter = self.subject.interpreter(self.narrowing.unrounded)
                counts = calibrate(interpreter, [inputs], lambda sample: sample, trials).counts
                self.trials = trials
                return counts
        return {}

    def _problem(self, mode: Mode, fixed: Mapping[Hashable, str]) -> Problem:
        subject, program, fixed = self.subject, self.subject.program, dict(fixed)
        kept = {own for slot in fixed if isinstance(slot, Value) for own in subject.values_of(slot)}
        seen, trusts = self.seen or Observations(), mode is not Mode.PROVED
        facts, caches = analyse(subject.meaning, self.ranges, self.narrowing, seen, trusts, kept)
        slots = slots_of(program)
        slot_of = {own: value for value in slots.values() for own in subject.values_of(value)}
        pairs = [*aliases(subject.meaning), *((c.read[0], v) for c in caches for v in c.written)]
        same = [(slot_of.get(a, a), slot_of.get(b, b)) for a, b in pairs]
        cached = {slot_of.get(value) for cache in caches for value in (*cache.read, *cache.written)}
        if mode is not Mode.NARROW_ONLY and "float32" in self.narrowing.sources:
            wide = (slot for slot, v in slots.items() if v.dtype == "float32" and v not in cached)
            fixed |= dict.fromkeys(wide, "float32")
        own, support = subject.facts(facts, mode), subject.support(mode)
        return Problem(program, own, self.narrowing, mode, support, {}, fixed, same)

    def choose(self, widened: Mapping[Value, str] = {}) -> Solution:
        """Solve, with the `widened` values of the subject's meaning kept in float32."""
        reasons, values = {**widened, **self.kept}, self.subject.program.values()
        pairs = ((value, own) for value in values for own in self.subject.values_of(value))
        kept = {value: reasons[own] for value, own in pairs if own in reasons} if reasons else {}
        return solve(self.problem._replace(kept=kept))

    def for_another_target(self, solution: Solution, support: Support) -> Solution:
        """Solve again, with the same boundary and the same stored weights."""
        stored = {value: held for value, held in solution.held.items() if value.is_known}
        return solve(solution.problem._replace(support=support, stored=stored))

    def build(self, solution: Solution) -> Program:
        collect_if_spilled(self.subject.program)
        plan, program = plan_for(solution, self._constants), self.subject.program
        notes = {PRECISION: self.options.precision} if self.options.precision else {}
        notes |= {NARROWED: "1"} if _only_roundable_products_have_narrow_weights(solution) else {}
        for entry in program.entries:
            plan.attributes.setdefault(entry, {}).update(notes)
        return plan.rebuild(program)

    def within_budget(self, finish: Callable[[Program], Program]) -> tuple[Solution, float | None]:
        """Solve within the budget, if there is one. Gives the error too, where that is measured.

        finish: gives a planned program the outputs that the user asked for.
        """
        first, trials, is_required = self.choose(), self.trials, self.options.max_error is not None
        if trials is None or self.mode is Mode.NARROW_ONLY:
            return first, None

        @functools.cache
        def measured(widened: tuple[tuple[Value, str], ...]) -> float:
            solution = self.choose(dict(widened)) if widened else first
            result = self.subject.after(finish(self.build(solution)))
            try:
                return trials.error_as_stated(result.interpreter(), with_integers=is_required)
            except Error:  # an infinity became an index
                return math.inf

        def error_of(widened: budget.Widened) -> float:
            return measured(tuple(widened.items()))

        if self.budget is None:
            return first, error_of({})
        meaning, bits = self.subject.meaning, self.narrowing.target.bits
        wide = self.subject.interpreter(self.narrowing.unrounded)

        def harm_of(values: set[Value]) -> float:
            return trials.error_of(budget.rounding(wide, values, bits), is_required)

        rounded = (own for value in _rounded(first) for own in self.subject.values_of(value))
        sizes = {v: dims.size(v.shape) if v.is_known else self.counts.get(v, 0) for v in rounded}
        try:
            widened, error = budget.widened_for(self.budget, meaning, sizes, harm_of, error_of)
        except Error:  # not even float32 meets it
            if is_required:
                raise
            return first, error_of({})
        return self.choose(widened) if widened else first, error

    def narrowable(self, solution: Solution) -> int | None:
        """How many more tensors `unproven="float16"` would narrow, if samples show that."""
        if not (self.seen and self.mode is Mode.PROVED) or self.narrowing.target.has_full_range:
            return None
        problem = self._problem(Mode.SAMPLED, self._fixed)._replace(kept=solution.problem.kept)
        trusting = solve(problem).decisions
        wide = (v for v, found in solution.decisions.items() if found.dtype == "float32")
        return sum(trusting[value].dtype != "float32" for value in wide)


def _only_roundable_products_have_narrow_weights(solution: Solution) -> bool:
    """Whether our kernels can tell by its weight if a product may round its operands."""
    problem = solution.problem
    for node in (node for node in problem.program.walk() if node.kind == "product"):
        if node not in solution.steps and any(value.dtype == "float32" for value in node.inputs):
            return False
        weights = (v for v in node.inputs if v in solution.held and v in problem.facts)
        is_narrow = (solution.held[v] != WIDE for v in weights if problem.facts[v].is_constant)
        if node in solution.exact_products and any(is_narrow):
            return False
    return any(node.kind == "product" for node in solution.steps)


def _rounded(solution: Solution) -> list[Value]:
    steps, decisions = solution.steps, solution.decisions
    narrow = (node for node, step in steps.items() if node.kind == "product" and step.is_narrow)
    operands = {value for node in narrow for value in node.inputs}
    return [v for v, found in decisions.items() if found.dtype != "float32" or v in operands]


def observed(
    subject: Subject, options: Options, narrowing: Narrowing, trials: Trials | None = None
) -> Observations | None:
    """Run the samples, if there are any."""
    if options.samples is None:
        return None
    program = subject.meaning
    as_inputs = functools.partial(inputs_by_entry, program, stated_ranges(program, options))
    return calibrate(subject.interpreter(narrowing.unrounded), options.samples, as_inputs, trials)


def stated_ranges(program: Program, options: Options) -> dict[str, Interval]:
    return {value.name: x for value, x in ranges_by_value(program, options.ranges).items()}


def ranges_by_value(program: Program, ranges: Mapping[str, Interval]) -> dict[Value, Interval]:
    fed = [value for value in program.inputs() if not value.load]
    inputs = dict.fromkeys(value.name for value in fed)
    if unknown := [name for name in ranges if name not in inputs]:
        problem = f"there is no input {listing(unknown)}; the inputs are {listing(inputs)}"
        raise Error(f"{option_text('input_ranges')}: {problem}", "input_ranges")
    return {
        value: as_rounded(interval) if value.is_float else interval
        for value in fed
        if (interval := ranges.get(value.name))
    }


def _matching(program: Program, patterns: Iterable[str]) -> set[Value]:
    names = [(v, x) for v in (program.values() if patterns else ()) for x in (v.name, op_of(v))]
    found = set()
    for pattern in patterns:
        matches = {v for v, x in names if x == pattern or fnmatch.fnmatchcase(x, pattern)}
        if not matches:
            ops = listing(sorted({node.op for node in program.walk()}), most=60)
            problem = f"{pattern!r} matches no tensor and no op; the ops are {ops}"
            raise Error(f"{option_text('keep_float32')}: {problem}", "keep_float32")
        found |= matches
    return found
