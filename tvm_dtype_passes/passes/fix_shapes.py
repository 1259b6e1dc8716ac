"""Fixes the symbolic dimensions of a module's inputs."""

from .. import tvm_ir
from ..graph.input_shapes import Shapes, fixed_sizes, wanted_shapes
from ..graph.program import Program


def fix_shapes(program: Program, shapes: Shapes | None, entry: str | None = None) -> Program:
    inputs = program.functions[entry].inputs if entry in program.entries else program.inputs()
    sizes = fixed_sizes(inputs, *wanted_shapes(shapes, [(v.name, v.shape) for v in inputs]))
    if not sizes:
        return program
    return tvm_ir.read(tvm_ir.write_with_sizes(program, sizes), with_sizes=True)
