"""Keeps a large model's weights in a temporary file, so that only one form of them is in memory.

`check` needs the source's weights, `Model.module` the narrowed ones, and the kernels packed ones.
"""

import gc
import mmap
import shutil
import tempfile
from typing import Any

import numpy as np

from .program import Program, Value

_LARGE_MODEL = 2**30  # bytes
_LARGE_CONSTANT = 2**16


class _SpillFile(mmap.mmap):
    """A mapping of a file that has no name, and so ends with the last array that lies in it."""


def spill(program: Program) -> None:
    """Move a large program's constants to a file, unless the disk is short of space."""
    values = list(filter(_is_movable, program.values()))
    size = sum(value.array().nbytes for value in values)
    if size < _LARGE_MODEL:
        return
    try:
        if shutil.disk_usage(tempfile.gettempdir()).free < 2 * size:
            return
        with tempfile.TemporaryFile() as file:
            offsets = [_append(file, value.array()) for value in values]
            file.flush()
            mapping = _SpillFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return
    for value, offset in zip(values, offsets):
        old = value.array()
        value.constant = np.ndarray(old.shape, old.dtype, mapping, offset, old.strides)


def evict(value: Value) -> None:
    """Give up the memory that reading this constant, and others of its file, has taken."""
    if (mapping := _mapping_of(value.constant)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def collect_if_spilled(program: Program) -> None:
    """Free the weights of the plans that were only tried. Nodes and values refer to each other."""
    if any(_mapping_of(value.constant) is not None for value in program.values()):
        gc.collect()


def _is_movable(value: Value) -> bool:
    array = value.constant
    if array is None or value.origin is not None:  # TVM would go on holding it
        return False
    return array.nbytes >= _LARGE_CONSTANT and array.flags.forc and _mapping_of(array) is None


def _append(file: Any, array: np.ndarray) -> int:
    offset = file.seek(-file.tell() % mmap.PAGESIZE, 1)
    file.write(array.ravel("K").view("uint8"))
    return offset


def _mapping_of(array: Any) -> _SpillFile | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _SpillFile) else None
