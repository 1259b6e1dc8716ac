"""What each float dtype can represent, and which of them a plan narrows to which."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from . import dtypes


class Format(NamedTuple):
    name: str
    bits: int  # significant ones
    largest: float
    smallest_normal: float

    @property
    def loss(self) -> float:
        """The most that underflow takes from a number."""
        return self.smallest_normal * 2.0**-self.bits

    @property
    def negligible(self) -> float:
        """The share of a number that is an eighth of what rounding may take from it."""
        return 2.0 ** -(self.bits + 3)

    @property
    def top(self) -> float:
        """The target of scaling: a largest element goes between this and twice this."""
        return 2.0 ** (round(np.log2(self.largest)) - 2)

    @property
    def smallest_precise(self) -> float:
        """The least subnormal number that has as many bits as bfloat16's eight."""
        return self.smallest_normal * 2.0 ** (BFLOAT16.bits - self.bits)

    @property
    def has_full_range(self) -> bool:
        """Whether it has float32's exponents, and so needs neither bounds nor scales."""
        return self.smallest_normal <= FLOAT32.smallest_normal


def _described(name: str) -> Format:
    bits = ml_dtypes.finfo(name).nmant + 1
    return Format(name, bits, dtypes.limits(name)[1], dtypes.smallest_normal(name))


FORMATS = {name: _described(name) for name in dtypes.FLOATS}
FLOAT16, BFLOAT16, FLOAT32 = (FORMATS[name] for name in ("float16", "bfloat16", "float32"))


class Narrowing(NamedTuple):
    """Each tensor of one of the `sources` is to become `target`, or else float32."""

    sources: tuple[str, ...]
    target: Format

    @property
    def unrounded(self) -> tuple[str, ...]:
        """The dtypes whose rounding a plan takes out of its source."""
        return tuple(dtype for dtype in self.sources if dtype in dtypes.HALVES)

    def rounds(self, dtype: str) -> bool:
        """Whether the target may take bits from such a tensor, which is read as if it were wide."""
        return dtype in self.sources and FORMATS[dtype].bits >= self.target.bits


LEGALIZING = Narrowing(("bfloat16",), FLOAT16)


def mixing(target: str) -> Narrowing:
    return Narrowing(("float32", *dtypes.HALVES), FORMATS[target])


def with_bits(array: np.ndarray, bits: int) -> np.ndarray:
    """Round float64 numbers to so many significant bits, with no limit to their range."""
    if (dropped := 53 - bits) <= 0:
        return array
    codes = np.atleast_1d(array).view("int64")  # NumPy is several times quicker on these
    rounded = codes >> dropped
    rounded &= 1  # a tie goes to the even side
    rounded += codes
    rounded += 2 ** (dropped - 1) - 1
    rounded &= -(2**dropped)
    result = rounded.view("float64").reshape(np.shape(array))
    np.copyto(result, array, where=np.isnan(array))
    return result
