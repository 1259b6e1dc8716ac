"""What an op needs of its operands' sizes, such as that two of them are equal.

A constraint that is known to fail is an `Error` at once. One on symbolic sizes becomes a
"require" node, which the interpreter and compiled code test before the op runs.
"""

import functools
from contextvars import ContextVar
from typing import Any, TypeAlias

from ..errors import Error
from . import dims
from .dims import Dim

# The attributes of a "require" node. `excess` must not be positive. `problem` says what is wrong
# if it is, and has a `{}` for each of `shown`.
Constraint: TypeAlias = dict[str, Any]

# Where those go that only a run can settle, while `builder.checking_shapes` collects them.
UNSETTLED: ContextVar[list[Constraint] | None] = ContextVar("constraints", default=None)


def at_most(a: Dim, b: Dim, problem: str, *shown: Any) -> None:
    excess = dims.normal(a - b)
    if isinstance(excess, int):
        test(excess, problem, shown)
    elif not dims.is_at_most(excess, 0) and (found := UNSETTLED.get()) is not None:
        found.append({"excess": excess, "problem": problem, "shown": shown})


def equal(a: Dim, b: Dim, problem: str, *shown: Any) -> None:
    if a != b:
        at_most(_distance(a, b), 0, problem, *shown)


def stretches(size: Dim, full: Dim, problem: str, *shown: Any) -> None:
    """Require that `size` broadcasts to `full`: it is 1, or `full` already."""
    if size not in (1, full):
        at_most(_nearer(size, full), 0, problem, *shown)


def is_equality(excess: Dim, a: Dim, b: Dim) -> bool:
    """Whether a constraint with this excess is that `a` equals `b`."""
    return bool(excess == _distance(a, b))


def test(excess: int, problem: str, shown: tuple[Any, ...]) -> None:
    if excess > 0:
        raise Error(problem.format(*shown))


@functools.lru_cache(1024)  # SymPy takes milliseconds for each, and layers repeat them
def _distance(a: Dim, b: Dim) -> Dim:
    return dims.maximum(dims.normal(a - b), dims.normal(b - a))


@functools.lru_cache(1024)
def _nearer(size: Dim, full: Dim) -> Dim:
    return dims.minimum(_distance(size, 1), _distance(size, full))
