"""Writes a step of a tile with one of the CPU's dot products of integers."""

import contextlib
from typing import Any

from ....tvm_ir.version import tir
from ..fusion.terms import Dot
from .code import Code, Expr, convert, instruction, lanes_of, literal, load, splat

# LLVM's own intrinsics for these change their types from version to version, and for some CPUs it
# would split them in two again.
_IN_LLVM = """
define {vector} @{name}({vector} %sums, {vector} %left, {vector} %right) {{
  %result = call {vector} asm "{assembly} $3, $2, $0", "={kind},0,{kind},{kind}"
    ({vector} %sums, {vector} %left, {vector} %right)
  ret {vector} %result
}}"""


def declared(code: Code, dot: Dot, lanes: int) -> contextlib.AbstractContextManager[None]:
    """The block in which `add_products` may be called."""
    if not dot.assembly:
        return contextlib.nullcontext()
    fields = {"vector": f"<{lanes} x i32>", "kind": "v" if lanes == 16 else "x"}
    return code.with_llvm(_IN_LLVM.format(name=_name(dot), assembly=dot.assembly, **fields))


def add_products(
    code: Code, dot: Dot, lefts: list[Expr], rights: list[Expr], totals: list[Any]
) -> None:
    """lefts: `dot.span` elements of each row. rights: vectors with as many of each column."""
    lanes, cells = lanes_of(rights[0]) // dot.span, iter(totals)
    words = f"int32x{lanes}"
    factors = [code.let(tir.reinterpret(words, convert(right, dot.right))) for right in rights]
    for left in lefts:
        elements = code.let(splat(tir.reinterpret("int32", left), lanes))
        for factor, cell in zip(factors, cells):
            code.store(cell, 0, _added(dot, load(cell, 0, lanes), elements, factor))


def _added(dot: Dot, sums: Expr, left: Expr, right: Expr) -> Expr:
    lanes = lanes_of(sums)
    if dot.assembly:
        return tir.call_pure_extern(f"int32x{lanes}", _name(dot), sums, left, right)
    span = dot.span
    left, right = (tir.reinterpret(f"int{32 // span}x{span * lanes}", x) for x in (left, right))
    for name in dot.intrinsics:
        span //= 2
        left = instruction(name, f"int{32 // span}x{span * lanes}", left, right)
        right = literal(1, "int16", span * lanes)
    return sums + left


def _name(dot: Dot) -> str:
    return f"dtype_passes_{dot.assembly.split()[-1]}"
