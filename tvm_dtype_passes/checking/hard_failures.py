"""Finds the outputs that must not pass, however near to their tolerance they are.

Either no number was compared, or the rounding that our plan added swamps them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .. import dtypes
from ..analysis.simulation import Storage, relative_error
from ..formats import FORMATS
from ..graph.casts import op_of
from ..graph.program import Program, Value, reachable
from ..reference.interpreter import Interpreter
from .divergence import Divergence, by_dtype, first_loss

Arrays = Sequence[np.ndarray]
_SWAMPED = 0.1  # as a relative error


def hard_failures(
    reference: Interpreter, storage: Storage, inputs: Arrays, wanted: Arrays, got: Arrays
) -> dict[int, Divergence]:
    """Say why each such output fails, by its position."""
    program, main, found = reference.program, reference.program.main, {}
    varying = reachable((value for value in main.fed if 0 not in value.shape), program.flows())
    blank = [value for value, x in zip(main.fed, inputs) if x.size and np.isnan(x).all()]
    all_empty, is_coarser = not any(x.size for x in wanted), _is_coarser(program, storage)
    for at, (value, want) in enumerate(zip(main.outputs, wanted)):
        is_void = not np.isfinite(want).any() if want.size else all_empty
        if blank or (is_void and value in varying):
            found[at] = _why_void(reference, storage, inputs, at, blank[0] if blank else value)
        elif is_coarser and value.is_float and relative_error(got[at], want) > _SWAMPED:
            found[at] = by_dtype(value, "rounding", storage, program)
    return found


def _is_coarser(program: Program, storage: Storage) -> bool:
    """Whether the plan keeps fewer bits of some tensor than the source does."""
    held = [(value, storage.dtype_of(value)) for value in program.values()]
    held += [(v, storage.operands_of(n) or v.dtype) for n in program.walk() for v in n.inputs]
    return any(FORMATS[to].bits < FORMATS[v.dtype].bits for v, to in held if v.dtype in FORMATS)


def _why_void(
    reference: Interpreter, storage: Storage, inputs: Arrays, at: int, value: Value
) -> Divergence:
    """Find why an output holds no finite number: by the model's own cast, or by the feeds."""
    wide = replace(reference, unrounded=dtypes.HALVES)

    def is_finite(outputs: Arrays) -> bool:
        return bool(np.isfinite(outputs[at]).any())

    if is_finite(wide.run(inputs)) and (loss := first_loss(wide, inputs, storage, is_finite)):
        return by_dtype(*loss, storage, reference.program)
    return Divergence(value.name, op_of(value), "feeds", "Check with feeds like the real ones")
