"""Holds a compiled model against its source, as NumPy and the source's own runtime compute it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import dtypes
from ..analysis.simulation import Storage
from ..analysis.solver.problem import Mode
from ..backends.opaque import OpaqueRunner, is_opaque
from ..errors import bad_option, option_text
from ..formats import FORMATS
from ..graph.casts import op_of
from ..graph.program import Role, Value, reachable
from ..graph.signatures import Trait
from ..passes.pipeline import Outcome
from ..reference.interpreter import Interpreter
from .comparison import Comparison, Expectation
from .divergence import Divergence, by_dtype, first_loss
from .hard_failures import Arrays, hard_failures
from .noise import noisy_runs
from .overflows import reference_of
from .result import Check
from .source_runtimes import RuntimeResult, run_in_source_runtimes

_FEWEST_RUNS = 4  # with noise, so that the tolerance that is shown means something
_REPORT = "That is a fault of this package: please report it"


def check(
    outcome: Outcome, inputs: Arrays, fed: Arrays, got: Arrays, rtol: Any, atol: Any
) -> Check:
    """Judge what the model `got` from the arrays that it was `fed`. `inputs` are unrounded."""
    for name, tolerance in ("rtol", rtol), ("atol", atol):
        is_number = isinstance(tolerance, int | float | np.number)
        if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
            raise bad_option(name, f"must be a finite number and not negative, not {tolerance!r}")
    return Trial(outcome, inputs, fed, rtol, atol).judge(got)


def _storage(outcome: Outcome) -> Storage:
    """Find each tensor's dtype. An output that keeps bfloat16 rounds more than its plan says."""
    storage = outcome.narrowed.storage()
    pairs = zip(outcome.reference.main.outputs, outcome.final.main.outputs)
    coarser = {
        old.name: new.dtype
        for old, new in pairs
        if new.dtype in FORMATS and FORMATS[new.dtype].bits < FORMATS[storage.dtype_of(old)].bits
    }
    return storage._replace(dtypes={**storage.dtypes, **coarser})


