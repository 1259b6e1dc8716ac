"""Follows the small integer tensors that hold sizes, where those sizes are symbolic.

Each element is a number, a dimension, or None where it is not known before the model runs.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import dims
from ..graph.dims import Dim
from ..graph.program import Node, Value
from ..graph.signatures import Trait
from .kernels import KERNELS

_MAX_FOLLOWED = 64  # elements of a value that may be a shape
_MAX_COMPLEXITY = 24  # of an element, or each step could double its length
_FOLLOWED_DTYPES = ("int64", "int32", "bool")


def is_nonnegative(dim: Dim | None) -> bool:
    return dim is not None and dims.is_at_most(0, dim)


def follow(node: Node, elements: Callable[[Value], np.ndarray]) -> np.ndarray | None:
    """The elements of a node's result, where it works on shapes."""
    if not all(map(may_be_shape, (*node.inputs, *node.outputs))):
        return None
    operands = [elements(x) for x in node.inputs]
    if node.op == "where":
        result = np.frompyfunc(_choose, 3, 1)(*operands)
    elif node.op == "cast":
        result = _each(_is_nonzero if node.output.dtype == "bool" else dims.normal, *operands)
    elif node.op in _RULES:
        result = _each(_RULES[node.op], *operands)
    elif node.op in ("sum", "prod") and None not in operands[0]:
        result = _each(dims.normal, KERNELS[node.op](*operands, **node.attrs))
    elif node.op == "take" and node.inputs[1].constant is not None:
        result = KERNELS["take"](operands[0], node.inputs[1].constant, **node.attrs)
    elif (node.has(Trait.VIEW) and len(node.outputs) == 1) or node.op in ("broadcast_to", "concat"):
        result = KERNELS[node.op](*operands, **node.attrs)
    else:
        return None
    return np.asarray(result, object)


def may_be_shape(x: Value) -> bool:
    is_small = dims.is_static(x.shape) and dims.size(x.shape) <= _MAX_FOLLOWED
    return is_small and x.dtype in _FOLLOWED_DTYPES


def _each(rule: Callable[..., Any], *operands: np.ndarray) -> Any:
    def apply(*items: Any) -> Any:
        result = None if None in items else rule(*items)
        if result is None or isinstance(result, bool):
            return result
        return dims.normal(result) if dims.complexity(result) <= _MAX_COMPLEXITY else None

    return np.frompyfunc(apply, len(operands), 1)(*operands)


def _is_nonzero(item: Dim) -> bool | None:
    is_zero = _equal(item, 0)
    return None if is_zero is None else not is_zero


def _choose(condition: bool | None, a: Dim | None, b: Dim | None) -> Dim | None:
    return None if condition is None and a != b else a if condition else b


def _is_at_most(a: Dim, b: Dim) -> bool | None:
    """Whether `a <= b`, or None where that depends on the sizes."""
    return True if dims.is_at_most(a, b) else False if dims.is_at_most(b + 1, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if dims.is_at_most(a + 1, b) or dims.is_at_most(b + 1, a) else None


def _by_nonzero(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: rule(a, b) if _equal(b, 0) is False else None


def _truncated(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    """Follow a truncating division where nothing is negative, so that it is one that floors."""
    return lambda a, b: rule(a, b) if is_nonnegative(a) and is_nonnegative(b - 1) else None


_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "divide": _truncated(operator.floordiv),
    "floor_divide": _by_nonzero(operator.floordiv),
    "mod": _truncated(operator.mod),
    "floor_mod": _by_nonzero(operator.mod),
    "equal": _equal,
    "less": lambda a, b: _is_at_most(a + 1, b),
    "less_equal": _is_at_most,
    "greater": lambda a, b: _is_at_most(b + 1, a),
    "greater_equal": lambda a, b: _is_at_most(b, a),
    "logical_not": operator.not_,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
}
