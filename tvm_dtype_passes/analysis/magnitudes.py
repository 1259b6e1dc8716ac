"""Measures an array, a piece at a time to save memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..formats import Format
from .intervals import NOTHING, Interval, hull

_PIECE = 2**18
_SUBSAMPLE = 4093  # elements; a prime, so that the stride seldom follows a column


class Magnitudes(NamedTuple):
    extent: Interval  # of all but NaN
    finite: Interval


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    return (piece for _, piece in placed_pieces(array))


def placed_pieces(array: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Split an array into runs of rows, each with its place, in a dtype that NumPy is quick in."""
    array = np.atleast_1d(array)
    rows = max(_PIECE * len(array) // max(array.size, 1), 1)
    dtype = "float32" if array.dtype.name in (*dtypes.HALVES, "float32") else "float64"
    for start in range(0, len(array) if array.size else 0, rows):
        yield slice(start, start + rows), dtypes.convert(array[start : start + rows], dtype)


def measure(array: np.ndarray) -> Magnitudes:
    extent = finite = NOTHING
    for piece in pieces(array.reshape(-1) if array.flags.c_contiguous else array):
        found = all_found = _extent(piece)
        if not np.isfinite(found).all():
            found, all_found = _extent(piece[np.isfinite(piece)]), _extent(piece[~np.isnan(piece)])
        extent, finite = hull(extent, all_found), hull(finite, found)
    return Magnitudes(extent, finite)


def _extent(array: np.ndarray) -> Interval:
    return Interval(float(array.min(initial=np.inf)), float(array.max(initial=-np.inf)))


def typical_size(array: np.ndarray) -> float:
    """Give twice the lower quartile of the magnitudes that are finite and not zero, or else 0.

    Unlike a mean, it is not moved by masks and outliers.
    """
    for count in _SUBSAMPLE, array.size:  # a sparse array may show nothing in a subsample
        places = np.linspace(0, array.size - 1, min(count, array.size)).astype("int64")
        sizes = np.abs(dtypes.widen(array.flat[places]))
        if (sizes := np.sort(sizes[(sizes > 0) & (sizes < np.inf)])).size:
            return float(min(2 * sizes[sizes.size // 4], sizes[-1]))
    return 0


def smallest_element(array: np.ndarray) -> float:
    """Find the least magnitude that is not zero."""
    sizes = map(np.abs, pieces(array))
    return min((float(x.min(initial=np.inf, where=x > 0)) for x in sizes), default=np.inf)


def survives_underflow(array: np.ndarray, target: Format) -> bool:
    """Whether each element is exact in the format, or keeps as many bits as bfloat16 has."""
    for piece in pieces(array):
        steps = piece[np.abs(piece) < target.smallest_precise] / (2 * target.loss)
        if (steps != np.rint(steps)).any():
            return False
    return True


def is_held_by(dtype: str, array: np.ndarray) -> bool:
    """Whether no element would round."""
    return all(np.array_equal(dtypes.convert(x, dtype), x, equal_nan=True) for x in pieces(array))


def smallest_line(array: np.ndarray) -> float:
    """Find the largest magnitude in the smallest row or column that is not all zero."""
    rows, columns = [], np.zeros(1)
    for sizes in map(np.abs, pieces(array)):
        rows.append(sizes.reshape(len(sizes), -1).max(1))
        if sizes.ndim > 1:
            columns = np.maximum(columns, sizes.reshape(-1, sizes.shape[-1]).max(0))
    peaks = np.concatenate([*rows, columns])
    return float(peaks.min(initial=np.inf, where=peaks > 0))
