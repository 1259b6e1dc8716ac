"""What a module carries for us in its spans: a tensor's name, and a mark on the op that gives it.

A span with a line is a place in a script. Ours have line 0, and the marks are their column.
"""

from typing import Any

import tvm

from ..graph.program import Node, Role, Value
from ..graph.signatures import Trait, ops_with

OURS = 1  # the node has another role than MODEL, and its op says which
IN_RANGE = 2  # a take that wraps round only because compiled code cannot raise an error
KEEPS_NAN = 4  # an op such as relu that was imported, and so means NaN where TVM's gives a number
_MARKED_ROLES = {Role.LEGALIZED: 8, Role.GUARD: 16}  # any op may have these

_ROLES = {
    **dict.fromkeys(["max", "min", *ops_with(Trait.DIVISION)], Role.LEGALIZED),
    **dict.fromkeys(["identity", "barrier"], Role.BLOCKER),
    **dict.fromkeys(["multiply", "power"], Role.RUNTIME_SCALE),
    "add": Role.ZERO_POINT,
}


def role_of(node: Node, marks: int) -> Role:
    if not marks & OURS:
        return Role.MODEL
    for role, mark in _MARKED_ROLES.items():
        if marks & mark:
            return role
    is_scale = node.op == "divide" and node.output.dtype == "float32"
    return Role.RUNTIME_SCALE if is_scale else _ROLES.get(node.op, Role.CONVERSION)


def drops_nan(node: Node, marks: int) -> bool:
    return node.has(Trait.LOSES_NAN) and not marks & KEEPS_NAN


def span(value: Value) -> Any:
    marks = 0
    if node := value.producer:
        marks = OURS * (node.role is not Role.MODEL) | _MARKED_ROLES.get(node.role, 0)
        marks |= IN_RANGE * (node.attrs.get("mode") == "raise")
        marks |= KEEPS_NAN * (node.has(Trait.LOSES_NAN) and not node.drops_nan)
    return span_named(value.name, marks)


def span_named(name: str, marks: int = 0) -> Any:
    return tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, marks, marks)


def name_in(expr: Any) -> str:
    found = expr.span
    return str(found.source_name.name) if found is not None and found.line == 0 else ""


def marks_on(expr: Any) -> int:
    found = expr.span
    marks = 0 if found is None else found.column
    return marks if marks and found.line == 0 else 0
