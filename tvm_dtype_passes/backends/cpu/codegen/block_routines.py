"""The inner loops of a product of floats in int16. A model's kernels share them, to compile faster.

The integers of a tile lie block by block, and those of a block row by row. So do their scales.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....tvm_ir.version import tir
from ..fusion.block_scales import BLOCK, MOST_SHARE, STEP
from ..fusion.terms import Dot
from . import microkernels
from .code import Code, Expr, convert, integer, lanes_of, literal, load, reinterpret, splat
from .functions import across_lanes

_ROUNDER = 1.5 * 2**23  # a sum with this has the nearest integer in its lowest bits
_EXPONENT = 0x7F800000
_LEAST_SQUARE = 2.0**-100  # of a length, beside which the squares that underflow do not count


class TileShape(NamedTuple):
    """A tile's sizes, and the `share` of weights that it prefetches for each row that it reads."""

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
        total = code.variable(literal(0, "float32"), "total")
        for place, vectors in blocks(row):
            square = across_lanes(code, "add", _sum([x * x for x in vectors]))
            square = code.let(square + literal(_LEAST_SQUARE, "float32"))
            total.add(square)
            # Allowing for the roundings, the scaled length lies from 2**14 to 2**15.
            length = reinterpret(tir.sqrt(square * literal(1.001, "float32")), "int32")
            power = reinterpret(length & _EXPONENT, "float32")
            code.store(scales, place, power * literal(2**-14, "float32"))
        code.store(lengths, row, tir.sqrt(total.value))

    code.store(least, 0, literal(depth, "float32"))
    with code.loop(0, count) as row:
        most = code.let(splat(load(lengths, row) * literal(MOST_SHARE, "float32"), STEP))
        shares = code.variable(literal(0, "float32", STEP), "shares")
        for place, vectors in blocks(row):
            factor = code.let(splat(_reciprocal(load(scales, place)), STEP))
            for n, x in enumerate(vectors):
                code.store(codes, place * BLOCK + n * STEP, _rounded(x, factor))
            shares.add(_sum([code.let(tir.min(tir.abs(x), most)) for x in vectors]))
        spread = code.let(across_lanes(code, "add", shares.value) / load(lengths, row))
        spread = tir.Select(spread > 0, spread, literal(0, "float32"))  # for a NaN
        code.store(least, 0, tir.min(load(least, 0), spread))


def convert_weights(code: Code, shape: TileShape, *given: Any) -> None:
    """Round a block of a panel. Each word gets two neighbours of a column."""
    (weights, scales, words, count), (_, width, lanes, _) = given, shape
    factors = [code.let(_reciprocal(load(scales, at, lanes))) for at in shape.columns]
    mask, shift = (literal(n, "int32", lanes) for n in (0xFFFF, 16))
    with code.loop(0, count >> 1) as step:
        for at, factor in zip(shape.columns, factors):
            pair = (load(weights, (step * 2 + n) * width + at, lanes) for n in (0, 1))
            low, high = (_rounded(convert(x, "float32"), factor) for x in pair)
            code.store(words, step * width + at, (low & mask) | (high << shift))


def multiply_integers(code: Code, how: tuple[TileShape, Dot], *given: Any) -> None:
    """Add the product of one block of a tile's rows and of a converted panel to the sums."""
    (shape, dot), (codes, row_scales, words, scales, ahead, sums, first, count) = how, given
    lanes, places = shape.lanes, list(itertools.product(range(shape.height), shape.columns))
    totals = microkernels.zeros(code, len(places), "int32", lanes)
    with microkernels.declared(code, dot, lanes), code.loop(0, count >> 1) as step:
        code.prefetch(ahead, step * (2 * shape.share), 2 * shape.share)
        rights = (load(words, step * shape.width + at, lanes) for at in shape.columns)
        lefts = [load(codes, step * 2 + row * BLOCK, 2) for row in range(shape.height)]
        pairs = [tir.reinterpret(f"int16x{2 * lanes}", right) for right in rights]
        microkernels.add_dot_products(code, dot, lefts, pairs, totals)

    def scaled() -> Iterator[Expr]:
        for total, (row, at) in zip(totals, places):
            by_row = convert(total.value, "float32") * splat(load(row_scales, row), lanes)
            yield code.let(by_row) * load(scales, at, lanes)

    _add_to(code, sums, scaled, first)


def multiply_floats(code: Code, shape: TileShape, *given: Any) -> None:
    """Add a block's product in float32. Rows past the last of `rows` repeat that one."""
    floats, weights, ahead, sums, first, count, rows, pitch = given
    totals = microkernels.zeros(code, shape.height * len(shape.columns), "float32", shape.lanes)
    lefts = [code.let(tir.min(rows - 1, row) * pitch) for row in range(shape.height)]
    with code.loop(0, count) as step:
        code.prefetch(ahead, step * shape.share, shape.share)
        rights = (load(weights, step * shape.width + at, shape.lanes) for at in shape.columns)
        factors = [code.let(convert(right, "float32")) for right in rights]
        microkernels.add_outer_product(code, floats, [x + step for x in lefts], factors, totals)
    _add_to(code, sums, lambda: (total.value for total in totals), first)


def _add_to(code: Code, sums: Any, vectors: Callable[[], Iterator[Expr]], first: Expr) -> None:
    """Add to the sums. A row's first block, which starts at 0, overwrites them instead."""
    for is_first in True, False:
        with code.when(tir.EQ(first, integer(0)) if is_first else first > 0):
            for n, vector in enumerate(vectors()):
                place = n * (lanes := lanes_of(vector))
                code.store(sums, place, vector if is_first else vector + load(sums, place, lanes))


def _sum(terms: list[Expr]) -> Expr:
    """Add up in two chains, whose latencies overlap."""
    return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1]) if terms[1:] else terms[0]


def _reciprocal(power: Expr) -> Expr:
    bits = literal(0x7F000000, "int32", lanes_of(power)) - reinterpret(power, "int32")
    return reinterpret(bits, "float32")


def _rounded(x: Expr, factor: Expr) -> Expr:
    """Words whose lower halves are the nearest integers to the products."""
    return reinterpret(x * factor + literal(_ROUNDER, "float32", lanes_of(x)), "int32")
