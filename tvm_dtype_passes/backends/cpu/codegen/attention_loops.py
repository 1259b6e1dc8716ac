"""The loops of an attention: a product whose blocks come from another product and a softmax."""

import math
from typing import Any

from ....graph import dims
from ....tvm_ir.version import tir
from ..fusion import terms
from ..fusion.terms import Apply, Blockwise, Index, Load, Piece, Product, Reduce, Term, volume
from .code import Expr, ceil_divide, integer, literal, load
from .elementwise_loops import row_values
from .points import Emitter, Known, Point
from .product_loops import Block, ProductLoops

_QUERIES = 48  # in a block


class AttentionLoops(ProductLoops):
    panels_are_cached = True  # from a head's first block on

    def __init__(self, emitter: Emitter, piece: Piece, product: Product) -> None:
        super().__init__(emitter, piece, product)
        *_, self.scores, self.weights = terms.find(Blockwise, product)
        # Keys of minus infinity fill the last vector, so that a softmax has no odd lanes.
        self.keys, lanes = volume(product.depth), emitter.cpu.stride
        if _ignores_minus_infinity(self.weights.operands[0], self.scores):
            self.keys = dims.normal((self.keys + lanes - 1) // lanes * lanes)
            self.pitch = self.code.size((self.keys + 31) // 32 * 32 + 16)
        scores = Piece(self.scores.axes, self.scores.operands[0], Index())
        self.scoring = _ScoreLoops(emitter, scores, *terms.find(Product, scores.term))
        both = math.lcm(self.height, self.scoring.height)  # only the last block may have odd rows
        self.queries = -(-_QUERIES // both) * both
        self.tallest = self.queries // self.height

    def write(self) -> None:
        """Write the loops, with a task for each block of queries."""
        code, blocks = self.code, ceil_divide(self.tile_count, self.tallest)
        with self._shared(blocks) as runs:
            self._allocate()
            for start, stop in runs:
                with code.loop(start, stop) as task:
                    item = code.let(tir.truncdiv(task, blocks))
                    first = code.let((task - item * blocks) * self.queries)
                    block = self._block(item, first, first + self.queries)
                    self._pack_block(block)
                    self._tasks(block, integer(0), block.tiles * self.panel_count)

    def _pack_block(self, block: Block) -> None:
        emitter, code, (*queries, (key, _)) = self.emitter, self.code, self.weights.axes
        axes, lanes, array = (*queries, (key, self.keys)), emitter.cpu.stride, self.block_array
        if self.keys != volume(self.product.depth):
            with code.loop(0, block.rows) as row, code.when(self.depth > 0):
                last = row * self.pitch + code.size(self.keys) - lanes
                code.store(array, last, literal(-math.inf, "float32", lanes))
        self.scoring.fill(block, self.queries, array, self.pitch)
        piece = Piece(axes, self.weights.operands[0], Index())
        with code.loop(0, block.rows) as row:
            number = block.item * code.size(volume(self.rows)) + block.first + row
            point, start = Point(emitter.unravel(number, axes[:-1])), code.let(row * self.pitch)
            given: Known = {
                self.scores: lambda at: load(array, start + at.coordinates[key], at.lanes)
            }
            for at, value in row_values(emitter, piece, point, axes[-1:], True, given):
                code.store(array, start + at.coordinates[key], value)


def _ignores_minus_infinity(weights: Term, scores: Term) -> bool:
    """Whether the weights are a softmax of the scores alone, so that such keys add nothing."""

    def is_of_scores(term: Term) -> bool:
        match term:
            case Reduce(op="add", operands=(Apply(op="exp_of_nonpositive"),)):
                return True
            case Reduce(op="maximum_dropping_nan", operands=(x,)):
                while isinstance(x, Apply) and x.op == "cast":
                    (x,) = x.operands
                return x is scores
        return not isinstance(term, Load | Reduce)

    return all(map(is_of_scores, terms.walk(weights, known=[scores])))


class _ScoreLoops(ProductLoops):
    """Puts the scores of some queries into a block of the product that takes them."""

    panels_are_cached = True

    def fill(self, queries: Block, most: int, target: Any, pitch: Expr) -> None:
        code, self.target, self.target_pitch = self.code, target, pitch
        self.block_array = self._row_buffer(most)
        block = self._block(queries.item, queries.first, queries.first + most)
        self._pack_block(block)
        self.sums = code.allocate("float32", self.height * self.width, "sums")
        with code.loop(0, self.panel_count) as panel, code.loop(0, block.tiles) as number:
            tile = self._tile(block, panel, number, integer(0))
            for offsets in self._heights(tile.rows):
                self._multiply(tile, offsets, integer(0), self.depth)
            self._finish(tile)

    def _store(self, row: Expr, at: Point, value: Expr) -> None:
        place = row * self.target_pitch + at.coordinates[self.product.column]
        self.code.store(self.target, place, value)
