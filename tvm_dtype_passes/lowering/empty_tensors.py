"""Keeps empty tensors away from TVM, which fails on them or returns memory that it never wrote."""

import math
from collections.abc import Callable

from .. import dtypes
from ..graph import dims
from ..graph.builder import op, repeat
from ..graph.casts import cast
from ..graph.dims import Dim
from ..graph.indexing import broadcast, scalar
from ..graph.plan import Plan
from ..graph.program import Node, Program, Value
from . import long_sums

# What each op gives when it has no terms, by the dtype of its result.
_OF_NOTHING: dict[str, Callable[[str], float]] = {
    **dict.fromkeys(["sum", "any", "matmul", "conv", "conv_transpose"], lambda dtype: 0),
    **dict.fromkeys(["prod", "all"], lambda dtype: 1),
    **dict.fromkeys(["mean", "variance", "std"], lambda d: math.nan if dtypes.is_float(d) else 0),
    "max": lambda dtype: dtypes.extremes(dtype)[0],
    "min": lambda dtype: dtypes.extremes(dtype)[1],
}


def without_empty_ops(program: Program) -> Program:
    """Replace each op that is known to have nothing to compute, or nothing to compute it from."""
    plan = Plan()
    for node in program.walk():
        if node.kind in ("control", "opaque") or node.op == "full" or not node.outputs:
            continue
        if all(0 in value.shape for value in node.outputs) and not _indexes_nothing(node):
            plan.replaced[node] = lambda node, *_: [_filled(value, 0) for value in node.outputs]
        elif _term_count(node) == 0:
            plan.replaced[node] = lambda node, *_: _filled(node.output, _of_nothing(node))
        elif node.op in _WITHOUT_PARTS and any(0 in value.shape for value in node.inputs):
            plan.replaced[node] = _WITHOUT_PARTS[node.op]
    return plan.apply(program)


def with_empty_sums_filled(program: Program, by_tvm: Callable[[Node], bool]) -> Program:
    """Give the right result to each sum of TVM's that may turn out to have no terms."""

    def filled(node: Node, *operands: Value) -> Value:
        (result,) = repeat(node, operands, [node.output.dtype])
        return op.where(scalar(_term_count(node)) > 0, result, _of_nothing(node))

    sums = (node for node in program.walk() if not dims.is_static([_term_count(node)]))
    return Plan(replaced=dict.fromkeys(filter(by_tvm, sums), filled)).apply(program)


def _term_count(node: Node) -> Dim:
    return long_sums.term_count(node) if node.op in _OF_NOTHING else 1


def _of_nothing(node: Node) -> float:
    return _OF_NOTHING[node.op](node.output.dtype)


def _indexes_nothing(node: Node) -> bool:
    """Whether it has indices that are still to be tested, though they select no elements."""
    return node.op == "take" and node.attrs["mode"] == "raise" and 0 not in node.inputs[1].shape


def _filled(like: Value, number: float) -> Value:
    return op.full(number, shape=like.shape, dtype=like.dtype)


def _concat(node: Node, *parts: Value) -> Value:
    rest = [part for part in parts if 0 not in part.shape]
    return op.concat(*rest, **node.attrs) if len(rest) > 1 else rest[0]


_WITHOUT_PARTS: dict[str, Callable[..., Value]] = {
    "concat": _concat,
    "pad": lambda node, x, fill: broadcast(cast(fill, x.dtype), node.output.shape),
    "scatter_elements": lambda node, x, indices, updates: x,
}
