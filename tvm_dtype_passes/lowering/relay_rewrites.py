"""Puts a copy in the way of each rewrite that stock Relay gets wrong.

A plain copy stops the rewrites of Relay's graph, and fuses away. A barrier stops those of fused
code, in which TVM takes floats for real numbers. Any Relay module that we write may go to a stock
build, so this pass runs before each is written.
"""

from collections.abc import Hashable

import numpy as np

from ..dtypes import INTEGERS
from ..graph import dims
from ..graph.builder import in_role, op, repeat
from ..graph.plan import Plan
from ..graph.program import Node, Program, Role, Value
from ..graph.signatures import Trait

_MOST_TERMS = 24  # in the fused expression that ends in a guard


def block_faulty_rewrites(program: Program) -> Program:
    consumers = program.consumers()

    scaled: set[Value] = set()
    for node in reversed(list(program.walk())):
        passes_scale = (node.has(Trait.SUM) or node.op == "relu") and node.output in scaled
        if passes_scale or node.op in ("multiply", "divide", "batch_norm"):
            scaled.update(node.inputs)

    def is_at_risk(node: Node) -> bool:
        if node.kind == "product":
            # FoldScaleAxis would multiply float16 weights by a float32 scale, and not type-check.
            return node.inputs[1].dtype != node.output.dtype and node.output in scaled
        if node.op == "clip":  # SimplifyExpr would merge two, though their ranges may not meet
            return any(user.op == "clip" for user in consumers[node.output])
        if _applies_scalar(node):  # it would combine two scalars first, which rounds otherwise
            users = (user for user in consumers[node.output] if _applies_scalar(user))
            return any((node.op, user.op) != ("multiply", "add") for user in users)
        # SimplifyExpr drops the first of two casts if it loses no bits, though it may lose values.
        feeds_cast = node.op == "cast" and any(n.op == "cast" for n in consumers[node.output])
        return feeds_cast and _loses_values(node.inputs[0].dtype, node.output.dtype)

    plan = Plan(replaced={n: _with_copy for n in program.walk() if is_at_risk(n)})
    forms = _value_numbers(program)
    apart = *_negated_comparisons(program, forms), *_large_guards(program)
    for node in *apart, *_for_tensor_cores(program, consumers):
        if any(user.op != "barrier" for user in consumers[node.output]):
            plan.replaced[node] = _before_barrier
    plan.replaced |= {n: _behind_barrier for n in program.walk() if _would_cancel(n, forms)}
    return plan.apply(program)


def _loses_values(source: str, dtype: str) -> bool:
    return source in INTEGERS and (source.endswith("64") or not np.can_cast(source, dtype))


def _applies_scalar(node: Node) -> bool:
    if node.op not in ("add", "multiply") or node.output.dtype not in ("float32", "float64"):
        return False
    return any(value.constant is not None and value.constant.size == 1 for value in node.inputs)


def _value_numbers(program: Program) -> dict[Value, int]:
    """Number the values, so that those that may be one expression in fused code get the same."""
    numbers: dict[Hashable, int] = {}
    forms: dict[Value, int] = {}
    for value in program.values():
        node, key = value.producer, None
        if node and _is_copy(node):
            forms[value] = forms[node.inputs[0]]
            continue
        if node and node.kind in ("elementwise", "move") and node.op != "barrier":
            key = (node.op, *(forms[operand] for operand in node.inputs))
        elif value.constant is not None and value.constant.size == 1:
            key = ("scalar", float(value.constant.item()))
        forms[value] = numbers.setdefault(key or value, len(numbers))
    return forms


def _is_copy(node: Node) -> bool:
    """Whether it rearranges or converts its operand, and fusion sees through it."""
    is_view = node.has(Trait.VIEW) and node.op != "barrier"
    return is_view or node.op in ("cast", "broadcast_to", "full")


