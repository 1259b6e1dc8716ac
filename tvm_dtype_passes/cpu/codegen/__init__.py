"""From a kernel's terms to explicit vector loops in TIR."""

from typing import Any

from ..fusion.kernel import Kernel
from ..fusion.terms import Product, walk
from ..fusion.tiles import Cpu
from .code import Code, load
from .points import Emitter
from .rows import write_rows
from .tiles import write_product


def prim_func(kernel: Kernel, cpu: Cpu) -> Any:
    """The kernel as a function of its sources, its symbols if it has any, and its result."""
    code = Code()
    sources = [code.parameter(*array) for array in kernel.arrays[:-1]]
    if kernel.symbols:
        sizes = code.parameter("int64", (len(kernel.symbols),))
        code.symbols |= {s: code.let(load(sizes, n), s.name) for n, s in enumerate(kernel.symbols)}
    result = code.parameter(*kernel.arrays[-1])
    emitter = Emitter(code, cpu, dict(zip(kernel.buffer.sources(), sources)), result)
    for piece in kernel.buffer.pieces:
        if products := [term for term in walk(piece.term) if isinstance(term, Product)]:
            write_product(emitter, piece, *products)
        else:
            write_rows(emitter, piece)
    return code.function()
