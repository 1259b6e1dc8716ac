"""Makes indices int32 where that holds them, since WebGPU has no int64."""

import functools

from .. import dtypes
from ..graph.builder import constant, repeat
from ..graph.plan import Plan
from ..graph.program import Node, Program, Value
from ..graph.signatures import Trait
from ..reference.constants import Constants


def with_small_indices(program: Program) -> Program:
    """Narrow the indices that follow from constants, such as the tables of a resize."""
    constants, plan = Constants(program), Plan()
    for node in (node for node in program.walk() if node.has(Trait.INDEXED)):
        x, indices = node.inputs[:2]
        is_small = all(size < 2**31 for size in x.shape if isinstance(size, int))
        if indices.dtype == "int64" and indices in constants and is_small:
            array = constants[indices]
            if not dtypes.overflows(array, "int32").any():
                plan.replaced[node] = functools.partial(_indexed_by, constant(array, "int32"))
    return plan.apply(program)


def _indexed_by(indices: Value, node: Node, x: Value, _: Value, *updates: Value) -> list[Value]:
    return repeat(node, [x, indices, *updates], [node.output.dtype])
