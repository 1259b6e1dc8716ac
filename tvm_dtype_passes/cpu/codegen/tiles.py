"""The loops of a product.

A thread widens a block of the first operand's rows into memory of its own; for a convolution
that gathers the windows. It then runs each panel of the second operand past the block, a tile
of sums at a time, and applies the rest of the kernel to each tile while that is still in cache.
A block that is too deep for the cache is gone through in slabs, a group of tiles at a time.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...graph import dims
from ..fusion import terms
from ..fusion.terms import Index, Load, Piece, Product, merge_axes, volume
from .code import Expr, convert, integer, literal, load, splat, tir
from .points import Emitter, Point

_SLAB_ELEMENTS = 56 * 1024  # leaves half of a small L2 cache to the panels and the sums
_GROUP_ELEMENTS = 32 * 1024
_BLOCK_ROWS = 108, 288  # the most in a deep block, and in a shallow one
_FETCHING_ROWS = 48  # so many rows of a block share the fetching of the next panel
_WORTH_THREADS = 30_000  # multiplications
_LINE = 64  # bytes


def write_product(emitter: Emitter, piece: Piece, product: Product) -> None:
    _Loops(emitter, piece, product).write()


def _ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return tir.truncdiv(a + b - 1, b)


class _Block(NamedTuple):
    array: Any
    point: Point  # in the batch
    first: Expr  # row
    rows: Expr
    tiles: Expr  # down a panel


class _Loops:
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        self.emitter, self.code, self.piece, self.product = emitter, emitter.code, piece, product
        self.height, self.width = product.tile
        self.rows = tuple(pair for pair in piece.axes if pair[0] in product.rows)
        self.columns = dict(piece.axes)[product.column]
        others = (*product.rows, product.column)
        self.batch = tuple(pair for pair in piece.axes if pair[0] not in others and pair[1] != 1)
        self.depth = self.code.size(volume(product.depth))
        # An odd number of cache lines, so that the rows of a tile do not evict each other.
        self.pitch = self.code.size((volume(product.depth) + 15) // 32 * 32 + 16)
        fitting = _SLAB_ELEMENTS // max(terms.estimate(volume(product.depth)), 1)
        self.tallest = int(np.clip(fitting, *_BLOCK_ROWS)) // self.height  # a block, in tiles

    def write(self) -> None:
        """A task is a tile. They are numbered by batch, then block, then panel, then row."""
        code, height = self.code, self.height
        rows = code.size(volume(self.rows))
        tiles = _ceil_divide(rows, height)
        panels = _ceil_divide(code.size(self.columns), self.width)
        tasks = code.size(volume(self.batch)) * tiles * panels
        work = dims.normal(volume(self.piece.axes) * volume(self.product.depth))
        with code.share(tasks, code.size(work) > _WORTH_THREADS) as (start, stop):
            most = tir.min(tiles, self.tallest) * height
            array = code.allocate(self.product.dtype, self.pitch * most, "block")
            slabs = tir.max(_ceil_divide(most * self.depth, _SLAB_ELEMENTS), 1)
            group = _GROUP_ELEMENTS // (height * self.width)
            slots = tir.min((slabs - 1) * group + 1, group)  # a single slab leaves no sums waiting
            sums = code.allocate(self.product.dtype, slots * (height * self.width), "sums")
            blocks = _ceil_divide(tiles, self.tallest)
            first, last = (code.let(tir.truncdiv(n, tiles * panels)) for n in (start, stop - 1))
            with code.loop(first, last + 1) as item, code.loop(0, blocks) as number:
                top, bottom = code.part(tiles, blocks, number)
                before = (item * tiles + top) * panels
                begin = code.let(tir.max(start - before, 0))
                end = code.let(tir.min(stop - before, (bottom - top) * panels))
                with code.when(begin < end):
                    point = Point(self.emitter.unravel(item, self.batch))
                    count = code.let(tir.min(bottom * height, rows) - top * height)
                    block = _Block(array, point, top * height, count, bottom - top)
                    self._widen(block)
                    self._tasks(block, begin, end, slabs, sums, slots)

    def _widen(self, block: _Block) -> None:
        emitter, operand = self.emitter, self.product.operands[0]
        indexes, within = terms.indexes(terms.walk(operand)), Index.dense(self.product.depth)
        with self.code.loop(0, block.rows) as row:
            place = emitter.unravel(block.first + row, merge_axes(self.rows, indexes))
            depth = merge_axes(self.product.depth, indexes)
            for point in emitter.points(block.point.at(place), depth):
                position = row * self.pitch + emitter.position(within, point)
                self.code.store(block.array, position, emitter.evaluate(operand, point, {}))

    def _tasks(
        self, block: _Block, begin: Expr, end: Expr, slabs: Expr, sums: Any, slots: Expr
    ) -> None:
        code, height = self.code, self.height
        with (
            code.loop(0, _ceil_divide(end - begin, slots)) as group,
            code.loop(0, slabs) as slab,
            code.loop(0, tir.min(end - begin - group * slots, slots)) as slot,
        ):
            task, steps = begin + group * slots + slot, code.part(self.depth, slabs, slab)
            panel = code.let(tir.truncdiv(task, block.tiles))
            tile = code.let(task - panel * block.tiles)
            rows = code.let(tir.min(block.rows - tile * height, height))
            point, own = block.point.at({self.product.column: panel}), slot * (height * self.width)
            for offsets in self._heights(rows):
                self._multiply(block.array, offsets, point, tile, steps, sums, own)
            with code.when(tir.EQ(slab, slabs - 1)):
                self._finish(block.point, panel, block.first + tile * height, rows, sums, own)

    def _heights(self, rows: Expr) -> Iterator[list[Expr]]:
        """Each height of tile has code of its own. One that is too tall repeats the last row."""
        total, height = volume(self.rows), self.height
        exact = isinstance(total, int)
        heights = {height, total % height or height} if exact else {1, (height + 1) // 2, height}
        for shorter, taller in itertools.pairwise([0, *sorted(heights)]):
            with self.code.when(tir.And(integer(shorter) < rows, rows <= taller)):
                yield [row if exact else tir.min(rows - 1, row) for row in range(taller)]

    def _multiply(
        self,
        block: Any,
        rows: list[Expr],
        point: Point,
        tile: Expr,
        steps: tuple[Expr, Expr],
        sums: Any,
        own: Expr,
    ) -> None:
        """Add these steps of the depth to a tile's sums, which lie in `sums` from `own` on."""
        code, dtype, lanes = self.code, self.product.dtype, self.emitter.cpu.lanes
        panels = self.product.operands[1]
        assert isinstance(panels, Load)
        array, (first, last) = self.emitter.arrays[panels.source], steps
        columns = range(0, self.width, lanes)
        places = [row * self.width + column for row in range(len(rows)) for column in columns]
        # While the tiles of a block work on one panel, they fetch the next between them.
        fetchers = -(-min(terms.estimate(volume(self.rows)), _FETCHING_ROWS) // self.height)
        share = -(-self.width // fetchers)
        panel = self.emitter.position(panels.index, point) + first * self.width
        ahead = self.depth * self.width + tir.min(tile, fetchers - 1) * share * (last - first)
        corner = tile * self.height * self.pitch + first
        outside = [code.let(x) for x in (panel, panel + ahead, corner, last - first, own)]

        with code.apart("tile"):  # among the loops around it, LLVM would spill the sums
            panel, ahead, corner, count, own = map(code.let, outside)
            starts = [code.let(corner + row * self.pitch) for row in rows]
            registers = [code.allocate(dtype, lanes, "sum") for _ in places]
            for register in registers:
                code.store(register, 0, literal(0, dtype, lanes))
            with code.when(first > 0):
                for register, place in zip(registers, places):
                    code.store(register, 0, load(sums, own + place, lanes))
            with code.loop(0, count) as step:
                for offset in range(0, share, _LINE // np.dtype(panels.dtype).itemsize):
                    code.prefetch(array, ahead + step * share + offset)
                here = panel + step * self.width
                right = [code.let(convert(load(array, here + at, lanes), dtype)) for at in columns]
                for row, start in enumerate(starts):
                    left = code.let(splat(load(block, start + step), lanes))
                    for factor, register in zip(right, registers[row * len(columns) :]):
                        code.store(register, 0, left * factor + load(register, 0, lanes))
            for register, place in zip(registers, places):
                code.store(sums, own + place, load(register, 0, lanes))

    def _finish(
        self, point: Point, panel: Expr, first: Expr, count: Expr, sums: Any, own: Expr
    ) -> None:
        """Compute and store the kernel's result from a tile of sums."""
        emitter, code, column = self.emitter, self.code, self.product.column
        parts = terms.walk(self.piece.term, known=[self.product])
        rows = merge_axes(self.rows, [*terms.indexes(parts), self.piece.target])
        left, whole = panel * self.width, code.size(self.columns // self.width)

        def store(at: Point, row: Expr) -> None:
            value = load(sums, own + row * self.width + at.coordinates[column] - left, at.lanes)
            result = emitter.evaluate(self.piece.term, at, {self.product: lambda _: value})
            emitter.write(emitter.result, self.piece.target, at, result)

        with code.loop(0, count) as row:
            point = point.at(emitter.unravel(first + row, rows))
            if self.columns // self.width != 0:
                with code.when(panel < whole):
                    store(point.vector(column, left, self.width), row)
            if dims.normal(self.columns % self.width) != 0:
                with code.when(panel >= whole):
                    for at in emitter.remainder(point, column, self.columns, self.width):
                        store(at, row)
