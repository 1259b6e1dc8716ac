"""A compiled model: run it, check it, export it."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from . import dtypes, tvm_ir
from .backends import cpu
from .backends.opaque import OpaqueRunner
from .checking import overflows
from .checking.check import check
from .checking.result import Check
from .errors import Error, listing
from .feeds import Shortcut, arrange
from .graph.program import OBJECT, Program, Value
from .graph.spilling import spill
from .interrupts import interrupts_kept
from .lowering.symbolic_bf16 import widen_symbolic_bf16
from .passes.converted_weights import Conversions
from .passes.pipeline import Outcome
from .passes.weights import less_weights
from .reference.interpreter import Interpreter
from .reporting.report import report_of
from .tvm_ir.version import COMPILES_SYMBOLIC_BFLOAT16, to_tensor


class Model:
    """What `compile` returns. Threads may share it.

    report: what became float16, what stayed wide, and why.
    """

    def __init__(self, outcome: Outcome, target: Any) -> None:
        self.report = report_of(outcome)
        self._outcome, self._reference = outcome, outcome.reference
        self._conversions = Conversions(outcome.reference)
        final = outcome.final
        if objects := [v.name for v in final.main.inputs if v.dtype == OBJECT]:
            raise Error(f"{listing(objects)} is no tensor: use `pipeline`, and build with TVM")
        self._inputs = [Value(v.dtype, v.shape, v.name) for v in final.main.fed]
        self._outputs = {name: v.dtype for name, v in zip(final.output_names, final.main.outputs)}
        self._legalized = {v.name for v in outcome.reference.main.inputs if v.dtype == "bfloat16"}
        self._ranges = outcome.narrowed.ranges
        is_plain = not (self._ranges or self._conversions.notes)
        self._shortcut = Shortcut(self._inputs) if is_plain else None
        self._is_watched = bool(overflows.unproved(outcome))

        self._final = final = _compilable(final)
        spill(final)
        self._weights = {v: to_tensor(v.array()) for v in final.main.inputs if v.load}
        self._taken = final.main.inputs
        self._takes_feeds = [v.dtype for v in self._taken] == [v.dtype for v in self._inputs]
        built = overflows.with_probe(final) if self._is_watched else final
        self._library = cpu.build(built, target)

    @functools.cached_property
    @interrupts_kept()
    def module(self) -> Any:
        """The IRModule after the dtype passes and before lowering, with weights as constants."""
        return tvm_ir.write(_compilable(self._outcome.stated()))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name, in the model's order. Feeds are converted by value.

        If a float16 tensor that has no proof overflows, an `Error` names it.
        """
        arrays = self._arrange(feeds)
        outputs, is_suspect = self._run(arrays)
        if is_suspect:
            overflows.require_no_overflow(self._outcome, arrays, list(outputs.values()))
        return outputs

    @interrupts_kept()
    def check(
        self, feeds: Mapping[str, Any], *, rtol: float | None = None, atol: float | None = None
    ) -> Check:
        """Compare the outputs with the source's, from NumPy and from the source's own runtime.

        By default each element may be off by what the intended roundings do to it. With `rtol`,
        a float passes if `|got - want| <= atol + rtol * |want|`.
        """
        arrays = self._arrange(feeds)
        # What legalizing removed from the model, the reference does without too: the rounding of
        # inputs and of casts to bfloat16. What float16 adds to that is what we are looking for.
        given = arrange(self._inputs, less_weights(feeds, self._conversions), rounded=False)
        pairs = zip(self._reference.main.fed, self._inputs, arrays, given)
        exact = [array if old.dtype == new.dtype else raw for old, new, array, raw in pairs]
        return check(self._outcome, exact, arrays, list(self._run(arrays)[0].values()), rtol, atol)

    @interrupts_kept()
    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a library that stock TVM loads. This needs a C++ compiler."""
        library = self._library
        (cpu.build(self._final, library.target) if self._is_watched else library).export(path)

    def __copy__(self) -> "Model":
        return self

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a Model holds machine code, and can't be pickled or deep-copied: share it between "
            "threads, let a forked process inherit it, or write it with model.export(path)"
        )

    def __repr__(self) -> str:
        outputs = ", ".join(f"{name!r} ({dtype})" for name, dtype in self._outputs.items())
        return f"<Model {', '.join(map(repr, self._inputs))} -> {outputs}>"

    def _arrange(self, feeds: Mapping[str, Any]) -> list[np.ndarray]:
        if self._shortcut and (arrays := self._shortcut.arrays(feeds)):
            return arrays
        feeds = less_weights(feeds, self._conversions)
        return arrange(self._inputs, feeds, legalized=self._legalized, ranges=self._ranges)

    def _converted(self, arrays: Sequence[np.ndarray]) -> Sequence[Any]:
        """All that the library takes, weights too."""
        if self._takes_feeds:
            return arrays
        fed = iter(arrays)
        return [
            self._weights[value] if value.load else _as(next(fed), value.dtype)
            for value in self._taken
        ]

    def _run(self, arrays: Sequence[np.ndarray]) -> tuple[dict[str, np.ndarray], bool]:
        """The outputs, and whether a tensor may have overflowed."""
        try:
            results = self._library.run(self._converted(arrays))
        except Error as error:
            if cpu.REFUSAL in str(error):  # NumPy stops at the same node, and knows the numbers
                Interpreter(self._final, OpaqueRunner(self._final), rounded=True).run(arrays)
            raise
        outputs = dict(zip(self._outputs, map(_as, results, self._outputs.values())))
        return outputs, self._is_watched and not np.isfinite(results[-1])


def _compilable(program: Program) -> Program:
    return program if COMPILES_SYMBOLIC_BFLOAT16 else widen_symbolic_bf16(program)


def _as(array: np.ndarray, dtype: str) -> np.ndarray:
    return array if array.dtype == dtype else dtypes.convert(array, dtype)
