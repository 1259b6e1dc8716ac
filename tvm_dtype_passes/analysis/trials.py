"""Measures the error of a plan on the samples, which wait in a temporary file meanwhile."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .. import dtypes
from ..reference.interpreter import Interpreter
from .simulation import relative_error

Arrays = Sequence[np.ndarray]
_IN_MEMORY = 2**24  # bytes


class Trials:
    """Holds samples with their outputs. An error is the worst output's on the worst sample."""

    def __init__(self) -> None:
        self._file, self._count = tempfile.SpooledTemporaryFile(_IN_MEMORY), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, entry: str, inputs: Arrays, outputs: Arrays) -> None:
        pickle.dump((entry, inputs, outputs), self._file)
        self._count += 1

    def __iter__(self) -> Iterator[tuple[str, Arrays, Arrays]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def error_of(self, interpreter: Interpreter, with_integers: bool) -> float:
        """Measure the error. `with_integers` counts outputs such as the places of maxima too."""
        worst = 0.0
        for entry, inputs, wanted in self:
            if interpreter.rounded:
                types = (value.dtype for value in interpreter.program.functions[entry].fed)
                pairs = zip(inputs, types)
                inputs = [dtypes.convert(x, to) if to in dtypes.ALL else x for x, to in pairs]
            for got, want in zip(replace(interpreter, entry=entry).run(inputs), wanted):
                if dtypes.is_float(want.dtype) or (with_integers and want.dtype.name in dtypes.ALL):
                    worst = max(worst, relative_error(got, want))
        return worst

    def error_as_stated(self, interpreter: Interpreter, with_integers: bool) -> float:
        """Measure with every rounding that the program states, as a device without shortcuts."""
        return self.error_of(replace(interpreter, rounded=True), with_integers)
