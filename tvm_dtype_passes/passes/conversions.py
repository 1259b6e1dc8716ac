"""Converts a tensor from the form in which it is held to the one that a user wants."""

import functools
import math
from typing import Any

import numpy as np

from .. import dtypes
from ..analysis.magnitudes import pieces
from ..analysis.solver.problem import WIDE, Held, RuntimeScale, Solution
from ..formats import FLOAT16
from ..graph.builder import constant, in_role, once, op
from ..graph.casts import cast
from ..graph.indexing import reshape
from ..graph.program import Role, Value
from ..graph.spilling import evict
from ..lowering.definitions import unfused_maximum

_LONGEST_STEP = {"float16": 14, "float32": 120}  # of an exponent, for a factor that is normal
_MOST_GROWTH = 8  # of a float16 factor, whose underflow then stays negligible


class Converter:
    """Emits the casts and multiplications between two forms of a tensor.

    `old` is always a tensor of the planned program, and `x` what stands for it in the new one.
    constants: those that earlier plans for this program have converted. It gains this one's.
    """

    def __init__(self, solution: Solution, constants: dict[Any, Value]) -> None:
        self.held, self._constants = solution.held, constants
        self.target = solution.problem.narrowing.target
        self._is_for_tvm = solution.problem.support.wide_products
        self._measured: dict[RuntimeScale, Value] = {}  # its source, as that is held

    def operand(self, old: Value, x: Value, wanted: Held, is_narrow: bool = False) -> Value:
        """Convert an operand. With `is_narrow` a small constant rounds, even for a wide node."""
        held = self.held.get(old, Held(old.dtype))
        if old.constant is not None:
            if old not in self.held:  # each use of a small constant has its own
                dtype = self.target.name if is_narrow else wanted.dtype
                held = Held("float32" if wanted.scale else dtype, wanted.exponent)
            x = self.constant(old, held)
        return self.converted(old, x, held._replace(dtype=x.dtype), wanted)

    def constant(self, old: Value, held: Held) -> Value:
        if (key := (old, held.dtype, held.exponent, bool(held.factors))) not in self._constants:
            evict(old)
            array = old.array()
            array = held.factors.stored(array) if held.factors else _scaled(array, held)
            self._constants[key] = old if array is old.constant else constant(array, name=old.name)
        return self._constants[key]

    def converted(self, old: Value, x: Value, held: Held, wanted: Held) -> Value:
        if held[:3] == wanted[:3] and bool(held.factors) == bool(wanted.factors):
            return x
        return once((x, *wanted[:3]), functools.partial(self._convert, old, x, held, wanted))

    def _convert(self, old: Value, x: Value, held: Held, wanted: Held) -> Value:
        if held.factors:
            x = _widened(x) * constant(held.factors.inner) * constant(held.factors.outer)
            held = WIDE
        if (scale := wanted.scale) and scale is not held.scale and scale.source is old:
            self._measured.setdefault(scale, self.converted(old, x, held, scale.before or WIDE))
            x, held = self._measure(scale)[0], Held(self.target.name, 0, scale)
        if held.scale and held.scale is not wanted.scale:
            folded = min(max(held.exponent, 0), _LONGEST_STEP["float16"])
            with in_role(Role.RUNTIME_SCALE):
                factor = _times(self.scale(held.scale, x.rank), folded)
                x, held = _times(_widened(x), held.exponent - folded) * factor, WIDE
        if held.exponent != wanted.exponent:
            x = _widened(x) if wanted.dtype != self.target.name else x
            x = _times(x, held.exponent - wanted.exponent)
        return cast(x, wanted.dtype, any_nan=self._is_for_tvm, fold=False)

    def under(self, scale: RuntimeScale, x: Value, dtype: str, rank: int) -> Value:
        """Divides a float32 tensor, such as a bias, by a scale that was measured on another."""
        with in_role(Role.RUNTIME_SCALE):
            is_small = x.constant is not None and abs(x.constant).max() < scale.least
            if dtype == "float16" and is_small:
                # Both factors are below 1, and all biases share the one that a run finds.
                return constant(x.array() / scale.least, dtype) * self._least_over(scale, rank)
            divisor = self.scale(scale, rank)
            return cast(once((x, divisor), lambda: x / divisor), dtype)

    def scale(self, scale: RuntimeScale, rank: int | None = None) -> Value:
        """Give a run-time scale, in a shape that broadcasts to a tensor of this rank."""
        found = self._measure(scale)[1]
        return found if rank is None else _with_rank(found, scale.kept, rank)

    def _least_over(self, scale: RuntimeScale, rank: int) -> Value:
        found = once((scale, "least"), lambda: cast(scale.least / self.scale(scale), "float16"))
        return _with_rank(found, scale.kept, rank)

    def _measure(self, scale: RuntimeScale) -> tuple[Value, Value]:
        """Gives the measured tensor under its scale, and the scale."""
        measure = self._measure_again if scale.before else self._measure_first
        x = self._measured[scale]
        with in_role(Role.RUNTIME_SCALE):
            return once(scale, lambda: measure(scale, x, tuple(range(scale.kept, x.rank))))

    def _measure_first(
        self, scale: RuntimeScale, x: Value, axes: tuple[int, ...]
    ) -> tuple[Value, Value]:
        least = max(scale.least, dtypes.smallest_normal("float32"))
        found = op.scale_of(x, axes=axes, top=scale.top, least=least, signed=scale.is_signed)
        return cast(x / found, self.target.name), found

    def _measure_again(
        self, scale: RuntimeScale, x: Value, axes: tuple[int, ...]
    ) -> tuple[Value, Value]:
        """Measure under an earlier scale. The new one follows from the rounded divisor."""
        assert scale.before and scale.before.scale
        earlier, exponent = scale.before.scale, scale.before.exponent
        old = _times(self.scale(earlier, x.rank), exponent)
        peak = unfused_maximum(op.maximum(x, x * -1) if scale.is_signed else x, axes)
        divisor = op.maximum(_times(peak, -math.log2(scale.top)), self.target.smallest_normal)
        growth = scale.least / (earlier.least * 2.0**exponent) if earlier.least else math.inf
        if 1 / _MOST_GROWTH**4 < growth <= _MOST_GROWTH and not self._is_for_tvm:  # one node fewer
            divisor = op.maximum(divisor, self._least_over(earlier, x.rank) * growth)
        elif scale.least:
            divisor = op.maximum(divisor, cast(scale.least / old, x.dtype))
        return x / divisor, old * _widened(divisor)


