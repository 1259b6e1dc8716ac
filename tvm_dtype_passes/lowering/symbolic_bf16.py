"""Relay cannot compile a bfloat16 tensor with a symbolic dimension, so float32 stands in for it."""

from ..graph import dims
from ..graph.builder import op
from ..graph.casts import cast
from ..graph.plan import Plan, Retyping
from ..graph.program import Program


def widen_symbolic_bf16(program: Program) -> Program:
    symbolic = (value for value in program.values() if not dims.is_static(value.shape))
    plan = Plan(stored={value: "float32" for value in symbolic if value.dtype == "bfloat16"})
    for node in program.walk():
        sides = node.inputs, node.outputs
        if node.kind != "control" and plan.stored.keys() & node.tensors:
            widened = ([v.dtype.replace("bfloat16", "float32") for v in side] for side in sides)
            plan.retyped[node] = Retyping(*widened)
            if node.op == "cast" and node.output in plan.stored:
                plan.replaced[node] = lambda node, x: op.round_bfloat16(cast(x, "float32"))
    return plan.apply(program)
