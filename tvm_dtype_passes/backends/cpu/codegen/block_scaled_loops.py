"""The loops of a product of floats in int16, as `fusion/block_scales.py` describes it.

The weights stay floats in memory, so that a tile can always fall back on them. A block of a panel
is converted into the nearest cache, and all the rows go past it there.
"""

from typing import Any

from ....tvm_ir.version import tir
from ..fusion.block_scales import BLOCK, FEWEST_ROWS
from ..fusion.terms import Load, Piece, Product, volume
from . import block_routines as routines
from .code import Expr, Variable, ceil_divide, integer, literal, load
from .points import Emitter
from .product_loops import Block, ProductLoops, Tile

_SHARING_ROWS = 48  # threads do not divide fewer rows of a panel, since each would convert it


class BlockScaledLoops(ProductLoops):
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        table = product.operands[2]
        assert product.dot and isinstance(table, Load)
        self.dot, self.table, self.scales = product.dot, table, emitter.arrays[table.source]
        self.blocks = -(-volume(product.depth) // BLOCK)
        self.is_tall = self.row_count >= FEWEST_ROWS
        share = -(-self.width // self.fetchers)
        self.shape = routines.TileShape(self.height, self.width, self.lanes, share)

    def _allocate(self) -> None:
        code, tiles = self.code, tir.min(self.tile_count, self.tallest)
        rows = tiles * self.height
        self.codes = code.allocate("int16", rows * self.blocks * BLOCK, "codes")
        self.row_scales = code.allocate("float32", rows * self.blocks, "scales")
        self.spreads = code.allocate("float32", tiles, "spreads")  # the least of a tile's rows
        self.corners = code.allocate("int64", tiles, "corners")  # where a tile's floats start
        self.converted = code.allocate("int32", BLOCK // 2 * self.width, "converted")
        slots = tiles if self.blocks > 1 else integer(1)
        self.sums = code.allocate("float32", slots * (self.height * self.width), "sums")
        self.block_array = self._row_buffer(rows)

    def _pack_block(self, block: Block) -> None:
        """Quantize the rows. To spare the cache, floats are kept only if a panel needs them."""
        code, height = self.code, self.height
        table = self.emitter.position(self.table.index, block.point)
        most_needed = code.let(load(self.scales, table + self.blocks * self.width + 1))
        free = code.variable(block.corner, "free")
        with code.loop(0, block.tiles) as number:
            corner, top = code.let(free.value), number * height
            count = code.let(tir.min(block.rows - top, height))
            code.store(self.corners, number, corner)
            code.store(self.spreads, number, literal(0, "float32"))
            if not self.in_place:
                with code.loop(0, count) as row:
                    self._pack_row(block, top + row, code.let(corner + row * self.pitch))
            with code.when(self.is_tall):
                floats, least = (self.block_array, corner), (self.spreads, number)
                arrays = floats, *self._integers(number, 0), least
                sizes = volume(self.product.depth), height
                code.call(routines.quantize_rows, sizes, arrays, [count, self.pitch])
            is_needed = load(self.spreads, number) <= most_needed
            with code.when(tir.const(True) if self.in_place else is_needed):
                free.set(corner + height * self.pitch)

    def _integers(self, tile: Expr, part: Expr) -> list[tuple[Any, Expr]]:
        """Where a block of a tile starts, and where its scales do."""
        place = (tile * self.blocks + part) * self.height
        return [(self.codes, place * BLOCK), (self.row_scales, place)]

    def _corner(self, tile: Tile) -> Expr:
        return load(self.corners, tile.number)

    def _tasks(self, block: Block, begin: Expr, end: Expr) -> None:
        code, tiles = self.code, block.tiles
        together = code.let(ceil_divide(tiles, tir.max(tir.truncdiv(block.rows, _SHARING_ROWS), 1)))
        length = code.let(tir.Select(self.is_tall, integer(BLOCK), self.depth))
        with code.loop(tir.truncdiv(begin, tiles), ceil_divide(end, tiles)) as panel:
            top, bottom = (
                code.let(tir.min(ceil_divide(tir.max(at, 0), together) * together, tiles))
                for at in (begin - panel * tiles, end - panel * tiles)
            )
            with code.loop(0, ceil_divide(self.depth, length)) as part:
                is_converted = code.variable(integer(0), "done")
                with code.loop(top, bottom) as number:
                    slot = number if self.blocks > 1 else integer(0)
                    tile = self._tile(block, panel, number, slot)
                    with code.when(self.is_tall):
                        self._multiply_block(tile, part, is_converted)
                    if not isinstance(volume(self.rows), int):
                        with code.when(tir.Not(self.is_tall)):
                            for offsets in self._heights(tile.rows):
                                self._multiply(tile, offsets, integer(0), self.depth)
                    with code.when((part + 1) * length >= self.depth):
                        self._finish(tile)

    def _multiply_block(self, tile: Tile, part: Expr, is_converted: Variable) -> None:
        code, shape, first = self.code, self.shape, self.code.let(part * BLOCK)
        count = code.let(tir.min(self.depth - first, BLOCK))
        point = tile.block.point.at({self.product.column: tile.panel})
        table = code.let(self.emitter.position(self.table.index, point))
        start = code.let(self._panel(tile) + first * self.width)
        # The tiles fetch the weights that come next between them.
        ahead = start + count * (self.width + tir.min(tile.number, self.fetchers - 1) * shape.share)
        weights, scales = (self.array, start), (self.scales, table + part * self.width)
        words, rest = (self.converted, 0), [(self.array, ahead), (self.sums, tile.start)]

        spread_needed = load(self.scales, table + self.blocks * self.width)
        is_even = load(self.spreads, tile.number) > spread_needed
        with code.when(is_even):
            with code.when_changed(is_converted, integer(1)):
                panel = shape._replace(height=0, share=0)
                code.call(routines.convert_weights, panel, [weights, scales, words], [count])
            arrays = [*self._integers(tile.number, part), words, scales, *rest]
            for offsets in self._heights(tile.rows):
                how = shape._replace(height=len(offsets)), self.dot
                code.call(routines.multiply_integers, how, arrays, [first, count])
        with code.when(tir.Not(is_even)):
            arrays = [(self.block_array, self._corner(tile) + first), weights, *rest]
            numbers = [first, count, tile.rows, self.pitch]
            code.call(routines.multiply_floats, shape, arrays, numbers)
