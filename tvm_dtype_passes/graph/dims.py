"""Dimensions: an int, or a SymPy expression over sizes that are known only at run time."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import sympy

from . import size_bounds
from .size_bounds import Max, Min

Symbol: TypeAlias = sympy.Symbol
Dim: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Dim, ...]
T = TypeVar("T")


def symbol(name: str) -> Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def fresh(hint: str = "n") -> Symbol:
    """A symbol that equals no other."""
    return sympy.Dummy(hint, integer=True, nonnegative=True)


def is_symbol(dim: Dim) -> bool:
    return isinstance(dim, sympy.Symbol)


def is_named(dim: Dim) -> bool:
    return is_symbol(dim) and not isinstance(dim, sympy.Dummy)


def is_static(dims: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def normal(dim: Dim) -> Dim:
    """One canonical form for equal dimensions, and an int for a number."""
    if isinstance(dim, sympy.Expr):
        expanded = _expanded(dim)
        return int(expanded) if expanded.is_number else expanded
    return int(dim)


@functools.lru_cache(2**14)
def _expanded(dim: sympy.Expr) -> sympy.Expr:
    return dim.expand().replace(sympy.floor, _merged_floor).expand()


def _merged_floor(quotient: sympy.Expr) -> Dim:
    """Make a chain of strides one division: `(a // m + b) // n` is `(a + b * m) // (m * n)`."""
    numerator, divisor = quotient.as_numer_denom()
    terms = sympy.Add.make_args(numerator)
    inner = [term for term in terms if isinstance(term, sympy.floor)]
    if len(inner) == 1 and divisor.is_Integer and numerator.is_integer:
        quotient = (numerator - inner[0] + inner[0].args[0]) / divisor
    return sympy.floor(quotient)


def is_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is proved for all sizes."""
    excess = normal(a - b)
    return excess <= 0 if isinstance(excess, int) else size_bounds.is_never_positive(excess)


def complexity(dim: Dim) -> int:
    """Count the piecewise steps of the most deeply nested term. Sums and products add none."""
    parts = dim.atoms(sympy.Function) if isinstance(dim, sympy.Expr) else ()
    return max(map(size_bounds.complexity, parts), default=0)


def minimum(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_static((a, b)) else normal(Min(normal(a), normal(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_static((a, b)) else normal(Max(normal(a), normal(b)))


def size(dims: Iterable[Dim]) -> Dim:
    return normal(math.prod(dims))


def symbols_in(item: Any) -> set[Symbol]:
    """The symbols of a dimension, or of nested sequences of them."""
    if isinstance(item, tuple | list):
        return set().union(*map(symbols_in, item))
    return item.free_symbols if isinstance(item, sympy.Expr) else set()


def maxima_in(dim: Dim) -> list[tuple[Dim, Dim]]:
    """Each maximum within a dimension, paired with each of the sizes that it chooses from."""
    found = dim.atoms(Max) if isinstance(dim, sympy.Expr) else ()
    return [(maximum, normal(size)) for maximum in sorted(found, key=str) for size in maximum.args]


def map_symbolic(item: Any, function: Callable[[sympy.Expr], Any]) -> Any:
    """Apply a function to each symbolic dimension in nested tuples, or in a node's attributes."""
    if isinstance(item, dict):
        return {key: map_symbolic(part, function) for key, part in item.items()}
    if isinstance(item, tuple):
        return tuple(map_symbolic(part, function) for part in item)
    return function(item) if isinstance(item, sympy.Expr) else item


def substitute(item: Any, sizes: Mapping[Symbol, Dim]) -> Any:
    return map_symbolic(item, lambda dim: normal(dim.xreplace(sizes)))


def slice_bounds(length: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first index and the element count of `x[start:stop:step]`."""
    if is_static(bound for bound in (length, start, stop) if bound is not None):
        indices = range(length)[start:stop:step]
        return indices.start if indices else 0, len(indices)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp(bound: Dim | None, default: Dim) -> Dim:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= 2**31 - 1:  # exporters' "to the end"
            return high if bound > 0 else low
        from_end = -maximum(-1, minimum(bound, 0))  # 1 for a negative bound, else 0
        return minimum(maximum(normal(bound + from_end * length), low), high)

    first, last = (low, high) if step > 0 else (high, low)
    first, last = clamp(start, first), clamp(stop, last)
    span = normal(last - first if step > 0 else first - last)
    count = maximum(normal((span + abs(step) - 1) // abs(step)), 0)
    return normal(first), count


def translate(dim: Dim, leaf: Callable[[Dim], T], combine: Callable[[str, T, T], T]) -> T:
    """Rebuild a dimension from its ints and symbols, with integer ops by their neutral names."""

    def visit(part: Dim) -> T:
        if isinstance(part, int | sympy.Integer | sympy.Symbol):
            return leaf(normal(part))
        fraction = part.args[0] if isinstance(part, sympy.floor) else part
        numerator, denominator = fraction.as_numer_denom()
        if denominator != 1:
            return combine("floor_divide", visit(numerator), visit(denominator))
        if isinstance(part, sympy.floor):
            return visit(numerator)
        if isinstance(part, sympy.Pow):
            name, operands = "multiply", [part.base] * int(part.exp)
        else:
            name, operands = _OPS[type(part)], part.args
        return functools.reduce(functools.partial(combine, name), map(visit, operands))

    return visit(dim)


_OPS = {
    sympy.Add: "add",
    sympy.Mul: "multiply",
    Min: "minimum",
    Max: "maximum",
    sympy.Mod: "floor_mod",
}
