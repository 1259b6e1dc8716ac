"""What each op computes, in NumPy. Floats arrive as float64, and dimensions as ints."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .. import dtypes
from ..errors import Error
from ..graph import shape_constraints
from ..graph.signatures import Trait, ops_of, ops_with
from . import convolution_kernels

Array: TypeAlias = np.ndarray
Axes: TypeAlias = tuple[int, ...]
Kernel: TypeAlias = Callable[..., Array]


def _each(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function to each element. `np.vectorize` would keep a Python object for each."""
    numbers: Any = np.ravel(x).astype("float64", copy=False).data
    return np.fromiter(map(function, numbers), "float64", len(numbers)).reshape(np.shape(x))


def _is_float(x: Array) -> bool:
    return x.dtype.kind == "f"


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _divide(a: Array, b: Array) -> Array:
    return a / b if _is_float(a) or _is_float(b) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Array:
    if _is_float(base) or _is_float(exponent):
        return np.power(base, exponent)
    reciprocal = np.where(abs(base) == 1, np.power(base, exponent % 2), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if _is_float(x) else x


def _round_away(x: Array) -> Array:
    return np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _along(x: Array, axes: Axes, rank: int) -> Array:
    sizes = dict(zip(axes, x.shape))
    return x.reshape([sizes.get(axis, 1) for axis in range(rank)])


def _slice(x: Array, axes: Axes, starts: Axes, counts: Axes, steps: Axes) -> Array:
    for axis, start, count, step in zip(axes, starts, counts, steps):
        x = x[(slice(None),) * axis + (slice(start, None, step),)]
        x = x[(slice(None),) * axis + (slice(count),)]
    return x


def _take(x: Array, indices: Array, axis: int, mode: Any) -> Array:
    indices = np.minimum(indices, 2**63 - 1) if indices.dtype == "uint64" else indices
    indices = indices.astype("int64")
    size = x.size if axis is None else x.shape[axis]
    if mode == "raise" and (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise Error(f"the index {outside[0]} lies outside a size of {size}")
    return np.take(x, indices, axis, mode=mode)


def _coordinates(indices: Array, axis: int) -> tuple[Array, ...]:
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices.astype("int64"), *grid[axis + 1 :])


def _gather_nd(x: Array, indices: Array, batch_dims: int, components_first: bool) -> Array:
    components = indices if components_first else np.moveaxis(indices, -1, 0)
    return x[(*np.indices(components.shape[1:], sparse=True)[:batch_dims], *components)]


def _scatter(x: Array, indices: Array, updates: Array, axis: int, reduction: str) -> Array:
    result, where = x.copy(), _coordinates(indices, axis)
    updates = updates[tuple(map(slice, indices.shape))]
    if reduction == "update":
        result[where] = updates
    else:
        combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
        combine[reduction].at(result, where, updates)
    return result


def _pad(x: Array, value: Array, widths: tuple[Axes, ...], mode: Any) -> Array:
    if not x.ndim:
        return x
    fill = {"constant_values": value.astype(x.dtype)} if mode == "constant" else {}
    x = np.pad(x, np.maximum(widths, 0), mode, **fill)
    return x[tuple(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, widths))]


def _mean(x: Array, axes: Axes, keepdims: bool) -> Array:
    terms = convolution_kernels.summable(x)
    total = np.asarray(terms.sum(axes, keepdims=keepdims), terms.dtype)
    return convolution_kernels.average(total, math.prod(x.shape[axis] for axis in axes))


def _variance(
    x: Array, mean: Array | None = None, *, axes: Axes, keepdims: bool, correction: int
) -> Array:
    x = x.astype("float64")
    deviations = x - (x.mean(axes, keepdims=True) if mean is None else mean)
    count = math.prod(x.shape[axis] for axis in axes)
    return np.square(deviations).sum(axes, keepdims=keepdims) / (count - correction)


def _extreme(function: Kernel, end: int, x: Array, axes: Axes, keepdims: bool) -> Array:
    return function(x, axes, keepdims=keepdims, initial=dtypes.extremes(x.dtype.name)[end])


def _scale_of(x: Array, axes: Axes, keepdims: bool, top: float, least: float, **_: Any) -> Array:
    peak = np.abs(x).max(axes, keepdims=keepdims, initial=2 * least * top, where=np.isfinite(x))
    return np.exp2(np.floor(np.log2(peak))) / top


def _position(function: Kernel, x: Array, axes: Axes, keepdims: bool, last: bool) -> Array:
    kept = x.ndim - len(axes)
    x = np.moveaxis(x, axes, range(kept, x.ndim))
    x = x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))
    found = x.shape[-1] - 1 - function(x[..., ::-1], -1) if last else function(x, -1)
    return np.expand_dims(found, axes) if keepdims else found


