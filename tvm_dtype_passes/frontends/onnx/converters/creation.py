"""Ops that make a tensor from attributes, sizes or a few scalars."""

from typing import Any

import numpy as np

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import constant, op
from ....graph.casts import cast
from ....graph.indexing import coordinates, positions, scalar
from ....graph.program import Value
from ..files import check_dtype, element_type
from ..folding import known
from .operands import axis_of, choice, entries, pick, range_length, single, sizes, unsqueeze, vector
from .table import CONVERTERS, converts

_CONSTANT_DTYPES = {
    "value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@converts("Constant")
def _constant(**attributes: Any) -> Value:
    require(len(attributes) == 1, "a constant has exactly one attribute")
    ((name, data),) = attributes.items()
    return constant(data, choice("attribute", name, _CONSTANT_DTYPES))


@converts("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    fill = constant(0, "float32") if value is None else constant(value.reshape(()))
    return op.full(fill, shape=tuple(sizes(shape)), dtype=check_dtype(fill.dtype, "the result"))


CONVERTERS["Shape"] = lambda x, *, start=0, end=None: vector(x.shape[start:end])
CONVERTERS["Size"] = lambda x: scalar(dims.size(x.shape))


@converts("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    require(x.rank == 2, f"{x} is no matrix")
    diagonal = op.equal(coordinates(x.shape, 0) + k, coordinates(x.shape, 1))
    return cast(diagonal, x.dtype if dtype is None else element_type(dtype, "the result"))


@converts("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int, opset: int) -> Value:
    axis = axis_of(axis, indices.rank + 1)
    (count,) = sizes(depth)
    indices = unsqueeze(cast(indices, "int64"), axis)
    if opset >= 11:
        indices = op.where(indices < 0, indices + scalar(count), indices)
    hot = op.equal(indices, coordinates([count] * indices.rank, axis))
    return op.where(hot, pick(values, 0, 1), pick(values, 0, 0))


@converts("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    working = "float64" if dtypes.is_float(dtype) else "int64"
    start, limit, delta = (cast(single(x), working) for x in (start, limit, delta))
    step = known(delta)
    require(step is None or step != 0, "the step is zero")
    if dtypes.is_float(dtype):
        quotient = op.ceil((limit - start) / delta)
        (count,) = sizes(op.maximum(op.where(op.abs(quotient) < 2.0**62, quotient, 0), 0))
    else:
        count = range_length(start, limit, delta)
        if entries(start) == [0] and step == 1:
            return cast(positions(count), dtype)
    return cast(start + cast(positions(count), working) * delta, dtype)
