"""The loops of a convolution that reads its windows where they lie, in a padded float32 image.

With few output channels, gathering the windows would take a third as long as multiplying them.
"""

from collections.abc import Iterator
from typing import Any

from ..fusion.terms import Load, Piece, Product, merge_axes, volume
from .code import Expr, Variable, integer, load
from .points import Emitter, Point
from .product_loops import Block, ProductLoops, Tile

_MOST_WEIGHTS = 2**16  # these loops count on finding them in the cache


def reads_windows(piece: Piece, product: Product) -> bool:
    image, weights = product.operands[0], dict(piece.axes)[product.column] * volume(product.depth)
    if not (isinstance(image, Load) and image.dtype == "float32" and not image.bounds):
        return False
    depth = merge_axes(product.depth, [image.index])
    is_small = isinstance(weights, int) and weights <= _MOST_WEIGHTS
    return is_small and len(depth) > 1 and image.index.step(depth[-1][0]) == 1


class WindowLoops(ProductLoops):
    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        image = product.operands[0]
        assert isinstance(image, Load)
        self.image, self.in_place = image, None
        *self.lines, (_, self.line) = merge_axes(product.depth, [image.index])

    def _slab_count(self, rows: Expr) -> Expr:
        return integer(1)

    def _row_buffer(self, count: Expr) -> Any:
        self.corners = self.code.allocate("int64", count, "corners")  # of the rows' windows
        return self.emitter.arrays[self.image.source]

    def _pack_block(self, block: Block) -> None:
        emitter, rows = self.emitter, merge_axes(self.rows, [self.image.index])
        with self.code.loop(0, block.rows) as row:
            point = block.point.at(emitter.unravel(block.first + row, rows))
            self.code.store(self.corners, row, emitter.position(self.image.index, point))

    def _corner(self, tile: Tile) -> Expr:
        return tile.number * self.height

    def _row(self, corner: Expr, row: Expr) -> Expr:
        return load(self.corners, corner + row)

    def _steps(self, tile: Tile, height: int, panel: Expr, count: Expr) -> Iterator[list[Expr]]:
        code, lines, index = self.code, tuple(self.lines), self.image.index._replace(offset=0)
        with code.loop(0, code.size(volume(lines))) as number:
            start = code.let(number * self.line)
            place = self.emitter.position(index, Point(self.emitter.unravel(number, lines)))
            self.skipped = code.let(place - start)
            with code.loop(0, self.line) as step:
                yield [start + step]

    def _step(self, right: Expr, lefts: list[Expr], totals: list[Variable]) -> None:
        super()._step(right, [left + self.skipped for left in lefts], totals)
