"""The loops of a product.

A thread widens a block of the first operand's rows into memory of its own; for a convolution
that gathers the windows. It then runs each panel of the second operand past the block, a tile
of sums at a time, and applies the rest of the kernel to each tile while that is still in cache.
"""

import itertools
from typing import Any

import numpy as np

from ...graph import dims
from ..fusion import terms
from ..fusion.terms import Index, Load, Piece, Product, merge_axes, volume
from .code import Expr, convert, integer, literal, load, splat, tir
from .points import Emitter, Point

_BLOCK_ELEMENTS = 48 * 1024  # leaves most of a small L2 cache to the panels
_BLOCK_ROWS = 48, 192  # the fewest that repay fetching a panel, and the most that help
_WORTH_THREADS = 100_000  # multiplications
_LINE = 64  # bytes


def write_product(emitter: Emitter, piece: Piece, product: Product) -> None:
    _Loops(emitter, piece, product).write()


def _ceil_divide(a: Expr, b: Expr | int) -> Expr:
    return tir.truncdiv(a + b - 1, b)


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

    def write(self) -> None:
        """A task is a tile. They are numbered by batch, then block, then panel, then row."""
        code, height = self.code, self.height
        rows = code.size(volume(self.rows))
        tiles, panels = (
            _ceil_divide(rows, height),
            _ceil_divide(code.size(self.columns), self.width),
        )
        fewest, most = _BLOCK_ROWS
        wanted = min(
            max(_BLOCK_ELEMENTS // max(terms.estimate(volume(self.product.depth)), 1), fewest), most
        )
        tasks = code.size(volume(self.batch)) * tiles * panels
        work = dims.normal(volume(self.piece.axes) * volume(self.product.depth))
        with code.share(tasks, not isinstance(work, int) or work > _WORTH_THREADS) as (start, stop):
            tall = -(-wanted * 3 // 2 // height)
            block = code.allocate(self.product.dtype, self.pitch * (tall * height), "block")
            # Blocks differ by a tile at most, and have up to one and a half times the rows wanted.
            blocks = code.let(_ceil_divide(tiles, tall))
            first, last = (tir.truncdiv(task, tiles * panels) for task in (start, stop - 1))
            with (
                code.loop(code.let(first), code.let(last) + 1) as item,
                code.loop(0, blocks) as number,
            ):
                top, bottom = (code.let(tir.truncdiv(tiles * (number + n), blocks)) for n in (0, 1))
                before = (item * tiles + top) * panels
                begin = code.let(tir.max(start - before, 0))
                end = code.let(tir.min(stop - before, (bottom - top) * panels))
                with code.when(begin < end):
                    point = Point(self.emitter.unravel(item, self.batch))
                    count = code.let(tir.min(bottom * height, rows) - top * height)
                    self._widen(block, point, top * height, count)
                    with code.loop(begin, end) as task:
                        panel = code.let(tir.truncdiv(task, bottom - top))
                        tile = code.let(task - panel * (bottom - top))
                        self._tile(block, point, panel, top, tile, count)

    def _widen(self, block: Any, point: Point, first: Expr, count: Expr) -> None:
        emitter, operand = self.emitter, self.product.operands[0]
        indexes, within = terms.indexes(terms.walk(operand)), Index.dense(self.product.depth)
        with self.code.loop(0, count) as row:
            point = point.at(emitter.unravel(first + row, merge_axes(self.rows, indexes)))
            for inner in emitter.points(point, merge_axes(self.product.depth, indexes)):
                position = row * self.pitch + emitter.position(within, inner)
                self.code.store(block, position, emitter.evaluate(operand, inner, {}))

    def _tile(
        self, block: Any, point: Point, panel: Expr, top: Expr, tile: Expr, count: Expr
    ) -> None:
        code, height = self.code, self.height
        sums = code.allocate(self.product.dtype, height * self.width, "sums")
        rows = code.let(tir.min(count - tile * height, height))
        # Each height of tile has code of its own. One that is too tall repeats the last row.
        total = volume(self.rows)
        if isinstance(total, int):
            heights = sorted({height, total % height or height})
        else:
            heights = sorted({1, (height + 1) // 2, height})
        for shorter, taller in itertools.pairwise([0, *heights]):
            with code.when(tir.And(integer(shorter) < rows, rows <= taller)):
                exact = isinstance(total, int)
                starts = [
                    code.let(
                        (tile * height + (row if exact else tir.min(rows - 1, row))) * self.pitch
                    )
                    for row in range(taller)
                ]
                self._multiply(block, starts, point.at({self.product.column: panel}), tile, sums)
        self._finish(sums, point, panel, (top + tile) * height, rows)

    def _multiply(
        self, block: Any, starts: list[Expr], point: Point, tile: Expr, sums: Any
    ) -> None:
        code, dtype, lanes = self.code, self.product.dtype, self.emitter.cpu.lanes
        panels = self.product.operands[1]
        assert isinstance(panels, Load)
        array, origin = (
            self.emitter.arrays[panels.source],
            code.let(self.emitter.position(panels.index, point)),
        )
        columns = range(0, self.width, lanes)
        registers = [[code.allocate(dtype, lanes, "sum") for _ in columns] for _ in starts]
        for register in itertools.chain(*registers):
            code.store(register, 0, literal(0, dtype, lanes))

        # While the tiles of a block work on one panel, they fetch the next between them.
        tiles = min(
            -(-terms.estimate(volume(self.rows)) // self.height), _BLOCK_ROWS[0] // self.height
        )
        line = _LINE // np.dtype(panels.dtype).itemsize
        share = -(-self.width // max(tiles, 1))
        ahead = code.let(origin + self.depth * (self.width + tir.min(tile, tiles - 1) * share))
        with code.loop(0, self.depth) as step:
            for offset in range(0, share, line):
                code.prefetch(array, ahead + step * share + offset)
            here = origin + step * self.width
            right = [code.let(convert(load(array, here + at, lanes), dtype)) for at in columns]
            for start, row in zip(starts, registers):
                left = code.let(splat(load(block, start + step), lanes))
                for factor, register in zip(right, row):
                    code.store(register, 0, left * factor + load(register, 0, lanes))
        for number, row in enumerate(registers):
            for column, register in zip(columns, row):
                code.store(sums, number * self.width + column, load(register, 0, lanes))

    def _finish(self, sums: Any, point: Point, panel: Expr, first: Expr, count: Expr) -> None:
        """Compute and store the kernel's result from a tile of sums."""
        emitter, code, column = self.emitter, self.code, self.product.column
        parts = terms.walk(self.piece.term, known=[self.product])
        rows = merge_axes(self.rows, [*terms.indexes(parts), self.piece.target])
        left, lanes = panel * self.width, emitter.cpu.lanes
        whole = tir.min(
            code.size(self.columns // lanes) - panel * (self.width // lanes), self.width // lanes
        )
        if dims.normal(self.columns % self.width) == 0:
            whole = integer(self.width // lanes)

        def store(at: Point, row: Expr) -> None:
            value = load(sums, row * self.width + at.coordinates[column] - left, at.lanes)
            result = emitter.evaluate(self.piece.term, at, {self.product: lambda _: value})
            emitter.write(emitter.result, self.piece.target, at, result)

        with code.loop(0, count) as row:
            point = point.at(emitter.unravel(first + row, rows))
            if terms.estimate(self.columns) >= lanes or not isinstance(self.columns, int):
                with code.loop(0, whole) as vector:
                    store(point.vector(column, left + vector * lanes, lanes), row)
            if dims.normal(self.columns % lanes) != 0:
                with code.when(code.size(self.columns) < left + self.width):
                    for at in emitter.remainder(point, column, self.columns):
                        store(at, row)