class Trial:
    """What a model should give on one set of feeds."""

    def __init__(
        self, outcome: Outcome, inputs: Arrays, fed: Arrays, rtol: float | None, atol: float | None
    ) -> None:
        self.outcome, self.inputs, self.fed = outcome, inputs, fed
        self.program, self.storage = outcome.reference, _storage(outcome)
        self.reference = reference_of(outcome)
        steps: list[Value] = []
        self.want = replace(self.reference, observe=lambda v, _: steps.append(v)).run(inputs)
        self.noise, self.runs = noisy_runs(self.reference, inputs, self.storage, len(steps)), 0
        self.is_measured = rtol is None
        self.expected = self._expectations(rtol, atol)

    def _expectations(self, rtol: float | None, atol: float | None) -> list[Expectation]:
        narrow = (v for v in self.program.values() if self.storage.dtype_of(v) == "float16")
        after_float16 = reachable(narrow, self.program.flows())
        positions = (node.outputs[-1] for node in self.program.walk() if node.has(Trait.POSITION))
        whole = (step for step in self.program.flows() if not dtypes.is_float(step[1].dtype))
        after_positions = reachable(positions, whole)
        keeps_columns = self.outcome.options.mode is Mode.PROVED
        return [
            Expectation(
                want, rtol, atol, value in after_float16, value in after_positions, keeps_columns
            )
            for value, want in zip(self.program.main.outputs, self.want)
        ]

    @functools.cached_property
    def stated(self) -> Arrays:
        """The outputs with every rounding that the module states, as another target gives them."""
        final = self.outcome.stated()
        arrays = [dtypes.convert(x, value.dtype) for x, value in zip(self.fed, final.main.fed)]
        return Interpreter(final, OpaqueRunner(final), rounded=True).run(arrays)

    def judge(self, got: Arrays) -> Check:
        is_lean = self.outcome.narrowed.for_our_kernels  # our kernels skip some of the rounding
        results = [got, self.stated] if is_lean else [got]
        asked, source = self._ask_runtimes(results)
        self._measure(results, source)
        found = self._compare(results, source)
        wrong = [at for at, comparison in enumerate(found) if not comparison.ok]
        divergence = self._explain(wrong[0], got, source) if wrong else None
        refused = hard_failures(self.reference, self.storage, self.inputs, self.want, results[-1])
        for at, failure in refused.items():
            found[at], divergence = found[at]._replace(ok=False), divergence or failure
        ran = dict.fromkeys(answer.runtime for answer in asked if not answer.failure)
        opaque = (node for node in self.program.walk() if is_opaque(node))
        return Check(
            dict(zip(self.program.output_names, found)),
            divergence,
            ("NumPy", *ran),
            {answer.runtime: answer.failure for answer in asked if answer.runtime not in ran},
            tuple({node.attrs.get("kernel", node.op): None for node in opaque}),
        )

    def _compare(self, results: list[Arrays], source: Sequence[Any]) -> list[Comparison]:
        """Compare each output, and keep the worst of what the results have for it."""
        return [
            max((expected.compare(x, theirs) for x in arrays), key=lambda c: (not c.ok, c.error))
            for expected, theirs, *arrays in zip(self.expected, source, *results)
        ]

    def _ask_runtimes(self, results: list[Arrays]) -> tuple[list[RuntimeResult], Sequence[Any]]:
        """Ask until one agrees with us. Returns all answers, and the outputs to go by."""
        asked = []
        for answer in run_in_source_runtimes(self.outcome, self.reference, self.inputs):
            asked.append(answer)
            # Where we are wrong by our own interpreter too, another runtime changes nothing.
            if answer.outputs and (
                self._measure(results, answer.outputs) or self._are_right(self.want, answer.outputs)
            ):
                return asked, answer.outputs
        return asked, next((x.outputs for x in asked if x.outputs), [None] * len(self.want))

    def _measure(self, results: list[Arrays], source: Sequence[Any]) -> bool:
        """Whether the results are right. A run with noise can only widen the tolerances, so the
        runs that are left once they are right would not change the answer."""
        while self.is_measured:
            is_settled = self.runs >= _FEWEST_RUNS and self._is_settled(results, source)
            if is_settled or (noisy := next(self.noise, None)) is None:
                break
            self.runs += 1
            for expected, array in zip(self.expected, noisy):
                expected.allow_for(array)
        return all(self._are_right(outputs, source) for outputs in results)

    def _is_settled(self, results: list[Arrays], source: Sequence[Any]) -> bool:
        """Whether all is right, or something is so wrong that no tolerance would cover it."""
        verdicts = self._compare(results, source)
        is_lost = any(not verdict.ok and verdict.error == math.inf for verdict in verdicts)
        return is_lost or all(verdict.ok for verdict in verdicts)

    def _are_right(self, outputs: Arrays, source: Sequence[Any]) -> bool:
        return all(map(Expectation.is_met_by, self.expected, outputs, source))

    def _explain(self, at: int, got: Arrays, source: Sequence[Any]) -> Divergence:
        """Why an output is wrong. Each step of the way is run in NumPy, to find where."""
        value, name = self.program.main.outputs[at], self.program.output_names[at]
        expected = self.expected[at]

        def fault(finding: str) -> Divergence:
            return Divergence(name, op_of(value), "fault", f"{finding}. {_REPORT}")

        if not self.is_measured:  # the rounding that was intended may be more than was allowed
            self.is_measured, self.expected = True, self._expectations(None, None)
            results, expected = [got, self.stated], self.expected[at]
            self._measure(results, source)
            if all(expected.is_met_by(outputs[at], source[at]) for outputs in results):
                return by_dtype(value, "rounding", self.storage, self.program)
        if not expected.is_met_by(self.want[at], source[at]):
            return fault("The model means something else after its import than in its own runtime")
        if expected.is_met_by(self.stated[at]):
            return fault("The compiled code does not compute what the module states")

        error = expected.compare(self.stated[at], None).error

        def is_right(outputs: Arrays) -> bool:
            """Whether it is right or nearly, so that a tensor that does much harm is blamed."""
            found = expected.compare(outputs[at], None)
            return found.ok or found.error < error / 4

        if loss := first_loss(self.reference, self.inputs, self.storage, is_right):
            return by_dtype(*loss, self.storage, self.program)
        final = Interpreter(self.outcome.stated(), OpaqueRunner(self.outcome.stated()))
        means_the_same = is_right(final.run(self.fed))
        if means_the_same and (loss := first_loss(final, self.fed, Storage(), is_right)):
            finding = f"The passes let {loss[0].name!r} {loss[1]}"
            return self._by_runtime_scale(*loss) or fault(finding)
        return fault("The passes have changed what the model computes")

    def _by_runtime_scale(self, value: Value, cause: str) -> Divergence | None:
        """Blame a run-time scale, under which an element far below its row's largest is lost."""
        division = value.producer.inputs[0].producer if value.producer else None
        if division is None or division.role is not Role.RUNTIME_SCALE:
            return None
        operand = division.inputs[0]
        kept = option_text("keep_float32", [operand.name])
        remedy = f"It is rounded under a run-time scale: pass {kept}"
        return Divergence(operand.name, op_of(operand), cause, remedy)
