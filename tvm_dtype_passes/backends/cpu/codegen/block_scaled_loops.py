"""The loops of a product of floats in int16, as `fusion/block_scales.py` describes it.

The weights stay floats in memory, so that a tile can always fall back on them. A block of a panel
is converted into the nearest cache, and all the rows go past it there.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from ....tvm_ir.version import tir
from ..fusion.block_scales import BLOCK, FEWEST_ROWS, MOST_SHARE, STEP
from ..fusion.terms import Load, Piece, Product, volume
from . import dots
from .code import Expr, ceil_divide, convert, integer, lanes_of, literal, load, reinterpret, splat
from .elementwise_loops import across_lanes
from .points import Emitter
from .product_loops import Block, ProductLoops, Room, Tile

_ROUNDER = 1.5 * 2**23  # a sum with this has the nearest integer in its lowest bits
_EXPONENT = 0x7F800000
_LEAST_SQUARE = 2.0**-100  # of a length, beside which the squares that underflow do not count
_SHARING_ROWS = 48  # threads do not divide fewer rows of a panel, since each would convert it


class BlockScaledLoops(ProductLoops):
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        table = product.operands[2]
        assert product.dot and isinstance(table, Load)
        self.dot, self.table, self.scales = product.dot, table, emitter.arrays[table.source]
        self.length: int = volume(product.depth)
        self.blocks = -(-self.length // BLOCK)
        self.codes_pitch = (self.length + 31) // 64 * 64 + 32  # an odd number of cache lines
        self.lanes = emitter.cpu.lanes

    def _room(self) -> Room:
        code, tiles = self.code, tir.min(self.tile_count, self.tallest)
        rows = tiles * self.height
        self.codes = code.allocate("int16", rows * self.codes_pitch, "codes")
        self.row_scales = code.allocate("float32", rows * self.blocks, "scales")
        self.spreads = code.allocate("float32", tiles, "spreads")  # the least of a tile's rows
        self.corners = code.allocate("int64", tiles, "corners")  # where a tile's floats start
        self.converted = code.allocate("int32", BLOCK // 2 * self.width, "converted")
        slots = tiles if self.blocks > 1 else integer(1)
        sums = code.allocate("float32", slots * (self.height * self.width), "sums")
        return Room(self._room_for_rows(rows), integer(1), sums, slots)

    def _widen(self, block: Block) -> None:
        """A tile's floats are kept only if a panel needs them, which spares the cache."""
        code, is_tall = self.code, self.row_count >= FEWEST_ROWS
        table = self.emitter.position(self.table.index, block.point)
        most_needed = code.let(load(self.scales, table + self.blocks * self.width + 1))
        free, lengths = (
            code.allocate("int64", 1, "free"),
            code.allocate("float32", self.height, "lengths"),
        )
        code.store(free, 0, block.corner)
        with code.loop(0, block.tiles) as number:
            corner, top = code.let(load(free, 0)), number * self.height
            code.store(self.corners, number, corner)
            code.store(self.spreads, number, convert(is_tall, "float32") * float(self.length))
            count = code.let(tir.min(block.rows - top, self.height))
            # Each step takes all the tile's rows, so that they do not wait for each other.
            with code.loop(0, count) as row:
                self._widen_row(block, top + row, code.let(corner + row * self.pitch))
            with code.when(is_tall):
                with code.loop(0, count) as row:
                    start = code.let(corner + row * self.pitch)
                    code.store(lengths, row, self._measure(block.array, start, top + row))
                with code.loop(0, count) as row:
                    start, length = (
                        code.let(corner + row * self.pitch),
                        code.let(load(lengths, row)),
                    )
                    spread = self._quantize(block.array, start, top + row, length)
                    code.store(self.spreads, number, tir.min(load(self.spreads, number), spread))
            is_kept = (
                tir.const(True) if self.in_place else load(self.spreads, number) <= most_needed
            )
            with code.when(is_kept):
                code.store(free, 0, corner + self.height * self.pitch)

    def _corner(self, tile: Tile) -> Expr:
        return load(self.corners, tile.number)

    def _measure(self, array: Any, start: Expr, row: Expr) -> Expr:
        """Store the scales of a row's blocks, and return the row's length."""
        code, total = self.code, self.code.allocate("float32", 1, "total")
        code.store(total, 0, literal(0, "float32"))
        for number, places in self._blocks():
            x = [code.let(load(array, start + at, STEP)) for at in places]
            square = across_lanes(code, "add", _sum_in_pairs([v * v for v in x]))
            square = code.let(square + literal(_LEAST_SQUARE, "float32"))
            code.store(total, 0, load(total, 0) + square)
            # With room for the roundings, the scaled length lies from 2**14 to 2**15.
            length = reinterpret(tir.sqrt(square * literal(1.001, "float32")), "int32")
            scale = reinterpret(length & _EXPONENT, "float32") * literal(2**-14, "float32")
            code.store(self.row_scales, row * self.blocks + number, scale)
        return tir.sqrt(load(total, 0))

    def _quantize(self, array: Any, start: Expr, row: Expr, length: Expr) -> Expr:
        """Store a row's integers, and return its spread."""
        code, shares = self.code, self.code.allocate("float32", STEP, "shares")
        most = code.let(splat(length * literal(MOST_SHARE, "float32"), STEP))
        code.store(shares, 0, literal(0, "float32", STEP))
        for number, places in self._blocks():
            scale = load(self.row_scales, row * self.blocks + number)
            factor = code.let(splat(_reciprocal(scale), STEP))
            x = [code.let(load(array, start + at, STEP)) for at in places]
            for at, v in zip(places, x):
                code.store(self.codes, row * self.codes_pitch + at, _rounded(v, factor))
            sizes = [code.let(tir.min(tir.abs(v), most)) for v in x]
            code.store(shares, 0, load(shares, 0, STEP) + _sum_in_pairs(sizes))
        spread = code.let(across_lanes(code, "add", load(shares, 0, STEP)) / length)
        return tir.Select(spread > 0, spread, literal(0, "float32"))  # for a NaN

    def _blocks(self) -> Iterator[tuple[Expr, list[Expr]]]:
        """The number of each block of a row, and where its vectors start."""
        whole, rest = divmod(self.length, BLOCK)
        if whole:
            with self.code.loop(0, whole) as number:
                yield number, [number * BLOCK + at for at in range(0, BLOCK, STEP)]
        if rest:
            yield integer(whole), [integer(at) for at in range(whole * BLOCK, self.length, STEP)]

    def _tasks(self, block: Block, begin: Expr, end: Expr, room: Room) -> None:
        code, height, tiles = self.code, self.height, block.tiles
        together = code.let(ceil_divide(tiles, tir.max(tir.truncdiv(block.rows, _SHARING_ROWS), 1)))
        length = code.let(tir.Select(self.row_count >= FEWEST_ROWS, integer(BLOCK), self.depth))
        with code.loop(tir.truncdiv(begin, tiles), ceil_divide(end, tiles)) as panel:
            top, bottom = (
                code.let(tir.min(ceil_divide(tir.max(at, 0), together) * together, tiles))
                for at in (begin - panel * tiles, end - panel * tiles)
            )
            point = block.point.at({self.product.column: panel})
            table = code.let(self.emitter.position(self.table.index, point))
            needed = code.let(load(self.scales, table + self.blocks * self.width))
            with code.loop(0, ceil_divide(self.depth, length)) as part:
                first = code.let(part * length)
                last = code.let(tir.min(first + length, self.depth))
                scales, is_converted = table + part * self.width, code.allocate("int32", 1, "done")
                code.store(is_converted, 0, integer(0))
                with code.loop(top, bottom) as number:
                    slot = number if self.blocks > 1 else integer(0)
                    tile = Tile(block, panel, number, room.sums, slot * (height * self.width))
                    rows = code.let(tir.min(block.rows - number * height, height))
                    is_even = load(self.spreads, number) > needed
                    with code.when(tir.And(is_even, tir.EQ(load(is_converted, 0), 0))):
                        code.store(is_converted, 0, integer(1))
                        self._convert(tile, scales, first, last)
                    for offsets in self._heights(rows):
                        with code.when(is_even):
                            self._multiply_integers(tile, offsets, scales, first, last)
                        with code.when(tir.Not(is_even)):
                            self._multiply(tile, offsets, first, last)
                    with code.when(tir.EQ(last, self.depth)):
                        self._finish(tile, rows)

    def _convert(self, tile: Tile, scales: Expr, first: Expr, last: Expr) -> None:
        """Each word gets two neighbours of a column."""
        code, lanes, width = self.code, self.lanes, self.width
        start, columns = code.let(self._panel(tile) + first * width), range(0, width, lanes)
        factors = [code.let(_reciprocal(load(self.scales, scales + at, lanes))) for at in columns]
        with code.loop(0, (last - first) >> 1) as step:
            for at, factor in zip(columns, factors):
                places = (start + (step * 2 + n) * width + at for n in (0, 1))
                floats = (convert(load(self.array, place, lanes), "float32") for place in places)
                low, high = (_rounded(x, factor) for x in floats)
                mask, shift = (literal(n, "int32", lanes) for n in (0xFFFF, 16))
                code.store(self.converted, step * width + at, (low & mask) | (high << shift))

    def _multiply_integers(
        self, tile: Tile, rows: list[Expr], scales: Expr, first: Expr, last: Expr
    ) -> None:
        code, lanes, columns = self.code, self.lanes, range(0, self.width, self.lanes)
        panel, top = self._panel(tile) + first * self.width, tile.number * self.height
        outside = [code.let(x) for x in (panel, top, scales, first, last - first, tile.start)]
        with code.apart("tile"), dots.declared(code, self.dot, lanes):
            panel, top, scales, first, count, start = map(code.let, outside)
            lefts = [code.let((top + row) * self.codes_pitch + first) for row in rows]
            cells = [code.allocate("int32", lanes, "sum") for _ in range(len(rows) * len(columns))]
            for cell in cells:
                code.store(cell, 0, literal(0, "int32", lanes))
            for step in self._fetching(tile, panel, count >> 1, span=2):
                words = (load(self.converted, step * self.width + at, lanes) for at in columns)
                pairs = [tir.reinterpret(f"int16x{2 * lanes}", word) for word in words]
                elements = [load(self.codes, left + step * 2, 2) for left in lefts]
                dots.add_products(code, self.dot, elements, pairs, cells)
            own = code.let(top * self.blocks + tir.truncdiv(first, BLOCK))
            for is_first in True, False:
                with code.when(tir.EQ(first, integer(0)) if is_first else first > 0):
                    places = itertools.product(enumerate(rows), columns)
                    for cell, ((n, row), at) in zip(cells, places):
                        scale = splat(load(self.row_scales, own + row * self.blocks), lanes)
                        sums = code.let(convert(load(cell, 0, lanes), "float32") * scale)
                        sums *= load(self.scales, scales + at, lanes)
                        place = start + n * self.width + at
                        code.store(
                            tile.sums,
                            place,
                            sums if is_first else sums + load(tile.sums, place, lanes),
                        )

    def _following(self, count: Expr) -> Expr:
        return count * self.width


def _sum_in_pairs(terms: list[Expr]) -> Expr:
    """Two chains of additions, which overlap."""
    return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1]) if terms[1:] else terms[0]


def _reciprocal(power: Expr) -> Expr:
    bits = literal(0x7F000000, "int32", lanes_of(power)) - reinterpret(power, "int32")
    return reinterpret(bits, "float32")


def _rounded(x: Expr, factor: Expr) -> Expr:
    """Words whose lower halves are the nearest integers to the products."""
    return reinterpret(x * factor + literal(_ROUNDER, "float32", lanes_of(x)), "int32")
