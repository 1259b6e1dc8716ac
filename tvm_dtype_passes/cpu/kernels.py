"""Puts our kernels into a module of either IR, in the place of the ops that they compute."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ir
from ..errors import Error
from ..graph import dims
from ..graph.builder import append, constant, op
from ..graph.dims import Shape
from ..graph.graph import Node, Program, Value, name_values
from ..ir import version
from ..ir.reading import Origin
from .codegen import prim_func
from .fusion.expansion import expand, relate_sizes
from .fusion.kernel import Kernel
from .fusion.planner import fuse
from .target import vector_unit

# Given the program, a name, the PrimFunc, its operands and its result; says how to call it.
Bind = Callable[[Program, str, Any, list[Value], Value], tuple[list[Value], Any, Any]]

SMALLEST = 2048  # elements; a module with no tensor as large runs no faster for our kernels


def use_kernels(module: Any, target: Any, bind: Bind, taken: set[str]) -> Any:
    """`taken` holds the names that a kernel must not get, and gains those that kernels do."""
    try:
        program = ir.read(module)
    except Error:  # closures, algebraic types and the like are for TVM's own lowering
        return module
    sizes = (dims.size(value.shape) for value in program.values())
    if all(isinstance(size, int) and size < SMALLEST for size in sizes):
        return module
    relate_sizes(program)
    program = expand(program)
    cpu = vector_unit(target)
    functions: dict[Kernel, tuple[str, Any]] = {}

    def call(kernel: Kernel, inputs: Sequence[Value], result: Value) -> None:
        if kernel not in functions:
            names = (f"dtype_passes_{kernel.kind}_{n}" for n in range(len(taken), 2 * len(taken) + 1))
            name = next(name for name in names if name not in taken)
            taken.add(name)
            functions[kernel] = name, prim_func(kernel, cpu)
        inputs = [*inputs, size_vector(kernel.symbols)] if kernel.symbols else list(inputs)
        inputs, expr, arguments = bind(program, *functions[kernel], inputs, result)
        origin = Origin(expr, arguments, None, [value.dtype for value in (*inputs, result)])
        append(Node("kernel", inputs, [result], origin=origin))

    return ir.write(name_values(fuse(program, cpu, call, _keep)))


def size_vector(sizes: Shape) -> Value:
    """The sizes as an int64 vector, computed once in each block."""
    parts = [
        constant([size], "int64")
        if isinstance(size, int)
        else op.reshape(op.size(dim=size, dtype="int64"), shape=(1,))
        for size in sizes
    ]
    return op.concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def _keep(array: np.ndarray) -> Value:
    """Move an array into TVM's memory at once, so that only one is ever held twice."""
    tensor = version.to_tensor(array)
    return Value(array.dtype.name, array.shape, "packed", version.view(tensor), origin=tensor)
