"""Resizes and average pools of numbers that have more bits than TVM computes them with.

Each result is a weighted sum along one axis after another, of elements that are known in advance.
"""

from collections.abc import Iterator

import numpy as np

from ..errors import require
from ..graph import dims
from ..graph.builder import constant, op
from ..graph.casts import cast
from ..graph.indexing import along
from ..graph.program import Node, Value

_WIDE = ("float64", "int32", "int64", "uint32", "uint64")
_HALF = 2**32  # of the bits of a 64-bit integer
# Where in its operand each place of a resize's result lies, given the sizes of both.
_PLACES = {
    "asymmetric": lambda i, old, new: i * old / new,
    "align_corners": lambda i, old, new: i * (old - 1) / max(new - 1, 1),
    "half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "pytorch_half_pixel": lambda i, old, new: ((i + 0.5) * old / new - 0.5) * (new > 1),
}


def loses_bits(node: Node) -> bool:
    """Whether this is a resize that TVM would compute in float32, which its data does not fit."""
    is_weighted = node.op == "resize" and node.attrs["method"] != "nearest_neighbor"
    return is_weighted and node.inputs[0].dtype in _WIDE


def _sizes(node: Node, axis: int) -> tuple[int, int]:
    old, new = node.inputs[0].shape[axis], node.output.shape[axis]
    require(dims.is_static((old, new)), f"{node} on {node.inputs[0]} needs sizes that are fixed")
    return old, new


def _taps(x: Value, axis: int, places: np.ndarray) -> Value:
    """The elements at `places`, which has a row for each result, or at the nearest edge."""
    return op.take(x, places.clip(0, x.shape[axis] - 1), axis=axis, mode="clip")


def weighted_sum(taps: Value, axis: int, weights: Value | np.ndarray) -> Value:
    """Add up the taps, which lie along the axis after `axis`."""
    factors = weights if isinstance(weights, Value) else constant(weights, taps.dtype)
    return op.sum(taps * along(factors, [axis, axis + 1], taps.rank), axes=(axis + 1,))


def resize(node: Node, x: Value, *_: Value) -> Value:
    mode, is_cubic = node.attrs["coordinates"], "cubic" in node.attrs["method"]
    require(mode in _PLACES, f"{node} would lose bits of {x} with the coordinates {mode}")
    y = cast(x, "float64")
    for axis in (axis for axis in range(x.rank) if x.shape[axis] != node.output.shape[axis]):
        old, new = _sizes(node, axis)
        centres = _PLACES[mode](np.arange(new), old, new)[:, None]
        places = np.floor(centres).astype("int64") + (np.arange(-1, 3) if is_cubic else [0, 1])
        gaps, alpha = abs(places - centres), node.attrs["cubic_alpha"]
        weights = 1 - gaps
        if is_cubic:
            near = ((alpha + 2) * gaps - (alpha + 3)) * gaps**2 + 1
            weights = np.where(gaps <= 1, near, alpha * (gaps - 1) * (gaps - 2) ** 2)
        if is_cubic and node.attrs["cubic_exclude"]:
            weights = weights * ((places >= 0) & (places < old))
            weights /= weights.sum(1, keepdims=True)
        taps = _taps(y, axis, places)
        if x.is_float:
            y = weighted_sum(taps, axis, weights)
        else:  # so that equal integers are not truncated to the one below
            steps = taps - _taps(y, axis, places[:, :1])
            y = _taps(y, axis, places[:, 0]) + weighted_sum(steps, axis, weights)
    return y


def pool_windows(node: Node) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield for each axis each window's places, which of them it adds, and what it divides by."""
    attrs = node.attrs
    for axis in attrs.get("axes", ()):
        old, new = _sizes(node, axis)
        starts, stops = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        places = starts[:, None] + np.arange((stops - starts).max())
        yield axis, places, places < stops[:, None], stops - starts
    if node.op == "avg_pool":
        axes = (attrs["layout"] or range(node.output.rank))[2:]
        parts = (attrs[key] for key in ("window", "strides", "dilation", "padding"))
        for axis, extent, stride, gap, (before, after) in zip(axes, *parts):
            old, new = _sizes(node, axis)
            places = np.add.outer(np.arange(new) * stride, np.arange(extent) * gap) - before
            inside = (places >= 0) & (places < old)
            counted = places < old + after if attrs["count_padding"] else inside
            yield axis, places, inside, counted.sum(1)


def average_of_integers(node: Node, x: Value) -> Value:
    """Sum the upper and the lower bits apart, so that nothing overflows, and truncate."""
    high, low, counts = op.right_shift(x, 32), op.bitwise_and(x, _HALF - 1), np.ones([1] * x.rank)
    for axis, places, inside, divisors in pool_windows(node):
        high, low = (weighted_sum(_taps(part, axis, places), axis, inside) for part in (high, low))
        counts = counts * np.expand_dims(divisors, [a for a in range(x.rank) if a != axis])
    count = constant(np.maximum(counts, 1), x.dtype)
    rest = op.mod(high, count) * _HALF + low
    whole, left = high / count * _HALF + rest / count, op.mod(rest, count)
    # What is left over may have the other sign, and then the mean is nearer to zero.
    return whole + cast((whole < 0) & (left > 0), x.dtype) - cast((whole > 0) & (left < 0), x.dtype)
