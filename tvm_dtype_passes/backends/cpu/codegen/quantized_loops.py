"""Products of integers, and of floats with quantized weights. Only their inner loops are new."""

from collections.abc import Iterator
from typing import Any

from ....tvm_ir.version import tir
from ..fusion.terms import Coding, Piece, Product
from ..fusion.tiles import FEW_ROWS
from . import dots
from .code import Expr, convert, integer, literal, load, reinterpret, splat
from .points import Emitter
from .product_loops import ProductLoops, Tile, Workspace

_CHAINS = 4  # sums that do not wait for each other
_AHEAD = 512  # words
_WORDS_IN_A_LINE = 16


class IntegerLoops(ProductLoops):
    """At a step, each lane adds two products of int16 to its int32, or four of bytes."""

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        assert product.dot
        self.dot, self.span = product.dot, product.dot.span

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        ends = (tir.truncdiv(at + self.span - 1, self.span) * self.span for at in (first, last))
        with dots.declared(self.code, self.dot, self.emitter.cpu.lanes):
            super()._multiply(tile, rows, *ends)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        for steps in super()._steps(tile, height, panel, tir.truncdiv(count, self.span)):
            yield [step * self.span for step in steps]

    def _step(self, tile: Tile, right: Expr, lefts: list[Expr], totals: list[Any]) -> None:
        length = self.span * self.emitter.cpu.lanes
        starts = range(0, self.span * self.width, length)
        rights = [load(self.array, right + at, length) for at in starts]
        elements = [load(tile.block.array, left, self.span) for left in lefts]
        dots.add_products(self.code, self.dot, elements, rights, totals)


class CodedLoops(ProductLoops):
    """A few rows decode the weights in registers. More share a decoded copy of the panel."""

    panels_are_cached = True

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        assert product.coding
        self.coding: Coding = product.coding
        self.words, self.lanes = self.array, emitter.cpu.lanes
        self.vectors = range(0, self.width, self.lanes)

    def _workspace(self) -> Workspace:
        if self.height > FEW_ROWS:
            self.array = self.code.allocate("float32", self.depth * self.width, "panel")
            self.decoded = self.code.allocate("int64", 1, "decoded")  # which slab of which panel
            self.code.store(self.decoded, 0, integer(-1))
        return super()._workspace()

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, size = self.code, self.coding.block
        start, stop = (code.let(tir.truncdiv(at + size - 1, size)) for at in (first, last))
        words = code.let(super()._panel(tile))
        if len(rows) <= FEW_ROWS:
            return self._multiply_in_registers(tile, rows, words, start, stop)
        slab = tile.panel * self.depth + first
        with code.when(tir.NE(load(self.decoded, 0), slab)):
            code.store(self.decoded, 0, slab)
            self._decode_panel(words, start, stop)
        super()._multiply(tile, rows, start * size, stop * size)

    def _panel(self, tile: Tile) -> Expr:
        return integer(0)

    def _decode_panel(self, words: Expr, start: Expr, stop: Expr) -> None:
        code = self.code
        with code.loop(start, stop) as number:
            header = code.let(words + number * (self.coding.rows * self.width))
            scales = self._floats(header)
            for depth, _, steps in self._decoded(header, number):
                for at, step, scale in zip(self.vectors, steps, scales):
                    code.store(self.array, depth * self.width + at, step * scale)

    def _multiply_in_registers(
        self, tile: Tile, rows: list[Expr], words: Expr, start: Expr, stop: Expr
    ) -> None:
        """A block's sums are scaled once, and not each of its weights."""
        code, lanes, zero = self.code, self.lanes, literal(0, "float32", self.lanes)
        places = [row * self.width + at for row in range(len(rows)) for at in self.vectors]
        with code.when(tir.EQ(start, integer(0))):
            for place in places:
                code.store(tile.sums, tile.start + place, zero)
        outside = [code.let(x) for x in (self._corner(tile), tile.start)]
        with code.apart("tile"):
            corner, own, words, start, stop = map(code.let, (*outside, words, start, stop))
            lefts = [code.let(corner + row * self.pitch) for row in rows]
            with code.loop(start, stop) as number:
                header = code.let(words + number * (self.coding.rows * self.width))
                count = max(_CHAINS // len(places), 1)
                chains = [
                    [code.allocate("float32", lanes, "sum") for _ in places] for _ in range(count)
                ]
                for cell in (cell for chain in chains for cell in chain):
                    code.store(cell, 0, zero)
                for depth, turn, steps in self._decoded(header, number):
                    cells = iter(chains[turn % count])
                    for left in lefts:
                        element = code.let(splat(load(tile.block.array, left + depth), lanes))
                        for step, cell in zip(steps, cells):
                            code.store(cell, 0, element * step + load(cell, 0, lanes))
                for place, scale, *parts in zip(places, self._floats(header) * len(rows), *chains):
                    total = sum((load(x, 0, lanes) for x in parts[1:]), load(parts[0], 0, lanes))
                    before = load(tile.sums, own + place, lanes)
                    code.store(tile.sums, own + place, total * scale + before)

    def _floats(self, row: Expr) -> list[Expr]:
        vectors = (load(self.words, row + at, self.lanes) for at in self.vectors)
        return [self.code.let(reinterpret(vector, "float32")) for vector in vectors]

    def _decoded(self, header: Expr, number: Expr) -> Iterator[tuple[Expr, int, list[Expr]]]:
        """For each row of a block: its depth, its place in a word, and its codes less the zeros."""
        code, coding, lanes = self.code, self.coding, self.lanes
        zeros = self._floats(header + self.width) if coding.has_zeros else []
        with code.loop(0, coding.rows - coding.header) as row:
            position = code.let(header + (row + coding.header) * self.width)
            for offset in range(0, self.width, _WORDS_IN_A_LINE):
                code.prefetch(self.words, position + (_AHEAD + offset))
            words = [code.let(load(self.words, position + at, lanes)) for at in self.vectors]
            down = literal(32 - coding.bits, "int32", lanes)
            for place in range(coding.per_word):
                up = literal(32 - coding.bits * (place + 1), "int32", lanes)
                steps = [convert((word << up) >> down, "float32") for word in words]
                steps = [step - zero for step, zero in zip(steps, zeros)] or steps
                depth = number * coding.block + row * coding.per_word + place
                yield depth, place, [code.let(step) for step in steps]
