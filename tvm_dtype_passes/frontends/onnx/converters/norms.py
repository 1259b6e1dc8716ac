"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import constant, emit, op
from ....graph.casts import cast, in_float32
from ....graph.indexing import along, broadcast, reshape
from ....graph.program import Value, flatten
from ..files import element_type
from .convolutions import Window
from .operands import axes_of, axis_of, choice, wide
from .reductions import Axes, reduce
from .table import converts


def _moments(x: Value, axes: Axes) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = reduce("mean", x, axes)
    deviations = x - mean
    return mean, deviations, reduce("mean", deviations * deviations, axes)


def _norm(name: str, x: Value, *parameters: Value, **attrs: Any) -> Value:
    """A norm as one op, in a dtype that holds all its operands."""
    dtype = dtypes.promote(*(value.dtype for value in (x, *parameters)))
    operands = [cast(value, dtype) for value in (x, *parameters)]
    return cast(flatten(emit(name, *operands, **attrs))[0], x.dtype)


def _per_channel(parameter: Value, x: Value) -> Value:
    return along(cast(parameter, x.dtype), range(1, 1 + parameter.rank), x.rank)


@converts("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    axes = tuple(range(axis_of(axis, x.rank), x.rank))
    shape = x.shape[axes[0] :]
    mean, deviations, variance = _moments(wide(x), axes)
    inverse = 1 / op.sqrt(variance + epsilon)
    if bias is None:
        bias = op.full(constant(0, scale.dtype), shape=scale.shape, dtype=scale.dtype)
    if all(parameter.rank <= len(axes) for parameter in (scale, bias)):
        parameters = broadcast(scale, shape), broadcast(bias, shape)
        y = _norm("layer_norm", x, *parameters, axes=axes, along=axes, epsilon=epsilon)
    else:
        y = cast(deviations * inverse * cast(scale, mean.dtype) + cast(bias, mean.dtype), x.dtype)
    stash = element_type(stash_type, "stash_type")
    return y, cast(mean, stash), cast(inverse, stash)


@converts("RMSNormalization")
def _rms_norm(
    x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int, outputs: int
) -> Any:
    axes = tuple(range(axis_of(axis, x.rank), x.rank))
    along = tuple(range(x.rank - scale.rank, x.rank))
    x = cast(x, dtypes.promote(x.dtype, scale.dtype))
    y = cast(_norm("rms_norm", x, scale, axes=axes, along=along, epsilon=epsilon), scale.dtype)
    if outputs == 1:
        return y
    # SimplifiedLayerNormalization has a second result.
    inverse = 1 / op.sqrt(reduce("mean", wide(x) * wide(x), axes) + epsilon)
    return y, cast(inverse, element_type(stash_type, "stash_type"))


@converts("InstanceNormalization")
def _instance_norm(x: Value, *parameters: Value, epsilon: float) -> Value:
    axes = tuple(range(2, x.rank))
    return _norm("instance_norm", x, *parameters, axes=axes, along=(1,), epsilon=epsilon)


@converts("GroupNormalization")
def _group_norm(
    x: Value, *parameters: Value, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    require(num_groups > 0, f"num_groups is {num_groups}")
    # Opset 18 has parameters for each group, and later ones for each channel.
    shape = num_groups, x.shape[1] // num_groups
    tables = (broadcast(reshape(parameter, (num_groups, -1)), shape) for parameter in parameters)
    vectors = [reshape(table, x.shape[1:2]) for table in tables]
    attrs = {"axes": tuple(range(2, x.rank)), "groups": num_groups, "epsilon": epsilon}
    return _norm("group_norm", x, *vectors, along=(1,), **attrs)


@converts("BatchNormalization")
def _batch_norm(
    x: Value, *parameters: Value, epsilon: float, momentum: float, training_mode: int = 0, **_: int
) -> tuple[Value, ...]:
    # Without `spatial` the parameters have more axes, which is all that inference notices.
    if not training_mode:
        along = tuple(range(1, 1 + parameters[0].rank)) if x.rank > 1 else ()
        flags = {"momentum": None, "center": True, "scale": True}
        return (_norm("batch_norm", x, *parameters, along=along, epsilon=epsilon, **flags),)
    data = cast(x, dtypes.promote("float32", *(value.dtype for value in (x, *parameters))))
    scale, bias, *before = (_per_channel(parameter, data) for parameter in parameters)
    mean, deviations, variance = _moments(data, (0, *range(2, x.rank)))
    running = [
        cast(reshape(old * momentum + new * (1 - momentum), given.shape), given.dtype)
        for old, new, given in zip(before, (mean, variance), parameters[2:])
    ]
    return cast(deviations * (scale / op.sqrt(variance + epsilon)) + bias, x.dtype), *running


@converts("MeanVarianceNormalization")
@in_float32
def _mean_variance_norm(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Value:
    _, deviations, variance = _moments(x, axes_of(axes or range(x.rank), x.rank))
    return deviations / (op.sqrt(variance) + epsilon)


@converts("LpNormalization")
@in_float32
def _lp_norm(x: Value, *, axis: int, p: int) -> Value:
    axes = (axis_of(axis, x.rank),)
    norms = {1: reduce("sum", op.abs(x), axes), 2: op.sqrt(reduce("sum", x * x, axes))}
    norm = choice("p", p, norms)
    return x / op.where(op.equal(norm, 0), 1, norm)


@converts("LRN")
@in_float32
def _local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    squares = reshape(x * x, (x.shape[0], 1, x.shape[1], dims.size(x.shape[2:])))
    window = Window.over(squares.shape[2:], (size, 1), pads=((size - 1) // 2, 0, size // 2, 0))
    mean = window.slide("avg_pool", squares, count_padding=True)
    return x / op.power(reshape(mean, x.shape) * alpha + bias, beta)
