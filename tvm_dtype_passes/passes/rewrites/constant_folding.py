"""Does arithmetic on constants now, since its steps may fit no scale where its result does."""

import functools

import numpy as np

from ... import dtypes
from ...graph import dims
from ...graph.builder import constant
from ...graph.plan import Rewrite
from ...graph.program import Program, Value
from ...reference.constants import Constants

_MOST_GROWTH = 2**22  # elements of a folded constant that is larger than its operands


def folded_constants(program: Program) -> dict[Value, Rewrite]:
    """Fold the floats that arithmetic on constants gives, and that something else takes."""
    constants, consumers, returned = Constants(program), program.consumers(), program.returned()
    computed: set[Value] = set()
    found = {}
    for node in (node for node in program.walk() if node.outputs and node.output in constants):
        if node.kind != "move" or computed.intersection(node.inputs):
            computed.update(node.outputs)
        most = max([_MOST_GROWTH, *(dims.size(value.shape) for value in node.inputs)])
        for value in (v for v in node.outputs if v in computed and v.is_float):
            is_taken = any(not n.outputs or n.output not in constants for n in consumers[value])
            if (is_taken or value in returned) and dims.size(value.shape) <= most:
                emit = functools.partial(constant, constants[value], value.dtype)
                found[value] = Rewrite([], emit)
    return found


def affine_batch_norms(program: Program) -> dict[Value, Rewrite]:
    """Write each batch norm as a multiplication and an addition."""
    constants, found = Constants(program), {}
    for node in (n for n in program.walk() if n.op == "batch_norm" and n.attrs["momentum"] is None):
        (x, *vectors), attrs = node.inputs, node.attrs
        if node.output.dtype == "float32" and all(value in constants for value in vectors):
            sizes = (n if axis in attrs["along"] else 1 for axis, n in enumerate(x.shape))
            shape = [size if isinstance(size, int) else -1 for size in sizes]
            arrays = (dtypes.widen(constants[value]).reshape(shape) for value in vectors)
            gamma, beta, mean, variance = arrays
            factor = (gamma if attrs["scale"] else 1) / np.sqrt(variance + attrs["epsilon"])
            offset = (beta if attrs["center"] else 0) - mean * factor
            found[node.output] = Rewrite([x], functools.partial(_affine, factor, offset))
    return found


def _affine(factor: np.ndarray, offset: np.ndarray, x: Value) -> Value:
    return x * factor + offset
