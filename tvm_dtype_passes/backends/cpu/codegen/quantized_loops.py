"""Products of integers, and of floats with quantized weights. Only their inner loops are new."""

from collections.abc import Iterator

from ....tvm_ir.version import tir
from ..fusion.terms import Piece, Product
from ..fusion.tiles import FEW_ROWS
from . import microkernels
from .code import Expr, Variable, convert, integer, literal, load, reinterpret
from .points import Emitter
from .product_loops import ProductLoops, Tile

_CHAINS = 4  # sums that do not wait for each other
_AHEAD = 512  # words


class IntegerLoops(ProductLoops):
    """Multiplies integers. At a step a lane adds up two products of int16, or four of bytes."""

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        assert product.dot
        self.dot, self.span = product.dot, product.dot.span

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        ends = (tir.truncdiv(at + self.span - 1, self.span) * self.span for at in (first, last))
        with microkernels.declared(self.code, self.dot, self.lanes):
            super()._multiply(tile, rows, *ends)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        for steps in super()._steps(tile, height, panel, tir.truncdiv(count, self.span)):
            yield [step * self.span for step in steps]

    def _step(self, right: Expr, lefts: list[Expr], totals: list[Variable]) -> None:
        length = self.span * self.lanes
        starts = range(0, self.span * self.width, length)
        rights = [load(self.array, right + at, length) for at in starts]
        elements = [load(self.block_array, left, self.span) for left in lefts]
        microkernels.add_dot_products(self.code, self.dot, elements, rights, totals)


class DequantizingLoops(ProductLoops):
    """Multiplies by quantized weights: a few rows in registers, and more by a decoded panel."""

    panels_are_cached = True

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        assert product.encoding
        self.encoding, self.words = product.encoding, self.array

    def _allocate(self) -> None:
        if self.height > FEW_ROWS:
            self.array = self.code.allocate("float32", self.depth * self.width, "panel")
            self.decoded = self.code.variable(integer(-1), "decoded")  # which slab of which panel
        super()._allocate()

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, size = self.code, self.encoding.block
        start, stop = (code.let(tir.truncdiv(at + size - 1, size)) for at in (first, last))
        words = code.let(super()._panel(tile))
        if len(rows) <= FEW_ROWS:
            return self._multiply_in_registers(tile, rows, words, start, stop)
        with code.when_changed(self.decoded, tile.panel * self.depth + first):
            self._decode_panel(words, start, stop)
        super()._multiply(tile, rows, start * size, stop * size)

    def _panel(self, tile: Tile) -> Expr:
        return integer(0)

    def _decode_panel(self, words: Expr, start: Expr, stop: Expr) -> None:
        code = self.code
        with code.loop(start, stop) as number:
            header = code.let(words + number * (self.encoding.rows * self.width))
            scales = self._floats(header)
            for depth, _, steps in self._decoded(header, number):
                for at, step, scale in zip(self.vectors, steps, scales):
                    code.store(self.array, depth * self.width + at, step * scale)

    def _multiply_in_registers(
        self, tile: Tile, rows: list[Expr], words: Expr, start: Expr, stop: Expr
    ) -> None:
        """Add up the codes of each block, and scale the sums in place of the weights."""
        code, lanes, zero = self.code, self.lanes, literal(0, "float32", self.lanes)
        places = range(0, len(rows) * self.width, lanes)
        with code.when(tir.EQ(start, integer(0))):
            for place in places:
                code.store(self.sums, tile.start + place, zero)
        outside = [code.let(x) for x in (self._corner(tile), tile.start)]
        with code.outlined("tile"):
            corner, own, words, start, stop = map(code.let, (*outside, words, start, stop))
            lefts = [code.let(corner + row * self.pitch) for row in rows]
            with code.loop(start, stop) as number:
                header = code.let(words + number * (self.encoding.rows * self.width))
                chains = [self._zeros(len(rows)) for _ in range(max(_CHAINS // len(places), 1))]
                for depth, turn, steps in self._decoded(header, number):
                    at, sums = [left + depth for left in lefts], chains[turn % len(chains)]
                    microkernels.add_outer_product(code, self.block_array, at, steps, sums)
                for place, scale, *parts in zip(places, self._floats(header) * len(rows), *chains):
                    total = sum((part.value for part in parts[1:]), parts[0].value)
                    before = load(self.sums, own + place, lanes)
                    code.store(self.sums, own + place, total * scale + before)

    def _floats(self, row: Expr) -> list[Expr]:
        vectors = (load(self.words, row + at, self.lanes) for at in self.vectors)
        return [self.code.let(reinterpret(vector, "float32")) for vector in vectors]

    def _decoded(self, header: Expr, number: Expr) -> Iterator[tuple[Expr, int, list[Expr]]]:
        """Yield each row of a block: its depth, its place in a word, its codes less the zeros."""
        code, encoding, lanes = self.code, self.encoding, self.lanes
        zeros = self._floats(header + self.width) if encoding.has_zeros else []
        with code.loop(0, encoding.rows - encoding.header) as row:
            position = code.let(header + (row + encoding.header) * self.width)
            code.prefetch(self.words, position + _AHEAD, self.width)
            words = [code.let(load(self.words, position + at, lanes)) for at in self.vectors]
            down = literal(32 - encoding.bits, "int32", lanes)
            for place in range(encoding.per_word):
                up = literal(32 - encoding.bits * (place + 1), "int32", lanes)
                steps = [convert((word << up) >> down, "float32") for word in words]
                steps = [step - zero for step, zero in zip(steps, zeros)] or steps
                depth = number * encoding.block + row * encoding.per_word + place
                yield depth, place, [code.let(step) for step in steps]
