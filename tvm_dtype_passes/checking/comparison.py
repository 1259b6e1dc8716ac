"""Holds one output against its references, element by element."""

import math
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..analysis.simulation import NEGLIGIBLE_UNDERFLOW
from ..formats import FLOAT32

_APPROXIMATION = 2.0**-16  # the relative error of another runtime's functions
_SHORTEST_LINE = 8
_LEAST_MASK = 1000


class Comparison(NamedTuple):
    error: float  # the largest |got - want| / (|want| + a typical magnitude)
    tolerance: float  # as the same ratio. In a wrong output, both are those of the worst element
    ok: bool
    rms_error: float  # the root mean square of the first ratio


class Expectation:
    """What an output should be, and how far from that each element may lie.

    want: as our interpreter computes it.
    may_underflow: whether float16 is on the way, whose underflow is excused where it is negligible
        beside the largest element of its row and of its column.
    is_position: whether it holds indices, of which a near one is no better than a far one.
    keeps_columns: whether a column that is tiny throughout must keep its bits. Float16 alone has no
        way to do that, so there an element is negligible beside the rest of its row.
    """

    def __init__(
        self,
        want: np.ndarray,
        rtol: float | None,
        atol: float | None,
        may_underflow: bool = False,
        is_position: bool = False,
        keeps_columns: bool = True,
    ) -> None:
        self.want, self._is_position = want, is_position
        self._is_float = dtypes.is_float(want.dtype)
        self._sizes = np.where(np.isfinite(want), np.abs(want.astype("float64")), 0)
        self._typical = _typical(want) if self._is_float else 1
        peaks = _line_peaks(self._sizes, keeps_columns)
        self._negligible = NEGLIGIBLE_UNDERFLOW * peaks * self._is_float
        self.allowed = np.zeros(want.shape)
        if rtol is not None and self._is_float:
            self.allowed += rtol * (self._sizes + self._typical * (atol is None))
        self._least = atol or 0.0
        if rtol is None and self._is_float:
            self._least += self._negligible if may_underflow else FLOAT32.smallest_normal

    def allow_for(self, noisy: np.ndarray) -> None:
        """Take in a run with noise."""
        if noisy.shape == self.want.shape:
            moved = _distance(noisy, self.want)
            moved = np.where(np.isfinite(moved), moved, 0)
            moved = np.where(moved > 0, np.inf, 0) if self._is_position else moved
            self.allowed = np.maximum(self.allowed, moved)

    def is_met_by(self, got: np.ndarray, source: np.ndarray | None = None) -> bool:
        """Whether `got` is right. So is what equals `source`, another runtime's result."""
        return bool(self._right(got, source).all())

    def _right(self, got: np.ndarray, source: np.ndarray | None) -> np.ndarray:
        def near(other: np.ndarray | None, extra: np.ndarray | float = 0) -> np.ndarray:
            if other is None or got.shape != other.shape:
                return np.array(False)
            if got.shape != self.want.shape:
                return np.array(np.allclose(got, other, _APPROXIMATION, 0, equal_nan=True))
            return _distance(got, other) <= self.allowed + self._least + extra

        if source is None:
            return near(self.want)
        # Runtimes approximate functions such as sigmoid, with an error that does not shrink at 0.
        # Nor does that of a sum whose terms cancel, as in a Fourier transform.
        approximation = _APPROXIMATION * (self._sizes + self._typical) * self._is_float
        its_error = self._negligible + approximation
        return near(source) | (near(self.want) & near(source, its_error))

    def compare(self, got: np.ndarray, source: np.ndarray | None) -> Comparison:
        right = self._right(got, source)
        ok = bool(right.all())
        if got.shape != self.want.shape or right.shape != got.shape:
            return Comparison(*((0, 0, ok, 0) if ok else (math.inf, 0, ok, math.inf)))
        distances = _distance(got, self.want)
        if source is not None and source.shape == got.shape:
            pair = distances, _distance(got, source)
            distances = np.where(right, np.minimum(*pair), np.maximum(*pair))
        unit = self._sizes + self._typical if self._is_float else 1
        errors, tolerances = distances / unit, (self.allowed + self._least) / unit
        with np.errstate(over="ignore"):
            rms_error = float(np.linalg.norm(errors)) / math.sqrt(max(errors.size, 1))
        if not ok:
            worst = np.argmax(np.where(right, -1, errors))
            errors, tolerances = np.take(errors, [worst]), np.take(tolerances, [worst])
        error, tolerance = (float(np.max(ratios, initial=0)) for ratios in (errors, tolerances))
        return Comparison(error, tolerance, ok, rms_error)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Subtract, with 0 for two NaNs or equal infinities, and inf for one of those and a number."""
    a, b = dtypes.widen(a), dtypes.widen(b)
    with np.errstate(all="ignore"):
        gap = np.abs(a.astype("float64") - b.astype("float64"))
    if not dtypes.is_float(a.dtype):
        return np.where(a == b, 0, np.maximum(gap, 1))  # float64 does not tell large ones apart
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def _line_peaks(sizes: np.ndarray, with_columns: bool) -> np.ndarray:
    """Find for each element the least of 1 and the largest elements along each long axis."""
    peaks = np.minimum(sizes.max(initial=0), np.ones(sizes.shape))
    for axis in (axis for axis, size in enumerate(sizes.shape) if size >= _SHORTEST_LINE):
        if with_columns or axis == sizes.ndim - 1:
            peaks = np.minimum(peaks, sizes.max(axis, keepdims=True))
    return peaks


def _typical(array: np.ndarray) -> float:
    """The root mean square, unless a mask or a few giants would make that excuse anything."""
    numbers = array[np.isfinite(array) & (array != 0)]
    unmasked = numbers[numbers > -_LEAST_MASK]
    sizes = np.unique(np.abs(unmasked if unmasked.size else numbers))
    if not sizes.size:
        return 1
    root_mean_square = sizes[-1] * math.sqrt(np.mean(np.square(sizes / sizes[-1])))
    return float(min(root_mean_square, max(4 * sizes[(sizes.size - 1) // 4], 1)))
