"""A compiled module, which runs here or is exported."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error
from . import exporting, memory, threads
from .exchange import Exchange
from .failures import as_error, tvm_errors
from .target import why_foreign

# Takes TVM tensors, and returns one or nested sequences of them.
Entry = Callable[..., Any]


class Library:
    """What `build` returns. Threads may share it: their calls take turns.

    rebuild: compiles it again, where running leaves a trace in what would be exported.
    """

    def __init__(
        self,
        compiled: Any,
        target: Any,
        load: Callable[[], Entry],
        exchange: Exchange,
        rebuild: Callable[[], Any] | None = None,
    ) -> None:
        self.target = target
        self._compiled = compiled
        self._rebuild = rebuild
        self._load, self._exchange = load, exchange
        self._loaded: list[Entry] = []  # a list, so that it can be emptied when we are gone
        self._pooled = memory.PooledShapes()
        self._lock = threads.lock_that_forks_wait_for()

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Call it on arrays or tensors of its parameters' dtypes. The results are new arrays."""
        try:  # a small model would feel the cost of `tvm_errors`
            with self._lock:
                return threads.run_kernels(lambda: self._run(inputs))
        except Error:
            raise
        except Exception as error:
            raise as_error("the model failed to run", error) from error

    def _run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        if not self._loaded:
            if reason := why_foreign(self.target):
                raise Error(f"the model can't run here: {reason}. Export it and run it there")
            self._loaded.append(self._load())
            weakref.finalize(self, _unload, self._loaded).atexit = False
        self._pooled.reserve(inputs)
        return self._exchange.arrays(self._loaded[0](*self._exchange.tensors(inputs)))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a library for `tvm.runtime.load_module`. A `.tar` holds the unlinked objects."""
        if not isinstance(path, str | os.PathLike):
            raise Error(f"a library is exported to a path, not to {path!r}")
        exporting.require_exportable(Path(path), self.target)
        with tvm_errors(f"can't export {path}"):
            compiled = self._rebuild() if self._rebuild and self._loaded else self._compiled
            exporting.write(compiled, self.target, Path(path))


def _unload(loaded: list[Entry]) -> None:
    loaded.clear()
    memory.empty_pool()
