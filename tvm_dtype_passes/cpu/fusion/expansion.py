"""Before fusion: composite ops become the simple ones that have rules, and sizes get related."""

import functools
from typing import Any

from ...errors import Error
from ...graph import dims
from ...graph.builder import op
from ...graph.casts import cast
from ...graph.graph import Node, Program, Value
from ...graph.indexing import along, narrow
from ...graph.plan import Plan
from ...ops.definitions import DEFINITIONS, Definition
from ...ops.shapes import SHAPES
from ...ops.signatures import NORMS
from .rules import FLOATS, RULES


def expand(program: Program) -> Program:
    replaced = {
        node: _EXPANSIONS[node.op]
        for node in program.walk()
        if node.op in _EXPANSIONS and _is_expandable(node)
    }
    return Plan(replaced=replaced, keep_storage=True).apply(program)


def relate_sizes(program: Program) -> None:
    """Relay gives each result sizes of its own. Say instead how they follow from the operands'."""
    for node in program.walk():
        if node.op not in SHAPES or node.op not in (*RULES, *_EXPANSIONS) or "shape" in node.attrs:
            continue
        orders = [*(node.attrs.get("layouts") or ()), node.attrs.get("layout") or ()]
        plain = all(list(order) == sorted(order) for order in orders)
        if dims.is_static(node.output.shape) or not plain or node.attrs.get("overhang"):
            continue
        try:
            shape = SHAPES[node.op](*(value.shape for value in node.inputs), **node.attrs)
        except Error:
            continue
        known = dims.symbols_in([value.shape for value in node.inputs])
        if len(shape) == node.output.rank and node.op not in ("bias_add", "prelu"):
            node.output.shape = tuple(
                dims.normal(new) if dims.is_symbol(old) and old not in known else old
                for old, new in zip(node.output.shape, shape)
            )


def _is_expandable(node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    if any(value.dtype != node.output.dtype or 0 in value.shape for value in values):
        return False
    if node.op == "power":
        exponent = node.inputs[1].constant
        if exponent is None or exponent.shape or exponent not in (1, 2, 3, 4):
            return False
    if node.op in ("adaptive_avg_pool", "adaptive_max_pool") and set(node.attrs["sizes"]) != {1}:
        return False
    return node.output.dtype in FLOATS and node.inputs[0].rank > 0


def _in_float32(definition: Definition) -> Definition:
    return lambda node, x, *rest: cast(definition(node, cast(x, "float32"), *rest), x.dtype)


def _softmax(node: Node, x: Value) -> Value:
    row: dict[str, Any] = {"axes": (node.attrs["axis"],), "keepdims": True}
    shifted = x - op.max(x, **row)
    powers = op.exp(shifted)
    total = op.sum(powers, **row)
    return powers / total if node.op == "softmax" else shifted - op.log(total)


def _power(node: Node, x: Value, exponent: Value) -> Value:
    assert exponent.constant is not None
    return functools.reduce(op.multiply, [x] * int(exponent.constant))


def _along_axis(node: Node, x: Value, vector: Value) -> Value:
    vector = along(vector, [node.attrs["axis"]], x.rank)
    return x + vector if node.op == "bias_add" else op.where(x > 0, x, x * vector)


def _split(node: Node, x: Value) -> list[Value]:
    axis, starts = node.attrs["axis"], (0, *node.attrs["starts"])
    return [narrow(x, axis, start, part.shape[axis]) for start, part in zip(starts, node.outputs)]


_EXPANSIONS: dict[str, Definition] = {
    **{name: DEFINITIONS[name] for name in (*NORMS, "gelu", "gelu_tanh", "silu", "square")},
    **dict.fromkeys(["softmax", "log_softmax"], _in_float32(_softmax)),
    **dict.fromkeys(["bias_add", "prelu"], _along_axis),
    "power": _in_float32(_power),
    "leaky_relu": lambda node, x: op.where(x > 0, x, x * node.attrs["alpha"]),
    "adaptive_avg_pool": lambda node, x: op.mean(x, axes=node.attrs["axes"], keepdims=True),
    "adaptive_max_pool": lambda node, x: op.max(x, axes=node.attrs["axes"], keepdims=True),
    "split": _split,
}
