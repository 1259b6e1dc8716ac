"""The inner loops of a product of floats in int16. A model's kernels share them, to compile faster.

The integers of a tile lie block by block, and those of a block row by row. So do their scales.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....tvm_ir.version import tir
from ..fusion.block_scales import BLOCK, MOST_SHARE, STEP
from ..fusion.terms import Dot
from . import dots
from .code import LINE, Code, Expr, convert, integer, lanes_of, literal, load, reinterpret, splat
from .elementwise_loops import across_lanes

_ROUNDER = 1.5 * 2**23  # a sum with this has the nearest integer in its lowest bits
_EXPONENT = 0x7F800000
_LEAST_SQUARE = 2.0**-100  # of a length, beside which the squares that underflow do not count


class Shape(NamedTuple):
    """Of a tile. share: the weights that it fetches for each row of those that it reads."""

    height: int
    width: int
    lanes: int
    share: int

    @property
    def columns(self) -> range:
        return range(0, self.width, self.lanes)


def quantize_rows(code: Code, sizes: tuple[int, int], *given: Any) -> None:
    """Round some rows of a tile to integers, and give the least of their spreads.

    Each step takes all the rows, so that they do not wait for each other.
    """
    (depth, height), (floats, codes, scales, least, count, pitch) = sizes, given
    lengths = code.allocate("float32", height, "lengths")
    total, shares = code.allocate("float32", 1, "total"), code.allocate("float32", STEP, "shares")

    def blocks(row: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """The place of each block's scale, and its vectors."""

        def block(number: Expr, size: int) -> tuple[Expr, list[Expr]]:
            start = code.let(row * pitch + number * BLOCK)
            vectors = (load(floats, start + at, STEP) for at in range(0, size, STEP))
            return code.let(number * height + row), list(map(code.let, vectors))

        if depth >= BLOCK:
            with code.loop(0, depth // BLOCK) as number:
                yield block(number, BLOCK)
        if depth % BLOCK:
            yield block(integer(depth // BLOCK), depth % BLOCK)

    with code.loop(0, count) as row:
        code.store(total, 0, literal(0, "float32"))
        for place, vectors in blocks(row):
            square = across_lanes(code, "add", _sum([x * x for x in vectors]))
            square = code.let(square + literal(_LEAST_SQUARE, "float32"))
            code.store(total, 0, load(total, 0) + square)
            # Allowing for the roundings, the scaled length lies from 2**14 to 2**15.
            length = reinterpret(tir.sqrt(square * literal(1.001, "float32")), "int32")
            power = reinterpret(length & _EXPONENT, "float32")
            code.store(scales, place, power * literal(2**-14, "float32"))
        code.store(lengths, row, tir.sqrt(load(total, 0)))

    code.store(least, 0, literal(depth, "float32"))
    with code.loop(0, count) as row:
        most = code.let(splat(load(lengths, row) * literal(MOST_SHARE, "float32"), STEP))
        code.store(shares, 0, literal(0, "float32", STEP))
        for place, vectors in blocks(row):
            factor = code.let(splat(_reciprocal(load(scales, place)), STEP))
            for n, x in enumerate(vectors):
                code.store(codes, place * BLOCK + n * STEP, _rounded(x, factor))
            clipped = [code.let(tir.min(tir.abs(x), most)) for x in vectors]
            code.store(shares, 0, load(shares, 0, STEP) + _sum(clipped))
        spread = code.let(across_lanes(code, "add", load(shares, 0, STEP)) / load(lengths, row))
        spread = tir.Select(spread > 0, spread, literal(0, "float32"))  # for a NaN
        code.store(least, 0, tir.min(load(least, 0), spread))


def convert_weights(code: Code, shape: Shape, *given: Any) -> None:
    """Round a block of a panel. Each word gets two neighbours of a column."""
    (weights, scales, words, count), (_, width, lanes, _) = given, shape
    factors = [code.let(_reciprocal(load(scales, at, lanes))) for at in shape.columns]
    mask, shift = (literal(n, "int32", lanes) for n in (0xFFFF, 16))
    with code.loop(0, count >> 1) as step:
        for at, factor in zip(shape.columns, factors):
            pair = (load(weights, (step * 2 + n) * width + at, lanes) for n in (0, 1))
            low, high = (_rounded(convert(x, "float32"), factor) for x in pair)
            code.store(words, step * width + at, (low & mask) | (high << shift))


def multiply_integers(code: Code, how: tuple[Shape, Dot], *given: Any) -> None:
    """Add the product of one block of a tile's rows and of a converted panel to the sums."""
    (shape, dot), (codes, row_scales, words, scales, ahead, sums, first, count) = how, given
    lanes, cells = shape.lanes, _zeros(code, shape, "int32")
    with dots.declared(code, dot, lanes), code.loop(0, count >> 1) as step:
        _fetch(code, ahead, step, 2 * shape.share)
        rights = (load(words, step * shape.width + at, lanes) for at in shape.columns)
        lefts = [load(codes, step * 2 + row * BLOCK, 2) for row in range(shape.height)]
        pairs = [tir.reinterpret(f"int16x{2 * lanes}", right) for right in rights]
        dots.add_products(code, dot, lefts, pairs, cells)

    def scaled() -> Iterator[Expr]:
        for cell, (row, at) in zip(cells, itertools.product(range(shape.height), shape.columns)):
            total = convert(load(cell, 0, lanes), "float32") * splat(load(row_scales, row), lanes)
            yield code.let(total) * load(scales, at, lanes)

    for is_first in _cases(code, first):
        _add_to(code, sums, scaled(), is_first)


def multiply_floats(code: Code, shape: Shape, *given: Any) -> None:
    """The same for rows that are too uneven. Those past the last of `rows` repeat it."""
    floats, weights, ahead, sums, first, count, rows, pitch = given
    lanes, cells = shape.lanes, _zeros(code, shape, "float32")
    lefts = [code.let(tir.min(rows - 1, row) * pitch) for row in range(shape.height)]
    with code.loop(0, count) as step:
        _fetch(code, ahead, step, shape.share)
        rights = (load(weights, step * shape.width + at, lanes) for at in shape.columns)
        factors, own = [code.let(convert(right, "float32")) for right in rights], iter(cells)
        for left in lefts:
            element = code.let(splat(load(floats, left + step), lanes))
            for factor, cell in zip(factors, own):
                code.store(cell, 0, element * factor + load(cell, 0, lanes))
    for is_first in _cases(code, first):
        _add_to(code, sums, (load(cell, 0, lanes) for cell in cells), is_first)


def _zeros(code: Code, shape: Shape, dtype: str) -> list[Any]:
    count = shape.height * len(shape.columns)
    cells = [code.allocate(dtype, shape.lanes, "sum") for _ in range(count)]
    for cell in cells:
        code.store(cell, 0, literal(0, dtype, shape.lanes))
    return cells


def _fetch(code: Code, array: Any, step: Expr, count: int) -> None:
    for offset in range(0, count, LINE // np.dtype(str(array.dtype)).itemsize):
        code.prefetch(array, step * count + offset)


def _cases(code: Code, first: Expr) -> Iterator[bool]:
    """Whether the block is a row's first, with code for each."""
    for is_first in True, False:
        with code.when(tir.EQ(first, integer(0)) if is_first else first > 0):
            yield is_first


def _add_to(code: Code, sums: Any, vectors: Iterator[Expr], is_first: bool) -> None:
    for n, vector in enumerate(vectors):
        place = n * (lanes := lanes_of(vector))
        code.store(sums, place, vector if is_first else vector + load(sums, place, lanes))


def _sum(terms: list[Expr]) -> Expr:
    """In two chains of additions, which overlap."""
    return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1]) if terms[1:] else terms[0]


def _reciprocal(power: Expr) -> Expr:
    bits = literal(0x7F000000, "int32", lanes_of(power)) - reinterpret(power, "int32")
    return reinterpret(bits, "float32")


def _rounded(x: Expr, factor: Expr) -> Expr:
    """Words whose lower halves are the nearest integers to the products."""
    return reinterpret(x * factor + literal(_ROUNDER, "float32", lanes_of(x)), "int32")
