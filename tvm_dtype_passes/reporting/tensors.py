"""One row of a report."""

from typing import NamedTuple

from ..analysis.intervals import Interval


class Tensor(NamedTuple):
    name: str
    op: str  # or "input", or "constant"
    before: str
    after: str
    range: Interval  # as the samples showed it, or else as proved
    verdict: str
    reason: str
    scale: float  # it is stored divided by this
