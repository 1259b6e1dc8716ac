"""Writes one step of a tile of sums: in floats, or with a dot product of integers."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ....tvm_ir.version import tir
from ..fusion.terms import Dot
from .code import Code, Expr, Scope, Variable, convert, intrinsic, lanes_of, literal, load, splat

# LLVM's own intrinsics for these change their types from version to version, and for some CPUs it
# would split them in two again.
_IN_LLVM = """
define {vector} @{name}({vector} %sums, {vector} %left, {vector} %right) {{
  %result = call {vector} asm "{assembly} $3, $2, $0", "={kind},0,{kind},{kind}"
    ({vector} %sums, {vector} %left, {vector} %right)
  ret {vector} %result
}}"""


def zeros(code: Code, count: int, dtype: str, lanes: int) -> list[Variable]:
    return [code.variable(literal(0, dtype, lanes), "sum") for _ in range(count)]


def add_outer_product(
    code: Code, array: Any, lefts: Sequence[Expr], rights: Sequence[Expr], sums: list[Variable]
) -> None:
    """Add to the sums, row by row, the elements of `array` at `lefts` times the `rights`."""
    totals = iter(sums)
    for left in lefts:
        element = code.let(splat(load(array, left), sums[0].lanes))
        for right, total in zip(rights, totals):
            total.add(element * right)


def declared(code: Code, dot: Dot, lanes: int) -> Scope:
    """Open the block in which `add_dot_products` may be called."""
    if not dot.assembly:
        return contextlib.nullcontext()
    fields = {"vector": f"<{lanes} x i32>", "kind": "v" if lanes == 16 else "x"}
    return code.with_llvm(_IN_LLVM.format(name=_name(dot), assembly=dot.assembly, **fields))


def add_dot_products(
    code: Code, dot: Dot, lefts: list[Expr], rights: list[Expr], sums: list[Variable]
) -> None:
    """Multiply `dot.span` elements of each row by vectors with as many of each column."""
    lanes, totals = sums[0].lanes, iter(sums)
    words = f"int32x{lanes}"
    factors = [code.let(tir.reinterpret(words, convert(right, dot.right))) for right in rights]
    for left in lefts:
        elements = code.let(splat(tir.reinterpret("int32", left), lanes))
        for factor, total in zip(factors, totals):
            total.set(_added(dot, total.value, elements, factor))


def _added(dot: Dot, sums: Expr, left: Expr, right: Expr) -> Expr:
    lanes = lanes_of(sums)
    if dot.assembly:
        return tir.call_pure_extern(f"int32x{lanes}", _name(dot), sums, left, right)
    span = dot.span
    left, right = (tir.reinterpret(f"int{32 // span}x{span * lanes}", x) for x in (left, right))
    for name in dot.intrinsics:
        span //= 2
        left = intrinsic(name, f"int{32 // span}x{span * lanes}", left, right)
        right = literal(1, "int16", span * lanes)
    return sums + left


def _name(dot: Dot) -> str:
    return f"dtype_passes_{dot.assembly.split()[-1]}"
