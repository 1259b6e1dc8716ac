"""The loops of a product whose weights are a parameter, and so can't be packed at compile time.

To pack them all at each call would take three trips through memory. So a few rows read them where
they lie, and more rows share a copy of one slab of one panel, which stays in the cache.
"""

from collections.abc import Iterator

from ....tvm_ir.version import tir
from ..fusion.terms import Piece, Product
from ..fusion.tiles import FEW_ROWS
from .code import Expr, ceil_divide, convert, integer, item_size, literal, load, transposed
from .functions import across_lanes
from .microkernels import add_outer_product, zeros
from .points import Emitter
from .product_loops import AHEAD, ProductLoops, Tile

# Where the weights' rows are dense, a slab has so many, of which all the panels are read in turn.
_SLAB, _SLAB_OF_FEW = 64, 16


class UnpackedLoops(ProductLoops):
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        self.weights = self.array
        self.down, self.across = (self.panels.index.step(axis) for axis in (-1, product.column))
        self.stride, self.is_few = integer(self.width), self.row_count <= FEW_ROWS

    def _allocate(self) -> None:
        self.array = self.code.allocate("float32", self.depth * self.width, "panel")
        self.packed = self.code.variable(integer(-1), "packed")  # which slab of which panel
        super()._allocate()

    def _slab_count(self, rows: Expr) -> Expr:
        if self.down == 1:
            return super()._slab_count(rows)
        slab = tir.Select(self.is_few, integer(_SLAB_OF_FEW), integer(_SLAB))
        return ceil_divide(self.depth, slab)

    def _panel(self, tile: Tile) -> Expr:
        return integer(0)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        """Loop over the depth, and prefetch the same slab of the next panel."""
        code, pitch = self.code, self.width if self.down == 1 else self.down
        start = code.let(self._column(tile, self.width) + tir.truncdiv(panel, self.width) * pitch)
        with code.loop(0, count) as step:
            code.prefetch(self.weights, start + step * pitch, self.width)
            yield [step]

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, lanes = self.code, self.lanes
        first, last = (code.let(ceil_divide(at, lanes) * lanes) for at in (first, last))
        in_place = self._along_columns if self.down == 1 else self._along_rows
        copy = self._copy_columns if self.down == 1 else self._copy_rows
        if len(rows) <= FEW_ROWS:
            with code.when(self.is_few):
                in_place(tile, rows, first, last)
        with code.when(tir.Not(self.is_few) if len(rows) <= FEW_ROWS else tir.const(True)):
            with code.when_changed(self.packed, tile.panel * self.depth + first):
                copy(tile, first, last)
            super()._multiply(tile, rows, first, last)

    def _column(self, tile: Tile, offset: int | Expr, lanes: int = 1) -> Expr:
        """Where a column starts. Those past the end, which are never stored, repeat the last."""
        column = tir.min(tile.panel * self.width + offset, self.columns - lanes)
        return self.code.let(column * self.across + self.code.size(self.panels.index.offset))

    def _read(self, position: Expr) -> Expr:
        return self.code.let(convert(load(self.weights, position, self.lanes), "float32"))

    def _dense_rows(self, tile: Tile, first: Expr, last: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        starts = [self._column(tile, at, self.lanes) for at in self.vectors]
        with self.code.loop(first, last) as step:
            yield step, [self._read(start + step * self.down) for start in starts]

    def _copy_rows(self, tile: Tile, first: Expr, last: Expr) -> None:
        for step, vectors in self._dense_rows(tile, first, last):
            for at, vector in zip(self.vectors, vectors):
                self.code.store(self.array, step * self.width + at, vector)

    def _along_rows(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, corner = self.code, self.code.let(self._corner(tile))
        following = self._column(tile, 2 * self.width)
        with self._sums_in_registers(tile, len(rows), first) as sums:
            for step, vectors in self._dense_rows(tile, first, last):
                code.prefetch(self.weights, following + step * self.down, self.width)
                lefts = [self._row(corner, row) + step for row in rows]
                add_outer_product(code, self.block_array, lefts, vectors, sums)

    def _copy_columns(self, tile: Tile, first: Expr, last: Expr) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.width // lanes) as group:
            starts = [self._column(tile, group * lanes + n) for n in range(lanes)]
            with code.loop(0, tir.truncdiv(last - first, lanes)) as square:
                places = [start + first + square * lanes for start in starts]
                for n, vector in enumerate(transposed(code, list(map(self._read, places)))):
                    row = first + square * lanes + n
                    code.store(self.array, row * self.width + group * lanes, vector)

    def _along_columns(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, lanes, corner = self.code, self.lanes, self.code.let(self._corner(tile))
        with code.loop(0, self.width) as column:
            start, sums = self._column(tile, column), zeros(code, len(rows), "float32", lanes)
            with code.loop(0, tir.truncdiv(last - first, lanes)) as step:
                at = code.let(first + step * lanes)
                code.prefetch(self.weights, start + at + AHEAD // item_size(self.weights))
                vector = self._read(start + at)
                for row, total in zip(rows, sums):
                    total.add(load(self.block_array, self._row(corner, row) + at, lanes) * vector)
            for n, total in enumerate(sums):
                place = tile.start + n * self.width + column
                before = tir.Select(first > 0, load(self.sums, place), literal(0, "float32"))
                code.store(self.sums, place, before + across_lanes(code, "add", total.value))