def _with_rank(scale: Value, kept: int, rank: int) -> Value:
    shape = (*scale.shape[:kept], *[1] * (rank - kept))[:rank]
    return once((scale, "reshaped", rank), lambda: reshape(scale, shape))


def _widened(x: Value) -> Value:
    return cast(x, "float32", fold=False)


def _times(x: Value, exponent: float) -> Value:
    """Emit `x * 2**exponent`, in steps that the dtype holds."""
    count = math.ceil(abs(exponent) / _LONGEST_STEP[x.dtype]) if exponent else 0
    whole = [round(exponent * step / count) for step in range(count)]
    for start, stop in zip(whole, [*whole[1:], exponent]):
        x = once((x, "times", stop - start), functools.partial(x.__mul__, 2.0 ** (stop - start)))
    return x


def _scaled(array: np.ndarray, held: Held) -> np.ndarray:
    """Convert a constant to its form. A scalar, which may be an epsilon, never becomes zero."""
    if array.size == 1:
        array = dtypes.convert(array, "float64") * 2.0**-held.exponent
        least = 2 * FLOAT16.loss if held.dtype == "float16" else 0
        return dtypes.convert(np.sign(array) * np.maximum(np.abs(array), least), held.dtype)
    if not held.exponent or not array.size:
        return dtypes.convert(array, held.dtype)
    with np.errstate(all="ignore"):
        parts = [dtypes.convert(piece * 2.0**-held.exponent, held.dtype) for piece in pieces(array)]
    return np.concatenate(parts)
