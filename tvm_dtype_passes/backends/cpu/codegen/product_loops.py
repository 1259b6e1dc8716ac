"""The loops of a product.

A thread packs a block of the first operand's rows into memory of its own, unless they are
plain float32; for a convolution that gathers the windows. It then runs each panel of the second
operand past the block, a tile of sums at a time, and applies the rest of the kernel to each tile.
A block that is too deep for the cache is gone through in slabs, a group of tiles at a time.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np

from ....graph import dims
from ....graph.dims import Dim
from ....tvm_ir.version import tir
from ..fusion import terms
from ..fusion.terms import Axes, Index, Load, Piece, Product, merge_axes, volume
from ..fusion.tiles import FEW_ROWS
from .code import Expr, Variable, ceil_divide, convert, integer, item_size, load
from .microkernels import add_outer_product, zeros
from .points import Emitter, Point
from .work_stealing import Runs, work_stealing

_SLAB_ELEMENTS = 56 * 1024  # leaves half of a small L2 cache to the panels and the sums
_GROUP_ELEMENTS = 32 * 1024
_BLOCK_ROWS = 108, 288  # the most in a deep block, and in a shallow one
_FETCHING_ROWS = 48  # so many rows of a block share the fetching of the next panel
_WORTH_THREADS = 30_000  # multiplications
_STREAMS = 4  # steps of a few rows that are in flight together
AHEAD = 4096  # bytes, of prefetches
_CACHE_WAY = 1024  # elements between rows that would evict each other


def _in_powers_of_two(width: int) -> Iterator[tuple[int, int]]:
    """Cut a row into starts and lengths. LLVM moves a vector of any other length lane by lane."""
    start = 0
    while start < width:
        yield start, (lanes := 1 << (width - start).bit_length() - 1)
        start += lanes


def _rows_in_memory(product: Product, rows: Axes) -> tuple[Load, Dim] | None:
    """The first operand and the step between its rows, if it needs no copy to be multiplied."""
    operand = product.operands[0]
    if not isinstance(operand, Load) or operand.bounds or operand.dtype != "float32":
        return None
    match [merge_axes(axes, [operand.index]) for axes in (rows, product.depth)]:
        case [[(row, _)], [(depth, _)]] if operand.index.step(depth) == 1:
            pitch = operand.index.step(row)
            return (operand, pitch) if pitch % _CACHE_WAY != 0 else None
    return None


class Block(NamedTuple):
    corner: Expr  # where it starts in `block_array`
    item: Expr  # of the batch
    point: Point  # of that item
    first: Expr  # row
    rows: Expr
    tiles: Expr  # down a panel


class Tile(NamedTuple):
    block: Block
    panel: Expr
    number: Expr  # down the block
    rows: Expr
    start: Expr  # of its own among the `sums`


class ProductLoops:
    span = 1  # how much of the depth a step takes
    panels_are_cached = False  # and so need no fetching

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        self.emitter, self.code, self.piece, self.product = emitter, emitter.code, piece, product
        (self.height, self.width), self.lanes = product.tile, emitter.cpu.lanes
        self.vectors = range(0, self.width, self.lanes)  # where each starts in a row of a tile
        panels = product.operands[1]
        assert isinstance(panels, Load)
        self.panels, self.array = panels, emitter.arrays[panels.source]
        self.stride = self.code.size(panels.index.step(-1) or self.width)  # down a panel
        self.rows = product.rows_of(piece)
        self.columns = dict(piece.axes)[product.column]
        others = (*product.rows, product.column)
        self.batch = tuple(pair for pair in piece.axes if pair[0] not in others and pair[1] != 1)
        self.depth = self.code.size(volume(product.depth))
        found = _rows_in_memory(product, self.rows)
        self.in_place = found[0] if found else None
        # An odd number of cache lines, so that the rows of a tile do not evict each other.
        padded = (volume(product.depth) + 15) // 32 * 32 + 16
        self.pitch = self.code.size(found[1] if found else padded)
        fitting = _SLAB_ELEMENTS // max(terms.estimate(volume(product.depth)), 1)
        fitting //= 4 if product.batch_shares_rows else 1  # beside what they are computed from
        self.tallest = int(np.clip(fitting, *_BLOCK_ROWS)) // self.height  # a block, in tiles
        self.row_count = self.code.size(volume(self.rows))
        planned = emitter.cpu.plan_for(volume(self.rows))
        self.fetchers = max(min(planned, _FETCHING_ROWS) // self.height, 1)
        self.tile_count = ceil_divide(self.row_count, self.height)  # down a panel
        self.panel_count = ceil_divide(self.code.size(self.columns), self.width)

    def write(self) -> None:
        """Write the loops. A task is a tile, and those of a block go panel by panel."""
        code, panels = self.code, self.panel_count
        with self._shared(self.tile_count * panels) as runs:
            self._allocate()
            packed = code.variable(integer(-1), "packed")  # the first task of the block at hand
            for start, stop in runs:
                for item, top, bottom, before in self._blocks_between(start, stop):
                    begin = code.let(tir.max(start - before, 0))
                    end = code.let(tir.min(stop - before, (bottom - top) * panels))
                    with code.when(begin < end):
                        block = self._block(item, top * self.height, bottom * self.height)
                        with code.when_changed(packed, before):
                            self._pack_block(block)
                        self._tasks(block, begin, end)

    def _blocks_between(self, start: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yield each block that may have these tasks: its item, its tiles and its first task."""
        code, tiles, panels = self.code, self.tile_count, self.panel_count
        blocks = ceil_divide(tiles, self.tallest)
        if not self.product.batch_shares_rows:
            first, last = (code.let(tir.truncdiv(n, tiles * panels)) for n in (start, stop - 1))
            with code.loop(first, last + 1) as item, code.loop(0, blocks) as number:
                top, bottom = code.part(tiles, blocks, number)
                yield item, top, bottom, (item * tiles + top) * panels
            return
        items = code.size(volume(self.batch))
        with code.loop(0, blocks) as number:
            top, bottom = code.part(tiles, blocks, number)
            is_met = tir.And(top * items * panels < stop, start < bottom * items * panels)
            with code.when(is_met), code.loop(0, items) as item:
                yield item, top, bottom, (top * items + item * (bottom - top)) * panels

    def _shared(self, tasks_of_an_item: Expr) -> AbstractContextManager[Runs]:
        code, work = self.code, volume((*self.piece.axes, *self.product.depth))
        tasks = code.size(volume(self.batch)) * tasks_of_an_item
        return work_stealing(code, self.emitter.cpu, tasks, code.size(work) > _WORTH_THREADS)

    def _allocate(self) -> None:
        """Give a thread its own memory: for a block, and for the sums of `slots` tiles."""
        size, most = self.height * self.width, tir.min(self.tile_count, self.tallest) * self.height
        self.block_array = self._row_buffer(most)
        self.slabs, group = self._slab_count(most), _GROUP_ELEMENTS // size
        self.slots = tir.min((self.slabs - 1) * group + 1, group)  # one slab leaves no sums waiting
        self.sums = self.code.allocate(self.product.dtype, self.slots * size, "sums")

    def _slab_count(self, rows: Expr) -> Expr:
        return tir.max(ceil_divide(rows * self.depth, _SLAB_ELEMENTS), 1)

    def _row_buffer(self, count: Expr) -> Any:
        if self.in_place:
            return self.emitter.arrays[self.in_place.source]
        return self.code.allocate(self.product.operands[0].dtype, self.pitch * count, "block")

    def _block(self, item: Expr, first: Expr, end: Expr) -> Block:
        """The block from row `first` down to `end`, or to the last row."""
        point, corner = Point(self.emitter.unravel(item, self.batch)), integer(0)
        if self.in_place:
            corner = self.emitter.position(self.in_place.index, point) + first * self.pitch
        rows = self.code.let(tir.min(end, self.row_count) - first)
        tiles = self.code.let(ceil_divide(rows, self.height))
        return Block(corner, item, point, first, rows, tiles)

    def _tile(self, block: Block, panel: Expr, number: Expr, slot: Expr) -> Tile:
        rows = self.code.let(tir.min(block.rows - number * self.height, self.height))
        return Tile(block, panel, number, rows, slot * (self.height * self.width))

    def _pack_block(self, block: Block) -> None:
        if not self.in_place:
            with self.code.loop(0, block.rows) as row:
                self._pack_row(block, row, row * self.pitch)

    def _pack_row(self, block: Block, row: Expr, start: Expr) -> None:
        emitter, operand = self.emitter, self.product.operands[0]
        indexes, within = terms.indexes(terms.walk(operand)), Index.dense(self.product.depth)
        place = emitter.unravel(block.first + row, merge_axes(self.rows, indexes))
        for point in emitter.points(block.point.at(place), merge_axes(self.product.depth, indexes)):
            position = start + emitter.position(within, point)
            self.code.store(self.block_array, position, emitter.evaluate(operand, point, {}))

    def _tasks(self, block: Block, begin: Expr, end: Expr) -> None:
        code, slabs, slots = self.code, self.slabs, self.slots
        with (
            code.loop(0, ceil_divide(end - begin, slots)) as group,
            code.loop(0, slabs) as slab,
            code.loop(0, tir.min(end - begin - group * slots, slots)) as slot,
        ):
            task = begin + group * slots + slot
            panel = code.let(tir.truncdiv(task, block.tiles))
            tile = self._tile(block, panel, code.let(task - panel * block.tiles), slot)
            steps = code.part(self.depth, slabs, slab)
            for offsets in self._heights(tile.rows):
                self._multiply(tile, offsets, *steps)
            with code.when(tir.EQ(slab, slabs - 1)):
                self._finish(tile)

    def _heights(self, rows: Expr) -> Iterator[list[Expr]]:
        """Branch on a tile's height, and yield its rows. One that is too tall repeats the last."""
        total, height = volume(self.rows), self.height
        exact = isinstance(total, int)
        heights = {height, total % height or height} if exact else {1, (height + 1) // 2, height}
        for shorter, taller in itertools.pairwise([0, *sorted(heights)]):
            with self.code.when(tir.And(integer(shorter) < rows, rows <= taller)):
                yield [row if exact else tir.min(rows - 1, row) for row in range(taller)]

    def _multiply(self, tile: Tile, rows: list[Expr], first: Expr, last: Expr) -> None:
        """Add these steps of the depth to a tile's sums."""
        code = self.code
        panel, corner = self._panel(tile) + first * self.stride, self._corner(tile) + first
        outside = [code.let(x) for x in (panel, corner, last - first, tile.start)]
        with code.outlined("tile"):  # among the loops around it, LLVM would spill the sums
            panel, corner, count, start = map(code.let, outside)
            lefts = [code.let(self._row(corner, row)) for row in rows]
            with self._sums_in_registers(tile._replace(start=start), len(rows), first) as sums:
                for steps in self._steps(tile, len(rows), panel, count):
                    # A few sums would each wait for the step before, so several steps add up apart.
                    apart = len(steps) > 1 and len(sums) <= _STREAMS
                    totals = self._zeros(len(rows)) if apart else sums
                    for step in steps:
                        right = panel + step * self.stride
                        self._step(right, [x + step for x in lefts], totals)
                    for whole, part in zip(sums, totals) if apart else ():
                        whole.add(part.value)

    def _zeros(self, height: int) -> list[Variable]:
        return zeros(self.code, height * len(self.vectors), self.product.dtype, self.lanes)

    @contextmanager
    def _sums_in_registers(self, tile: Tile, height: int, first: Expr) -> Iterator[list[Variable]]:
        """Load what a tile has added up before the step `first`, and store it again afterwards."""
        sums = self._zeros(height)
        with self.code.when(first > 0):
            for n, total in enumerate(sums):
                total.set(load(self.sums, tile.start + n * self.lanes, self.lanes))
        yield sums
        for n, total in enumerate(sums):
            self.code.store(self.sums, tile.start + n * self.lanes, total.value)

    def _corner(self, tile: Tile) -> Expr:
        """Where the tile's first row starts in its block's array."""
        return tile.block.corner + tile.number * self.height * self.pitch

    def _row(self, corner: Expr, row: Expr) -> Expr:
        return corner + row * self.pitch

    def _panel(self, tile: Tile) -> Expr:
        """Where the tile's panel starts in `self.array`."""
        point = tile.block.point.at({self.product.column: tile.panel})
        return self.emitter.position(self.panels.index, point)

    def _step(self, right: Expr, lefts: list[Expr], totals: list[Variable]) -> None:
        """Add the product of a column of the block and a row of the panel."""
        vectors = (load(self.array, right + at, self.lanes) for at in self.vectors)
        factors = [self.code.let(convert(vector, self.product.dtype)) for vector in vectors]
        add_outer_product(self.code, self.block_array, lefts, factors, totals)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        """The loops over a tile's depth, in the way that best gets the panel out of memory."""
        code, rows = self.code, volume(self.rows)
        if self.panels_are_cached:
            with code.loop(0, count) as step:
                yield [step]
            return
        if height <= FEW_ROWS and (rows == height or not isinstance(rows, int)):
            length = code.let(tir.truncdiv(count, _STREAMS))
            with code.loop(0, length) as step:
                if self.emitter.cpu.reads_in_streams:
                    yield [step + length * stream for stream in range(_STREAMS)]
                else:
                    together, ahead = _STREAMS * self.span, AHEAD // item_size(self.array)
                    here = panel + step * together * self.stride
                    code.prefetch(self.array, here + ahead, together * self.width)
                    yield [step * _STREAMS + offset for offset in range(_STREAMS)]
            with code.loop(length * _STREAMS, count) as step:
                yield [step]
            return
        # While the tiles of a block work on one panel, they fetch the next between them.
        share = -(-self.width * self.span // self.fetchers)
        following = panel + self.depth * self.width
        ahead = code.let(following + tir.min(tile.number, self.fetchers - 1) * share * count)
        with code.loop(0, count) as step:
            code.prefetch(self.array, ahead + step * share, share)
            yield [step]

    def _finish(self, tile: Tile) -> None:
        """Compute and store the kernel's result from a tile of sums."""
        emitter, code, column = self.emitter, self.code, self.product.column
        panel, first = tile.panel, tile.block.first + tile.number * self.height
        parts = terms.walk(self.piece.term, known=[self.product])
        rows = merge_axes(self.rows, [*terms.indexes(parts), self.piece.target])
        left, whole = panel * self.width, code.size(self.columns // self.width)

        def store(at: Point, row: Expr) -> None:
            place = tile.start + row * self.width + at.coordinates[column] - left
            value = load(self.sums, place, at.lanes)
            result = emitter.evaluate(self.piece.term, at, {self.product: lambda _: value})
            self._store(tile.number * self.height + row, at, result)

        with code.loop(0, tile.rows) as row:
            point = tile.block.point.at(emitter.unravel(first + row, rows))
            if self.columns // self.width != 0:
                with code.when(panel < whole):
                    for start, lanes in _in_powers_of_two(self.width):
                        store(point.vector(column, left + start, lanes), row)
            if dims.normal(self.columns % self.width) != 0:
                with code.when(panel >= whole):
                    for at in emitter.remainder(point, column, self.columns, self.width):
                        store(at, row)

    def _store(self, row: Expr, at: Point, value: Expr) -> None:
        """Store a vector of results. `row` counts within the block."""
        self.emitter.write(self.emitter.result, self.piece.target, at, value)
