"""Runs the ops that have no NumPy kernel through TVM, one at a time."""

from collections.abc import Sequence

import numpy as np

from .. import dtypes, tvm_ir
from ..errors import Error
from ..graph import dims
from ..graph.builder import Builder, constant, repeat, symbols_of
from ..graph.program import OBJECT, Node, Program, Value, name_values
from ..graph.signatures import Trait
from ..lowering.legalize import legalize
from ..lowering.working_dtypes import working_dtypes
from ..reference.interpreter import Sizes
from ..reference.kernels import KERNELS
from . import cpu


def is_opaque(node: Node) -> bool:
    return node.op not in KERNELS and node.kind != "control"


class OpaqueRunner:
    """A `run_opaque` for the interpreter."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._built: dict[Node, tuple[cpu.Library, list[Value]]] = {}

    def __call__(
        self, node: Node, operands: list[np.ndarray], sizes: Sizes
    ) -> Sequence[np.ndarray]:
        if node.has(Trait.CACHE):
            return [_run_on_cache(node, operands, sizes)]
        if any(value.dtype == OBJECT for value in node.tensors):
            raise Error(f"{node} works on objects, which cannot be followed in NumPy")
        symbols = sorted(symbols_of(node) & sizes.keys(), key=str)
        if node not in self._built:
            self._built[node] = self._build(node, symbols)
        library, parameters = self._built[node]
        arrays = [np.empty((sizes[symbol], 0), "int8") for symbol in symbols]
        arrays += [array for array, v in zip(operands, node.inputs) if v.constant is None]
        return library.run([dtypes.convert(x, v.dtype) for x, v in zip(arrays, parameters)])

    def _build(self, node: Node, symbols: list[dims.Symbol]) -> tuple[cpu.Library, list[Value]]:
        declared = [v.dtype for v in node.inputs], [v.dtype for v in node.outputs]
        operand_dtypes, result_dtypes = declared if node.pinned else working_dtypes(node)
        # An empty tensor for each symbol says how large it is.
        parameters = [Value("int8", (symbol, 0), f"size{i}") for i, symbol in enumerate(symbols)]
        operands = []
        for value, dtype in zip(node.inputs, operand_dtypes):
            if value.constant is None:
                parameters.append(Value(dtype, value.shape, f"x{len(parameters)}"))
                operands.append(parameters[-1])
            else:
                operands.append(constant(value.constant, dtype))
        with Builder() as builder:
            graph = builder.finish(parameters, repeat(node, operands, result_dtypes))
        names = [f"y{index}" for index in range(len(node.outputs))]
        alone = Program({"main": graph}, names, self._program.origin)
        module = tvm_ir.write_alone(legalize(name_values(alone)))
        return cpu.build(tvm_ir.read(module, with_sizes=True)), parameters


def _run_on_cache(node: Node, operands: list[np.ndarray], sizes: Sizes) -> np.ndarray:
    """Run an op of a cache, which is here the vector of what was appended to it."""
    if node.output.dtype == OBJECT:
        return np.concatenate([dtypes.widen(array).ravel() for array in operands])
    shape = dims.substitute(node.output.shape, sizes)
    if not dims.is_static(shape) or dims.size(shape) != operands[0].size:
        raise Error(f"a sample starts with an empty cache, so {node.output} is not all in it")
    return operands[0].reshape(shape)