def _large_guards(program: Program) -> list[Node]:
    """Find where to cut chains of guards, which grow exponentially as fusion repeats operands."""
    sizes: dict[Value, int] = {}
    found = []
    for node in program.walk():
        if node.kind in ("elementwise", "move") and node.op != "barrier":
            size = min(1 + sum(sizes.get(value, 1) for value in node.inputs), _MOST_TERMS)
            if size == _MOST_TERMS and node.role is Role.GUARD:
                found.append(node)
            else:
                sizes.update(dict.fromkeys(node.outputs, size))
    return found


def _for_tensor_cores(program: Program, consumers: dict[Value, list[Node]]) -> list[Node]:
    """Find the batched float16 products, whose CUDA schedule fails if any node fuses with them."""
    return [
        node
        for node in program.walk()
        if node.op == "matmul" and (node.inputs[0].dtype, node.inputs[0].rank) == ("float16", 3)
        if node.output.dtype == "float32" or any(n.is_our_cast for n in consumers[node.output])
    ]


def _would_cancel(node: Node, forms: dict[Value, int]) -> bool:
    """Whether TVM would simplify it, as it does `x == x`, `x - x` and `(x + c) - c`."""
    if node.op not in ("subtract", "equal") or not node.inputs[0].is_float:
        return False

    def terms(value: Value) -> set[int]:
        addition = value.traced_back(_is_copy).made_by("add", "bias_add")
        parts = addition.inputs if addition and node.op == "subtract" else ()
        return {forms[term] for term in (value, *parts)}

    a, b = node.inputs
    is_folded = a.constant is not None and b.constant is not None
    return not is_folded and (forms[a] in terms(b) or forms[b] in terms(a))


def _negated_comparisons(program: Program, forms: dict[Value, int]) -> list[Node]:
    """Find the comparisons where TVM would take `not a < b` for `a >= b`, which a NaN is not."""
    negated: set[Value] = set()
    rivals: dict[frozenset[int], list[Node]] = {}
    for node in reversed(list(program.walk())):
        if node.has(Trait.COMPARISON) and node.inputs[0].is_float:
            rivals.setdefault(frozenset(forms[value] for value in node.inputs), []).append(node)
        elif node.op in ("logical_not", "logical_xor", "equal", "not_equal") or (
            node.op != "barrier" and negated.intersection(node.outputs)
        ):
            negated.update(value for value in node.inputs if value.dtype == "bool")

    def has_opposite(group: list[Node]) -> bool:
        """Whether TVM may take an `a >= b` for true in a branch where `a < b` is false."""
        ops = {node.op for node in group}
        return bool(ops & {"less", "greater"} and ops & {"less_equal", "greater_equal"})

    groups = rivals.values()
    return [n for group in groups for n in group if n.output in negated or has_opposite(group)]


def _again(node: Node, *operands: Value) -> Value:
    (result,) = repeat(node, operands, [node.output.dtype])
    result.name = node.output.name
    return result


def _with_copy(node: Node, *operands: Value) -> Value:
    result = _again(node, *operands)
    with in_role(Role.BLOCKER):
        # The VM cannot compile a product of a symbolic shape that is fused with a broadcast.
        is_symbolic = node.kind == "product" and not dims.is_static(result.shape)
        return op.barrier(result) if is_symbolic else op.identity(result)


def _barrier(value: Value) -> Value:
    with in_role(Role.BLOCKER):
        return op.barrier(value)


def _before_barrier(node: Node, *operands: Value) -> Value:
    return _barrier(_again(node, *operands))


def _behind_barrier(node: Node, a: Value, b: Value) -> Value:
    """Hide an operand that is no constant behind a copy. Fusion sees through a bare barrier."""
    is_constant = a.traced_back(_is_copy).constant is not None
    with in_role(Role.BLOCKER):
        apart = op.barrier(op.identity(b if is_constant else a))
    result = _again(node, a, apart) if is_constant else _again(node, apart, b)
    return _barrier(result) if node.op == "equal" else result  # it may be negated too
