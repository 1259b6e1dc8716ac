"""Proves inequalities between symbolic sizes, and defines their minimum and maximum.

SymPy's own `Min` and `Max` compare their arguments by general means, which takes time exponential
in their nesting. A proof here takes a bounded number of steps, and may therefore fail to be found.
"""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import TypeAlias

import sympy

Expr: TypeAlias = sympy.Expr
Interval: TypeAlias = tuple[Fraction | float, Fraction | float]

_MAX_PROOF_STEPS = 48
_cached = functools.lru_cache(2**14)


class _Extreme(sympy.Function):
    """A minimum or maximum of whole numbers, in a fixed order, with none known to be needless."""

    is_integer = True
    sign: int  # 1 if the largest argument wins, and -1 if the smallest does

    @classmethod
    def eval(cls, *given: Expr) -> Expr:
        flat = (part for x in given for part in (x.args if isinstance(x, cls) else [x]))
        kept = sorted(set(flat), key=functools.cmp_to_key(sympy.Basic.compare))
        for x in reversed(kept.copy()):
            if any(y is not x and is_never_positive(cls.sign * (x - y)) for y in kept):
                kept.remove(x)
        if len(kept) == 1:
            return kept[0]
        return None if tuple(kept) == given else cls(*kept, evaluate=False)


class Max(_Extreme):
    sign = 1


class Min(_Extreme):
    sign = -1


_PIECEWISE = Max, Min, sympy.floor, sympy.Mod


@_cached
def complexity(size: Expr) -> int:
    """How many minima, maxima, divisions and remainders it takes to write a size out."""
    return isinstance(size, _PIECEWISE) + sum(map(complexity, size.args))


@_cached
def is_never_positive(size: Expr) -> bool:
    """Whether a whole number is proved to be at most 0, whatever its symbols stand for."""
    return _is_below_one(size, iter(range(_MAX_PROOF_STEPS)))


def _is_below_one(bound: Expr, steps: Iterator[int]) -> bool:
    """Replaces the outermost minimum, maximum or division by its bounds, so that terms cancel."""
    low, high = _interval(bound)
    if high < 1 or low >= 1 or next(steps, None) is None:
        return high < 1
    term = max(sympy.Add.make_args(bound), key=complexity)
    part = max(sympy.Mul.make_args(term), key=complexity)
    if not isinstance(part, Max | Min | sympy.floor):
        return False
    factor = term / part
    least, most = _interval(factor)
    if least < 0 < most:
        return False

    def holds_with(replacement: Expr) -> bool:
        terms = (factor * x for x in sympy.Add.make_args(replacement))
        return _is_below_one(sympy.Add(bound, -term, *terms), steps)

    if isinstance(part, _Extreme):
        return (all if (least >= 0) == (part.sign > 0) else any)(map(holds_with, part.args))
    (quotient,) = part.args
    divisor = quotient.as_numer_denom()[1]
    return divisor.is_Integer and holds_with(quotient if least >= 0 else quotient - 1 + 1 / divisor)


@_cached
def _interval(size: Expr) -> Interval:
    if size.is_Rational:
        return Fraction(size.p, size.q), Fraction(size.p, size.q)
    if size.is_Symbol:
        return 0, math.inf
    parts = list(map(_interval, size.args))
    lows, highs = [low for low, _ in parts], [high for _, high in parts]
    match size:
        case sympy.Add():
            return sum(lows), sum(highs)
        case sympy.Mul():
            return functools.reduce(_product, parts)
        case Max():
            return max(lows), max(highs)
        case Min():
            return min(lows), min(highs)
        case sympy.floor():
            low, high = (x if math.isinf(x) else math.floor(x) for x in parts[0])
            return low, high
        case sympy.Mod() if lows[1] > 0:
            return 0, highs[1] - 1
        case sympy.Pow() if size.exp.is_Integer and size.exp > 0:
            return functools.reduce(_product, parts[:1] * int(size.exp))
        case sympy.Pow() if size.exp.is_negative and lows[0] >= 1:
            return 0, 1
    return -math.inf, math.inf


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)
