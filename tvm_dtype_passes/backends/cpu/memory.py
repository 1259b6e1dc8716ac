"""Bounds the pool of TVM's virtual machines, which keeps a buffer of each size that it has seen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from ...graph import dims
from ...graph.program import Program

_MOST_SHAPES = 2  # for which a model's buffers stay in the pool, as for a prompt and a token

empty_pool = tvm.get_global_func("vm.builtin.memory_manager.clear")


def allocator(program: Program) -> str:
    """Choose the VM's allocator: no pool where sizes follow from the data, and change unseen."""
    given = dims.symbols_in([value.shape for value in program.main.inputs])
    used = dims.symbols_in([value.shape for value in program.values()])
    return "pooled" if used <= given else "naive"


class PooledShapes:
    """The shapes of the inputs for which the pool holds a model's buffers."""

    def __init__(self) -> None:
        self._seen: list[list[tuple[int, ...]]] = []

    def reserve(self, inputs: Sequence[Any]) -> None:
        shapes = [x.shape for x in inputs if isinstance(x, np.ndarray)]  # the rest are weights
        if shapes not in self._seen:
            if len(self._seen) == _MOST_SHAPES:
                empty_pool()
                self._seen.clear()
            self._seen.append(shapes)
