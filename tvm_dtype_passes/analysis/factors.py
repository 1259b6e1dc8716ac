"""Stores a weight with a power of two for each row or column, where no single one will do."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..formats import FLOAT16
from .magnitudes import placed_pieces, survives_underflow


class Factors(NamedTuple):
    """A weight is `stored * outer * inner`. Both are float32, and have the weight's rank."""

    outer: np.ndarray
    inner: np.ndarray

    @classmethod
    def uniform(cls, exponent: float, rank: int) -> "Factors":
        ones = np.ones((1,) * rank, "float32")
        return cls(np.ldexp(ones, int(exponent)), ones)

    def stored(self, weight: np.ndarray) -> np.ndarray:
        result = np.empty(np.atleast_1d(weight).shape, "float16")
        for rows, piece in _divided(weight, *map(np.atleast_1d, self)):
            result[rows] = dtypes.convert(piece, "float16")
        return result.reshape(weight.shape)

    def transposed(self, order: tuple[int, ...]) -> "Factors":
        return Factors(self.outer.transpose(order), self.inner.transpose(order))

    @property
    def axes(self) -> set[int]:
        """The axes along which the factors differ."""
        return {axis for array in self for axis, size in enumerate(array.shape) if size > 1}


def find_factors(weight: np.ndarray) -> Factors | None:
    """Find the fewest factors with which no element loses its bits: along one axis, or two."""
    axes = [axis for axis, size in enumerate(weight.shape) if size > 1]
    axes = axes if len(axes) <= 3 else axes[:2]  # a convolution's channels
    unit = np.full((1,) * weight.ndim, 1 / FLOAT16.top, "float32")
    choices = [*((axis,) for axis in axes), *itertools.pairwise(axes)]
    for first, *second in choices if len(axes) > 1 else ():
        outer = _leading_powers(weight, first)
        inner = np.maximum(_leading_powers(weight, second[0], outer), 2.0**-100) if second else 1
        factors = Factors(outer, unit * inner)
        if all(survives_underflow(piece, FLOAT16) for _, piece in _divided(weight, *factors)):
            return factors
    return None


def _divided(weight: np.ndarray, *factors: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    for rows, piece in placed_pieces(weight):
        for factor in factors:
            piece = piece / (factor[rows] if len(factor) > 1 else factor)
        yield rows, piece


def _leading_powers(weight: np.ndarray, axis: int, *factors: np.ndarray) -> np.ndarray:
    """Find the power of two at or below the largest finite element, for each place on the axis."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    peaks = np.zeros([n if at == axis else 1 for at, n in enumerate(weight.shape)], "float32")
    for rows, piece in _divided(weight, *factors):
        sizes = np.abs(piece)
        sizes[~np.isfinite(sizes)] = 0
        own = peaks if axis else peaks[rows]
        np.maximum(own, sizes.max(others, keepdims=True), out=own)
    peaks = np.where(peaks > 0, peaks, peaks.max(initial=0))  # any will do for a line of zeros
    return np.ldexp(np.float32(0.5), np.frexp(peaks)[1])
