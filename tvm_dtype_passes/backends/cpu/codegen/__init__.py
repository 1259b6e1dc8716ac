"""Turns each kernel's terms into vector loops in TIR, and those into machine code.

Start at `kernel_function` below. `product_loops.py` writes products, and `elementwise_loops.py`
the rest. The other files of loops vary the products, and `checks.py` has the kernels that test
sizes, indices and ranges.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from ....graph import dims
from ....graph.dims import Shape
from ....graph.program import Value
from ....tvm_ir.version import KNOWS_RESULT_SIZES, tir
from ..fusion.kernel import Kernel
from ..fusion.scans import Scan
from ..fusion.terms import Blockwise, Piece, Product, find
from ..fusion.tiles import Cpu
from .attention_loops import AttentionLoops
from .block_scaled_loops import BlockScaledLoops
from .code import Code, Routines, load
from .elementwise_loops import write_rows
from .points import Emitter
from .product_loops import ProductLoops
from .quantized_loops import DequantizingLoops, IntegerLoops
from .scan_loops import write_scan
from .unpacked_loops import UnpackedLoops
from .window_loops import WindowLoops, reads_windows


def compile_functions(functions: Mapping[str, Any], routines: Routines, target: Any) -> Any:
    """Compile with none of TVM's optimizations, whose simplifier takes floats for reals."""
    target = tvm.target.Target(target, target)

    def module_of(named: Mapping[str, Any]) -> Any:
        return tvm.IRModule(
            {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in named.items()}
        )

    module = tir.transform.MakePackedAPI()(module_of(functions))
    module.update(module_of(dict(routines.values())))
    for name in "LowerTVMBuiltin", "LowerIntrin":
        module = getattr(tir.transform, name)()(module)
    return tvm.get_global_func("target.build.llvm")(module, target)


def size_vectors(own: Shape, result: Shape) -> list[Shape]:
    """The sizes that a kernel takes as int64 vectors. Relay's VM needs to be told the result's."""
    told = () if KNOWS_RESULT_SIZES or dims.is_static(result) else result
    return [sizes for sizes in (own, told) if sizes]


def kernel_function(kernel: Kernel, cpu: Cpu, routines: Routines) -> Any:
    """The kernel as a function of its sources, its size vectors, and its result."""
    code = Code(routines)
    *sources, result = _parameters(code, kernel.arrays, kernel.symbols)
    _write_kernel(code, cpu, kernel, sources, result)
    return code.function()


def scan_function(
    scan: Scan,
    operands: Mapping[Value, Value],
    symbols: Shape,
    flat: Value,
    cpu: Cpu,
    routines: Routines,
) -> Any:
    """Write a whole loop. `operands` has the array of each value that a step reads from outside."""
    code = Code(routines)
    types = [(value.dtype, value.shape) for value in (*operands.values(), flat)]
    *sources, result = _parameters(code, types, symbols)
    write_kernel = functools.partial(_write_kernel, code, cpu)
    write_scan(code, scan, dict(zip(operands, sources)), result, write_kernel)
    return code.function()


def _parameters(code: Code, arrays: Sequence[tuple[str, Shape]], symbols: Shape) -> list[Any]:
    sources = [code.parameter(*array) for array in arrays[:-1]]
    vectors = [code.parameter("int64", (len(x),)) for x in size_vectors(symbols, arrays[-1][1])]
    code.symbols |= {s: code.let(load(vectors[0], n), str(s)) for n, s in enumerate(symbols)}
    return [*sources, code.parameter(*arrays[-1])]


def _write_kernel(
    code: Code, cpu: Cpu, kernel: Kernel, sources: Sequence[Any], result: Any
) -> None:
    emitter = Emitter(code, cpu, dict(zip(kernel.buffer.sources(), sources)), result)
    for piece in kernel.buffer.pieces:
        if products := find(Product, piece.term):
            _loops_for(piece, products[-1])(emitter, piece, products[-1]).write()
        else:
            write_rows(emitter, piece)


def _loops_for(piece: Piece, product: Product) -> type[ProductLoops]:
    if isinstance(product.operands[0], Blockwise):
        return AttentionLoops
    if not product.is_packed:
        return UnpackedLoops
    if product.encoding:
        return DequantizingLoops
    if product.dot:
        return IntegerLoops if product.dtype == "int32" else BlockScaledLoops
    return WindowLoops if reads_windows(piece, product) else ProductLoops
