"""Makes one kernel of an attention's three: the scores, their softmax, and the weighted sum.

That kernel takes a few queries at a time, so their scores stay in the cache, and a long text needs
no memory for the square of its length.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ....graph.dims import Dim
from ....graph.program import Node, Value
from . import terms
from .kernel import Kernel, Launch
from .rules import FLOATS
from .terms import Axes, Blockwise, Index, Load, Piece, Product, Reduce, Term


def with_attention(steps: Sequence[Node | Launch], outputs: Sequence[Value]) -> list[Node | Launch]:
    uses = Counter([*outputs, *(value for step in steps for value in set(step.uses()))])
    launches = {step.result: step for step in steps if isinstance(step, Launch)}
    merged: dict[Value, Launch | None] = {}

    def feeders(launch: Launch) -> list[Launch]:
        own = (value for value in launch.inputs if uses[value] == 1 and value not in merged)
        return [launches[value] for value in own if value in launches]

    for mixing in launches.values():
        chains = ((scores, softmax) for softmax in feeders(mixing) for scores in feeders(softmax))
        for scores, softmax in chains:
            if whole := _merged(scores, softmax, mixing):
                merged |= {scores.result: None, softmax.result: None, mixing.result: whole}
                break
    kept = (merged.get(x.result, x) if isinstance(x, Launch) else x for x in steps)
    return [step for step in kept if step is not None]


def _merged(scores: Launch, softmax: Launch, mixing: Launch) -> Launch | None:
    chain = scores, softmax, mixing
    if any(len(launch.kernel.buffer.pieces) != 1 for launch in chain):
        return None
    first, middle, last = (launch.kernel.buffer.pieces[0] for launch in chain)
    arrays = {source: array for launch in chain for source, array in launch.arrays.items()}
    inner, outer = (_product_of_activations(piece, arrays) for piece in (first, last))
    if not (inner and outer and _reduces_its_rows(middle)):
        return None

    def loads_of(launch: Launch, piece: Piece) -> list[Load]:
        return [x for x in terms.find(Load, piece.term) if arrays[x.source] is launch.result]

    # All three must go through the same pairs of a query and a key, in the same order.
    raw, weights = loads_of(scores, middle), loads_of(softmax, last)
    pairs = (*last.axes[:-1], *outer.depth)
    orders = [(first.target, first.axes), (middle.target, middle.axes)]
    orders += [(load.index, middle.axes) for load in raw] + [(x.index, pairs) for x in weights]
    inner_rows, outer_rows = _ways_to_take_rows(inner, first), _ways_to_take_rows(outer, last)
    common = [count for count in inner_rows if count in outer_rows]
    if not (
        common
        and weights == [terms.as_load(outer.operands[0])]
        and all(index == Index.dense(axes) for index, axes in orders)
        and len({(terms.volume(axes), axes[-1][1]) for _, axes in orders}) == 1
    ):
        return None

    scoring = dataclasses.replace(inner, rows=inner_rows[common[-1]])
    held = _blockwise(first, {inner: scoring})
    operands = _blockwise(middle, dict.fromkeys(raw, held)), outer.operands[1]
    product = dataclasses.replace(outer, rows=outer_rows[common[-1]], operands=operands)
    piece = last._replace(term=terms.replace(last.term, {outer: product}))
    buffer = dataclasses.replace(mixing.kernel.buffer, pieces=(piece,))
    inputs = [arrays[source] for source in buffer.sources()]
    return Launch(Kernel(buffer, inputs, mixing.result.shape), inputs, mixing.result)


def _blockwise(piece: Piece, changes: Mapping[Any, Term]) -> Blockwise:
    return Blockwise("float32", piece.axes, operands=(terms.replace(piece.term, changes),))


def _product_of_activations(piece: Piece, arrays: Mapping[object, Value]) -> Product | None:
    """Find a plain matrix product. Weights are better read once than for every few rows."""
    match terms.find(Product, piece.term):
        case [Product("float32", depth=[_], encoding=None, operands=(_, Load() as b)) as product]:
            is_plain = piece.axes[-1][0] == product.column and piece.term.dtype in FLOATS
            is_plain &= product.is_packed
            return product if is_plain and arrays[b.source].constant is None else None
    return None


def _reduces_its_rows(piece: Piece) -> bool:
    sums = [term for term in terms.walk(piece.term) if isinstance(term, Product | Reduce)]
    along_rows = all(isinstance(term, Reduce) and term.axes == piece.axes[-1:] for term in sums)
    return bool(sums) and along_rows and piece.axes[-1][1] != 1 and piece.term.dtype in FLOATS


def _ways_to_take_rows(product: Product, piece: Piece) -> dict[Dim, tuple[int, ...]]:
    """Map each number of rows to their axes. Heads that share keys may count as rows or not."""
    ways: dict[Dim, tuple[int, ...]] = {}
    taken: Axes = ()
    for axis, size in piece.axes[-2::-1]:
        if axis not in product.rows:
            break
        taken = ((axis, size), *taken)
        ways[terms.volume(taken)] = tuple(dict(taken))
    return ways
