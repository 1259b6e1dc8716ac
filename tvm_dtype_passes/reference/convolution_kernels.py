"""NumPy kernels for the ops that slide a window: convolutions and pools.

Data has its channels first, unless `layout` or `layouts` gives the transposition that makes it so.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .. import dtypes

Array: TypeAlias = np.ndarray
Sizes: TypeAlias = tuple[int, ...]


def _padded(x: Array, padding: Any, fill: Any = 0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *padding], constant_values=np.array(fill, x.dtype))


def _taps(x: Array, window: Sizes, strides: Sizes, dilation: Sizes) -> Iterator[tuple[Any, Array]]:
    """Each position in the window, and a view of what it meets as the window slides."""
    for offsets in np.ndindex(*window):
        axes = zip(offsets, x.shape[2:], window, strides, dilation)
        index = (
            slice(offset * gap, max(size - (extent - 1 - offset) * gap, 0), stride)
            for offset, size, extent, stride, gap in axes
        )
        yield offsets, x[:, :, *index]


def _mix_channels(x: Array, weight: Array) -> Array:
    """Apply weights of the shape (groups, outputs, inputs) at every position."""
    groups, outputs, inputs = weight.shape
    columns = x.reshape(len(x), groups, inputs, math.prod(x.shape[2:]))
    return (np.ascontiguousarray(weight) @ columns).reshape(len(x), groups * outputs, *x.shape[2:])


def _conv(x: Array, weight: Array, padding: Any, groups: int, **sliding: Sizes) -> Array:
    grouped = weight.reshape(groups, -1, *weight.shape[1:])
    taps = _taps(_padded(x, padding), weight.shape[2:], **sliding)
    return np.asarray(sum(_mix_channels(seen, grouped[(..., *offsets)]) for offsets, seen in taps))


def _conv_transpose(x: Array, weight: Array, groups: int, **attrs: Any) -> Array:
    window, strides, dilation = weight.shape[2:], attrs["strides"], attrs["dilation"]
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    axes = zip(x.shape[2:], strides, window, dilation)
    sizes = [(size - 1) * stride + (extent - 1) * gap + 1 for size, stride, extent, gap in axes]
    result = np.zeros((len(x), weight.shape[1] * groups, *sizes), x.dtype)
    for offsets, reached in _taps(result, window, strides, dilation):
        reached += _mix_channels(x, grouped[(..., *offsets)])
    result = _padded(result, [(0, extra) for extra in attrs["output_padding"]])
    kept = (slice(a, n - b) for n, (a, b) in zip(result.shape[2:], attrs["padding"]))
    return result[:, :, *kept]


def _pooled(x: Array, fill: Any, padding: Any, overhang: Sizes | None, **sliding: Sizes) -> Array:
    """Every window, along a new first axis. `overhang` is how far the last may pass the padding."""
    padding = [(a, b + extra) for (a, b), extra in zip(padding, overhang or [0] * len(padding))]
    return np.stack([seen for _, seen in _taps(_padded(x, padding, fill), **sliding)])


def _max_pool(x: Array, **attrs: Any) -> Array:
    return _pooled(x, dtypes.extremes(x.dtype.name)[0], **attrs).max(0)


def _avg_pool(x: Array, count_padding: bool, padding: Any, **attrs: Any) -> Array:
    total = summable(_pooled(x, 0, padding, **attrs)).sum(0)
    present = _padded(np.ones((1, 1, *x.shape[2:]), "int64"), padding, count_padding)
    count = _pooled(present, 0, [(0, 0)] * len(padding), **attrs).sum(0)
    return average(total, np.maximum(count, 1))


def summable(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(object)  # Python's integers do not overflow


def average(total: Array, count: Array | int) -> Array:
    """Divide a sum by its number of terms. A sum of integers is truncated."""
    if total.dtype != object:
        return total / count
    divisor = np.asarray(count).astype(object)
    return np.where(total < 0, -(-total // divisor), total // divisor)


def _adaptive(reduce: Callable[..., Array], x: Array, axes: Sizes, sizes: Sizes) -> Array:
    for axis, count in zip(axes, sizes):
        size = x.shape[axis]
        spans = (range(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        x = np.concat([reduce(x.take(span, axis), axis, keepdims=True) for span in spans], axis)
    return x


def _adaptive_avg_pool(x: Array, **attrs: Sizes) -> Array:
    counts = _adaptive(np.sum, np.ones(x.shape, "int64"), **attrs)
    return average(_adaptive(np.sum, summable(x), **attrs), counts)


def _in_layouts(kernel: Callable[..., Array], *operands: Array, **attrs: Any) -> Array:
    usual = attrs.pop("layout", None) or range(operands[0].ndim)
    orders = attrs.pop("layouts", None) or [usual] * 3
    result = kernel(*(x.transpose(*order) for x, order in zip(operands, orders)), **attrs)
    return result.transpose(np.argsort(orders[-1]))


KERNELS: dict[str, Callable[..., Array]] = {
    "conv": partial(_in_layouts, _conv),
    "conv_transpose": partial(_in_layouts, _conv_transpose),
    "max_pool": partial(_in_layouts, _max_pool),
    "avg_pool": partial(_in_layouts, _avg_pool),
    "adaptive_max_pool": partial(_adaptive, np.max),
    "adaptive_avg_pool": _adaptive_avg_pool,
}
