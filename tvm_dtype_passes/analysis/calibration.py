"""Runs the samples, to find each tensor's range and typical size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import Error, bad_option
from ..graph.program import Value
from ..progress import tracked
from ..reference.interpreter import Interpreter
from .intervals import NOTHING, Interval, hull
from .magnitudes import measure, typical_size
from .trials import Trials


@dataclass
class Observations:
    ranges: dict[Value, Interval] = field(default_factory=dict)  # of the finite elements
    counts: dict[Value, int] = field(default_factory=dict)  # the most elements
    typical: dict[Value, float] = field(default_factory=dict)  # on the sample where that is least

    def record(self, value: Value, array: np.ndarray) -> None:
        if value.is_float:
            self.counts[value] = max(array.size, self.counts.get(value, 0))
            self.ranges[value] = hull(measure(array).finite, self.ranges.get(value, NOTHING))
            if typical := typical_size(array):
                self.typical[value] = min(typical, self.typical.get(value, typical))


def calibrate(
    interpreter: Interpreter,
    samples: Iterable[Any],
    as_inputs: Callable[[Any], dict[str, list[np.ndarray]]],
    trials: Trials | None = None,
) -> Observations:
    """Runs the program on one sample at a time, keeping nothing of its size.

    as_inputs: gives a sample's arrays for each entry that it serves.
    trials: is given each sample, with its outputs.
    """
    seen, number = Observations(), 0
    for number, sample in enumerate(tracked("Calibrating", samples), 1):
        try:
            for entry, inputs in as_inputs(sample).items():
                for value, array in zip(interpreter.program.functions[entry].fed, inputs):
                    _check_sample(value, array)
                outputs = replace(interpreter, entry=entry, observe=seen.record).run(inputs)
                if trials:
                    trials.add(entry, inputs, outputs)
        except Error as error:
            raise Error(f"sample {number}: {error}") from error
    if not number:
        raise bad_option("samples", "is empty: give at least one, or None")
    return seen


def _check_sample(value: Value, array: np.ndarray) -> None:
    # A stray NaN is a broken sample, and hides the ranges that follow it. Beside infinities, it
    # is one of a set of special values that the model is meant to take.
    if value.is_float and np.isnan(array).any() and not np.isinf(array).any():
        raise Error(f"{value.name!r} holds NaN, which says nothing of ranges")
