"""The options of `compile`, `explain`, `pipeline` and the command line, checked before any work."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .. import dtypes
from ..analysis.intervals import Interval
from ..analysis.solver.problem import Mode
from ..errors import Error, listing, require
from ..formats import LEGALIZING, Narrowing, mixing
from ..graph.input_shapes import Shapes
from .boundary.specs import Spec
from .samples import ReadOnce

_PRECISIONS = {
    "mixed": mixing("float16"),
    "bfloat16": mixing("bfloat16"),
    "float16": mixing("float16"),
}


@dataclasses.dataclass
class Options:
    """Each field is an option as a user gives it, and docs/api.md says what it means."""

    samples: Iterable[Mapping[str, Any]] | None = None
    input_ranges: Mapping[str, tuple[float, float]] | None = None
    unproven: str = "float32"
    keep_float32: Iterable[str] = ()
    keep_io: bool = False
    params: Mapping[str, Any] | None = None
    weights: Mapping[str, Any] | None = None
    precision: str | None = None
    max_error: float | None = None
    bf16: str = "float16"
    inputs: Any = None
    outputs: Any = None
    shapes: Shapes | None = None
    target: Any = None
    entry: str | None = None
    opset: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        if unknown := [name for name in given if name not in cls.__dataclass_fields__]:
            raise Error(f"there is no option {listing(unknown)}")
        return cls(**given)

    def __post_init__(self) -> None:
        samples, ranges, patterns = self.samples, self.input_ranges, self.keep_float32 or ()
        if not dtypes.is_one_of(self.bf16, "float16", "float32") and self.bf16 != "keep":
            raise Error(f'bf16 is "float16", "float32" or "keep", not {self.bf16!r}')
        if not dtypes.is_one_of(self.unproven, "float16", "float32"):
            raise Error(f'unproven is "float16" or "float32", not {self.unproven!r}')
        if self.keep_io not in (True, False, None):
            raise Error(f"keep_io is True or False, not {self.keep_io!r}")
        if isinstance(samples, str) or not isinstance(samples, Iterable | None):
            raise Error(f"samples is an iterable of feed dicts, not a {type(samples).__name__}")
        if isinstance(samples, list | tuple) and not samples:
            raise Error("samples is empty: give at least one, or None")
        if not isinstance(ranges, Mapping | None):
            raise Error(f"input_ranges is a dict of (low, high) by name, not {ranges!r}")

        self._check_precision()
        if isinstance(self.params, Mapping) and isinstance(self.weights, Mapping):
            both = [name for name in self.params if name in self.weights]
            require(not both, f"{listing(both)} is in both params and weights; choose one")

        samples = ReadOnce(samples) if isinstance(samples, Iterator) else samples
        self.samples = [samples] if isinstance(samples, Mapping) else samples
        self.ranges = {name: _interval(name, ends) for name, ends in (ranges or {}).items()}
        is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
        self.patterns = [str(patterns)] if is_one else list(map(str, patterns))
        self.patterns = ["*"] if dtypes.is_one_of(self.bf16, "float32") else self.patterns
        self.input_spec, self.output_spec = Spec(self.inputs, "input"), Spec(self.outputs, "output")

    @property
    def narrowing(self) -> Narrowing | None:
        if self.precision:
            return _PRECISIONS[self.precision]
        return None if self.bf16 == "keep" else LEGALIZING

    @property
    def mode(self) -> Mode:
        if self.precision == "float16":
            return Mode.NARROW_ONLY
        return Mode.SAMPLED if dtypes.is_one_of(self.unproven, "float16") else Mode.PROVED

    def of_the_planner(self) -> list[str]:
        """The names of the options that were given, and matter only if something is narrowed."""
        given = {
            "samples": self.samples is not None,
            "input_ranges": self.ranges,
            "unproven": dtypes.is_one_of(self.unproven, "float16"),
            "keep_float32": self.patterns and not dtypes.is_one_of(self.bf16, "float32"),
            "max_error": self.max_error is not None,
        }
        return [name for name, is_given in given.items() if is_given]

    def _check_precision(self) -> None:
        precision, budget = self.precision, self.max_error
        if precision not in (None, *_PRECISIONS):
            raise Error(f'precision is "mixed", "bfloat16", "float16" or None, not {precision!r}')
        if precision and not dtypes.is_one_of(self.bf16, "float16"):
            raise Error("precision= decides on bfloat16 too, so leave out bf16=")
        if precision in ("bfloat16", "float16") and dtypes.is_one_of(self.unproven, "float16"):
            raise Error(f'unproven= has no effect with precision="{precision}"')
        if precision == "float16" and (self.keep_float32 or budget is not None):
            name = "keep_float32" if self.keep_float32 else "max_error"
            raise Error(
                f'{name}= needs float32, and precision="float16" leaves none; use precision="mixed"'
            )
        if budget is not None:
            is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
            require(
                is_number and 0 < budget < math.inf,
                f"max_error is a positive number, not {budget!r}",
            )
            require(
                self.samples is not None, "max_error is measured on samples, so pass samples= too"
            )


def _interval(name: str, ends: Any) -> Interval:
    try:
        interval = Interval(*map(float, ends))
    except (TypeError, ValueError):
        raise Error(f"the range of {name!r} is two numbers (low, high), not {ends!r}") from None
    if not interval.low <= interval.high:
        raise Error(f"the range of {name!r} is reversed or NaN: {ends!r}; give (low, high)")
    return interval
