"""The loops of a product whose weights are a parameter, and so can't be packed at compile time.

To pack them all at each call would take three trips through memory. So a few rows read them where
they lie, and more rows share a copy of one slab of one panel, which stays in the cache.
"""

from collections.abc import Iterator

import numpy as np

from ....tvm_ir.version import tir
from ..fusion.terms import Piece, Product
from ..fusion.tiles import FEW_ROWS
from .code import LINE, Expr, ceil_divide, convert, integer, literal, load, splat, transposed
from .elementwise_loops import across_lanes
from .points import Emitter
from .product_loops import ProductLoops, Tile, Workspace

# Where the weights' rows are dense, a slab has so many, of which all the panels are read in turn.
_SLAB, _SLAB_OF_FEW = 64, 16
_AHEAD = 4096  # bytes


class UnpackedLoops(ProductLoops):
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        self.weights, self.lanes = self.array, emitter.cpu.lanes
        self.down, self.across = (self.panels.index.step(axis) for axis in (-1, product.column))
        self.stride, self.is_few = integer(self.width), self.row_count <= FEW_ROWS
        self.in_a_line = LINE // np.dtype(self.panels.dtype).itemsize

    def _workspace(self) -> Workspace:
        self.array = self.code.allocate("float32", self.depth * self.width, "panel")
        self.packed = self.code.allocate("int64", 1, "packed")  # which slab of which panel
        self.code.store(self.packed, 0, integer(-1))
        return super()._workspace()

    def _slab_count(self, rows: Expr) -> Expr:
        if self.down == 1:
            return super()._slab_count(rows)
        return ceil_divide(
            self.depth, tir.Select(self.is_few, *map(integer, (_SLAB_OF_FEW, _SLAB)))
        )

    def _panel(self, tile: Tile) -> Expr:
        return integer(0)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        """They fetch the same slab of the next panel."""
        code, pitch = self.code, self.width if self.down == 1 else self.down
        start = code.let(self._column(tile, self.width) + tir.truncdiv(panel, self.width) * pitch)
        with code.loop(0, count) as step:
            for at in range(0, self.width, self.in_a_line):
                code.prefetch(self.weights, start + step * pitch + at)
            yield [step]

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, lanes = self.code, self.lanes
        first, last = (code.let(ceil_divide(at, lanes) * lanes) for at in (first, last))
        if len(rows) <= FEW_ROWS:
            with code.when(self.is_few):
                (self._along_columns if self.down == 1 else self._along_rows)(
                    tile, rows, first, last
                )
        with code.when(tir.Not(self.is_few) if len(rows) <= FEW_ROWS else tir.const(True)):
            slab = tile.panel * self.depth + first
            with code.when(tir.NE(load(self.packed, 0), slab)):
                code.store(self.packed, 0, slab)
                (self._pack_columns if self.down == 1 else self._pack_rows)(tile, first, last)
            super()._multiply(tile, rows, first, last)

    def _column(self, tile: Tile, offset: int | Expr, lanes: int = 1) -> Expr:
        """Where a column starts. Those past the end, which are never stored, repeat the last."""
        column = tir.min(tile.panel * self.width + offset, self.columns - lanes)
        return self.code.let(column * self.across + self.code.size(self.panels.index.offset))

    def _read(self, position: Expr) -> Expr:
        return self.code.let(convert(load(self.weights, position, self.lanes), "float32"))

    def _rows_of_weights(
        self, tile: Tile, first: Expr, last: Expr
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        starts = [self._column(tile, at, self.lanes) for at in range(0, self.width, self.lanes)]
        with self.code.loop(first, last) as step:
            yield step, [self._read(start + step * self.down) for start in starts]

    def _pack_rows(self, tile: Tile, first: Expr, last: Expr) -> None:
        for step, vectors in self._rows_of_weights(tile, first, last):
            for n, vector in enumerate(vectors):
                self.code.store(self.array, step * self.width + n * self.lanes, vector)

    def _along_rows(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, lanes, corner = self.code, self.lanes, self.code.let(self._corner(tile))
        places = [
            n * self.width + at for n in range(len(rows)) for at in range(0, self.width, lanes)
        ]
        cells = [code.allocate("float32", lanes, "sum") for _ in places]
        following = self._column(tile, 2 * self.width)
        for cell, place in zip(cells, places):
            code.store(cell, 0, literal(0, "float32", lanes))
            with code.when(first > 0):
                code.store(cell, 0, load(tile.sums, tile.start + place, lanes))
        for step, vectors in self._rows_of_weights(tile, first, last):
            own, ahead = iter(cells), following + step * self.down
            for at in range(0, self.width, self.in_a_line):
                code.prefetch(self.weights, ahead + at)
            for row in rows:
                element = splat(load(tile.block.array, corner + row * self.pitch + step), lanes)
                for vector, cell in zip(vectors, own):
                    code.store(cell, 0, element * vector + load(cell, 0, lanes))
        for cell, place in zip(cells, places):
            code.store(tile.sums, tile.start + place, load(cell, 0, lanes))

    def _pack_columns(self, tile: Tile, first: Expr, last: Expr) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.width // lanes) as group:
            starts = [self._column(tile, group * lanes + n) for n in range(lanes)]
            with code.loop(0, tir.truncdiv(last - first, lanes)) as square:
                places = [start + first + square * lanes for start in starts]
                for n, vector in enumerate(transposed(code, list(map(self._read, places)))):
                    code.store(
                        self.array,
                        (first + square * lanes + n) * self.width + group * lanes,
                        vector,
                    )

    def _along_columns(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        code, lanes, corner = self.code, self.lanes, self.code.let(self._corner(tile))
        ahead = _AHEAD * self.in_a_line // LINE
        with code.loop(0, self.width) as column:
            start = self._column(tile, column)
            cells = [code.allocate("float32", lanes, "sum") for _ in rows]
            for cell in cells:
                code.store(cell, 0, literal(0, "float32", lanes))
            with code.loop(0, tir.truncdiv(last - first, lanes)) as step:
                at = code.let(first + step * lanes)
                code.prefetch(self.weights, start + at + ahead)
                vector = self._read(start + at)
                for row, cell in zip(rows, cells):
                    elements = load(tile.block.array, corner + row * self.pitch + at, lanes)
                    code.store(cell, 0, elements * vector + load(cell, 0, lanes))
            for n, cell in enumerate(cells):
                place, total = (
                    tile.start + n * self.width + column,
                    across_lanes(code, "add", load(cell, 0, lanes)),
                )
                before = tir.Select(first > 0, load(tile.sums, place), literal(0, "float32"))
                code.store(tile.sums, place, before + total)
