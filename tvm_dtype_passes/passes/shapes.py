"""Fixes the symbolic dimensions of a module's inputs."""

from .. import ir
from ..graph.graph import Program
from ..graph.shaping import Shapes, fixed_sizes, wanted_shapes


def fix_shapes(program: Program, shapes: Shapes | None) -> Program:
    inputs = program.main.inputs
    sizes = fixed_sizes(inputs, wanted_shapes(shapes, [value.name for value in inputs]))
    return ir.read(ir.write_with_sizes(program, sizes)) if sizes else program
