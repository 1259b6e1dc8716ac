"""Keeps the floor of a logarithm, as in `log(max(x, 1e-10))`, where no scale holds that number."""

import functools

from ...graph.builder import op, repeat
from ...graph.casts import uncast
from ...graph.plan import Plan
from ...graph.program import Node, Program, Value
from ...reference.kernels import KERNELS


def with_exact_floors(program: Program) -> Program:
    """Gives whatever equals a floor the floor's logarithm, since a scale may round the floor."""
    plan = Plan()
    for node in (node for node in program.walk() if node.op in ("log", "log2", "log10")):
        source = uncast(node.inputs[0]).made_by("maximum", "clip", "add")
        if source and node.output.dtype == "float32":
            for floor in (x for x in (v.number for v in source.inputs[:2]) if x and x > 0):
                plan.replaced[node] = functools.partial(_logarithm, floor)
    return plan.apply(program)


def _logarithm(floor: float, node: Node, x: Value) -> Value:
    return op.where(op.equal(x, floor), KERNELS[node.op](floor), *repeat(node, [x], [x.dtype]))