def _scan(function: Kernel, identity: int, x: Array, axis: int | None, exclusive: bool) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    if exclusive:
        x = np.delete(np.insert(x, 0, identity, axis), -1, axis)
    return function(x, axis)


def _argsort(x: Array, axis: int, descending: bool) -> Array:
    """Sort stably: equal elements keep their order, in either direction."""
    if descending:
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    return np.argsort(x, axis, "stable")


def _topk(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    order = _slice(_argsort(x, axis, largest), (axis,), (0,), (k,), (1,))
    return np.take_along_axis(x, order, axis), order


def _softmax(x: Array, axis: int) -> Array:
    powers = x - x.max(axis, keepdims=True, initial=-np.inf)
    np.exp(powers, out=powers)
    return np.divide(powers, powers.sum(axis, keepdims=True), out=powers)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    peaks = shifted == 0  # their 1 would swallow the rest of the sum, where that is tiny
    rest = np.where(peaks, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(rest + (peaks.sum(axis, keepdims=True) - 1))


def _affine(
    x: Array, gamma: Array, beta: Array | None, along: Axes, center: bool, scale: bool
) -> Array:
    x = x * _along(gamma, along, x.ndim) if scale else x
    return x + _along(beta, along, x.ndim) if center and beta is not None else x


def _norm(x: Array, gamma: Array, beta: Array | None = None, *, axes: Axes, **attrs: Any) -> Array:
    """Normalize over `axes`, then scale and shift `along` others. An RMS norm has no beta."""
    y = x
    if groups := attrs.pop("groups"):
        (channels,) = attrs["along"]
        before, (count, *after) = x.shape[:channels], x.shape[channels:]
        y = x.reshape(*before, groups, count // groups, *after)
        axes = (channels + 1, *(axis + (axis > channels) for axis in axes))
    y = y if beta is None else y - y.mean(axes, keepdims=True)
    y = y / np.sqrt(np.square(y).mean(axes, keepdims=True) + attrs.pop("epsilon"))
    return _affine(y.reshape(x.shape), gamma, beta, **attrs)


def _batch_norm(
    x: Array, gamma: Array, beta: Array, mean: Array, variance: Array, **attrs: Any
) -> tuple[Array, ...]:
    along, momentum = attrs["along"], attrs.pop("momentum")
    used = moving = mean, variance
    if momentum is not None:  # training
        others = tuple(axis for axis in range(x.ndim) if axis not in along)
        used = x.mean(others), x.var(others)
        moving = mean + momentum * (used[0] - mean), variance + momentum * (used[1] - variance)
    mean, variance = (_along(statistic, along, x.ndim) for statistic in used)
    y = (x - mean) / np.sqrt(variance + attrs.pop("epsilon"))
    return _affine(y, gamma, beta, **attrs), *moving


def _matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _per_axis(parameter: Array, axis: int | None, x: Array) -> Array:
    placed = parameter if axis is None else _along(parameter.ravel(), (axis,), x.ndim)
    return placed.astype("float64")


def _quantize(x: Array, scale: Array, zero: Array, axis: int | None, **attrs: Any) -> Array:
    # A quotient next to a tie must fall on the same side as in compiled code.
    steps = x.astype(attrs["division"]) / _per_axis(scale, axis, x).astype(attrs["division"])
    steps = KERNELS[attrs["rounding"]](np.where(np.isnan(steps), 0, steps))
    return dtypes.saturate(np.asarray(steps + _per_axis(zero, axis, x)), attrs["integers"])


def _one_hot(indices: Array, on: Array, off: Array, depth: int, axis: int) -> Array:
    hot: Array = np.where(indices[..., None] == np.arange(depth), on, off)
    return np.moveaxis(hot, -1, axis)


def _require(**constraint: Any) -> tuple[()]:
    shape_constraints.test(**constraint)
    return ()


def _interpolate(x: Array, *taps: Array, axes: Axes, method: str) -> Array:
    for axis, indices, weights in zip(axes, taps[::2], taps[1::2]):
        seen = np.take(x, indices, axis)
        x = (seen * _along(weights, (axis, axis + 1), seen.ndim)).sum(axis + 1)
    return x


KERNELS: dict[str, Callable[..., Any]] = {
    # NumPy's function of the same name, unless a row below says otherwise.
    **{name: getattr(np, name) for name in [*ops_of("elementwise"), "where"] if hasattr(np, name)},
    **{name: _rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc", "round")},
    **dict.fromkeys(["identity", "barrier", "cast"], lambda x: x),
    **dict.fromkeys(ops_with(Trait.NORM), _norm),
    **convolution_kernels.KERNELS,
    "round_away": _rounding(_round_away),
    "round_bfloat16": lambda x: dtypes.widen(dtypes.convert(x, "bfloat16")),
    "round_float16": lambda x: dtypes.widen(dtypes.convert(x, "float16")),
    "scale_of": _scale_of,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": partial(_each, math.erf),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _each(math.erfc, -x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "softplus": lambda x, beta, threshold: np.where(
        beta * x > threshold, x, np.logaddexp(0, beta * x) / beta
    ),
    "relu": lambda x: np.maximum(x, np.zeros_like(x, shape=())),
    "leaky_relu": lambda x, alpha: np.where(x > 0, x, x * alpha),
    "prelu": lambda x, slope, axis: np.where(x > 0, x, x * _along(slope, (axis,), x.ndim)),
    "bias_add": lambda x, bias, axis: x + _along(bias, (axis,), x.ndim),
    "divide": _divide,
    "mod": np.fmod,
    "floor_mod": np.mod,
    "power": _power,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "interpolate": _interpolate,
    "quantize": _quantize,
    "dequantize": lambda x, scale, zero, axis, limit=math.inf: np.clip(
        (x - _per_axis(zero, axis, x)) * _per_axis(scale, axis, x), -limit, limit
    ),
    "batch_norm": _batch_norm,
    "reshape": lambda x, shape: x.reshape(shape),
    "reshape_to": lambda x, shape, copy_zeros=False: x.reshape(
        [x.shape[i] if copy_zeros and size == 0 else size for i, size in enumerate(shape)]
    ),
    "squeeze": lambda x, axes: np.squeeze(x, axes),
    "expand_dims": lambda x, axes: np.expand_dims(x, axes),
    "transpose": lambda x, axes: x.transpose(axes),
    "broadcast_to": lambda x, shape: np.broadcast_to(x, shape),
    "broadcast_to_shape": lambda x, shape: np.broadcast_to(x, tuple(shape)),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "slice": _slice,
    "split": lambda x, starts, axis: tuple(np.split(x, starts, axis)),
    "flip": lambda x, axes: np.flip(x, axes),
    "tile": lambda x, repeats: np.tile(x, repeats),
    "repeat": lambda x, repeats, axis: np.repeat(x, repeats, axis),
    "take": _take,
    "gather_elements": lambda x, indices, axis: x[_coordinates(indices, axis)],
    "gather_nd": _gather_nd,
    "index": lambda x, *indices: x[indices],
    "scatter_elements": _scatter,
    "pad": _pad,
    "trilu": lambda x, k=0, *, upper, offset=0: (np.triu if upper else np.tril)(x, int(k) + offset),
    "sum": lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims),
    "prod": lambda x, axes, keepdims: x.prod(axes, keepdims=keepdims),
    "all": lambda x, axes, keepdims: x.all(axes, keepdims=keepdims),
    "any": lambda x, axes, keepdims: x.any(axes, keepdims=keepdims),
    "mean": _mean,
    "variance": _variance,
    "std": lambda *operands, **attrs: np.sqrt(_variance(*operands, **attrs)),
    "max": partial(_extreme, np.max, 0),
    "min": partial(_extreme, np.min, 1),
    "argmax": partial(_position, np.argmax),
    "argmin": partial(_position, np.argmin),
    "cumsum": partial(_scan, np.cumsum, 0),
    "cumprod": partial(_scan, np.cumprod, 1),
    "sort": lambda x, axis, descending: np.take_along_axis(x, _argsort(x, axis, descending), axis),
    "argsort": _argsort,
    "topk": _topk,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "matmul": _matmul,
    "full": lambda value, shape: np.full(shape, value),
    "one_hot": _one_hot,
    "arange": lambda count, start, step: start + step * np.arange(count),
    "eye": lambda shape, k: np.eye(shape[0], shape[1], k),
    "require": _require,
    "require_indices": lambda indices, size: _take(np.arange(size), indices, 0, "raise"),
    "size": lambda dim: np.int64(dim),
    "shape_of": lambda x: np.array(x.shape, "int64"),
}

# For a node that drops NaN: TVM compares once, and takes the second operand where that is false.
DROPPING_NAN: dict[str, Callable[..., Any]] = {
    "maximum": lambda a, b: np.where(a > b, a, b),
    "minimum": lambda a, b: np.where(a < b, a, b),
    "relu": lambda x: np.where(x > 0, x, np.zeros_like(x, shape=())),
    "clip": lambda x, low, high: np.where(np.isnan(x), high, KERNELS["clip"](x, low, high)),
    "sign": lambda x: np.sign(np.where(np.isnan(x), np.zeros_like(x, shape=()), x)),
}
