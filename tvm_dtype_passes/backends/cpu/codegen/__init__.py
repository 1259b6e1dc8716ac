"""Turns each kernel's terms into vector loops in TIR, and those into machine code.

Start at `kernel_function` below. `product_loops.py` writes products, and `elementwise_loops.py`
the rest. The other files of loops vary the products, and `checks.py` has the kernels that test
sizes, indices and ranges.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from ....graph.dims import Shape
from ....tvm_ir.version import tir
from ..fusion.kernel import Kernel
from ..fusion.scans import Scan
from ..fusion.terms import Blockwise, Piece, Product, find
from ..fusion.tiles import Cpu
from .attention_loops import AttentionLoops
from .block_scaled_loops import BlockScaledLoops
from .code import Arrays, Code, Routines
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


def kernel_function(kernel: Kernel, cpu: Cpu, routines: Routines) -> Any:
    """The kernel as a function of its sources, its size vectors, and its result."""
    code = Code(routines)
    *sources, result = code.parameters(kernel.arrays, kernel.symbols)
    _write_kernel(code, cpu, kernel, sources, result)
    return code.function()


def scan_function(scan: Scan, arrays: Arrays, symbols: Shape, cpu: Cpu, routines: Routines) -> Any:
    """A whole loop as a function of `scan.inputs`, its size vectors, and its flat result."""
    code = Code(routines)
    *sources, result = code.parameters(arrays, symbols)
    write_kernel = functools.partial(_write_kernel, code, cpu)
    write_scan(code, scan, dict(zip(scan.inputs, sources)), result, write_kernel)
    return code.function()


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
