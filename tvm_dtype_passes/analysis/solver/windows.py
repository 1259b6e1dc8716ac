"""Finds the powers of two under which a tensor fits, and still keeps its bits."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ...formats import Format
from ..facts import Facts
from .problem import Mode

HEADROOM = 64  # over the samples. In flan-t5-small a rare token takes a tensor to 50 times its size
LEAST_HEADROOM = 4
_FAR = 120  # an exponent past any that is needed


class Window(NamedTuple):
    """The exponents that suit a tensor.

    It fits from `least` on, has headroom from `low` on, and loses bits past `high`.
    From `proved` on, it fits on every input.
    """

    least: float
    low: float
    high: float
    proved: float

    @property
    def is_empty(self) -> bool:
        return not self.low <= self.high

    def admits(self, exponent: float) -> bool:
        return self.least <= exponent <= self.high

    def nearest(self, exponent: float) -> float:
        return max(min(exponent, self.high), self.low)

    def up_to(self, high: float) -> "Window":
        return self._replace(high=min(self.high, high))

    def without_headroom(self) -> "Window":
        """Admit the exponent 0 if the tensor fits under it, however narrowly."""
        return self._replace(low=min(self.low, 0)) if self.least <= 0 else self


ANY, ONLY_ZERO = Window(-_FAR, -_FAR, _FAR, -_FAR), Window(0, 0, 0, 0)


def intersection(windows: Iterable[Window]) -> Window:
    least, low, high, proved = zip(ANY, *windows)
    return Window(max(least), max(low), min(high), max(proved))


def fitting(peak: float, target: Format) -> float:
    """Find the least exponent under which this number fits."""
    if not 0 < peak < math.inf:
        return math.inf if peak else -_FAR
    return max(math.ceil(math.log2(max(peak / target.largest, 2.0**-_FAR))), -_FAR)


def keeping(tolerance: float, target: Format) -> float:
    """Find the largest exponent under which underflow takes no more than this."""
    if not 0 < tolerance < math.inf:
        return _FAR if tolerance else -math.inf
    return min(math.floor(math.log2(tolerance) - math.log2(target.loss)), _FAR)


def proved_window(peak: float, tolerance: float, target: Format) -> Window:
    least = fitting(peak, target)
    return Window(least, least, keeping(tolerance, target) if peak else _FAR, least)


def window_of(facts: Facts, mode: Mode, target: Format) -> Window:
    """Find a tensor's window. A proof replaces the samples' headroom, unless it scales more."""
    if target.has_full_range:
        is_huge = facts.is_constant and facts.bound.peak > target.largest
        return proved_window(math.inf, 0, target) if is_huge else ONLY_ZERO
    proved = proved_window(facts.bound.peak, facts.tolerance.assured, target)
    if mode is Mode.PROVED or facts.observed is None or facts.is_constant:
        return proved
    peak = facts.observed.peak
    high = proved.high if peak else max(proved.high, 0)
    least = fitting(peak * LEAST_HEADROOM, target)
    low = max(min(fitting(peak * HEADROOM, target), high), least) if peak else 0
    if mode is Mode.NARROW_ONLY:
        least = fitting(peak, target)
    low = proved.low if proved.low <= max(low, min(high, 0)) else low
    window = Window(min(least, low), low, high, proved.low)
    return window.without_headroom() if facts.is_synthetic else window
