"""Which products of floats may multiply in int16, and the scales of their weights.

A row and a column are each cut into blocks, and a block is scaled by a power of two to a length
at which no int32 sum can overflow. A term's error then follows its block's length, and not its own
size. That is as good as float16 unless a few elements make up most of that length and the other
operand ignores them. So each row is given a *spread* at run time, and each panel has the least
spread that it needs. A tile with less is multiplied in float32.

The spread of a row is the sum of its magnitudes, each taken as a share of the row's length and
cut off at `MOST_SHARE`. No few elements can provide it, and one that is not finite makes it 0.
"""

from weakref import WeakKeyDictionary

import numpy as np

from .... import dtypes
from ....graph.builder import constant
from ....graph.dims import Dim
from ....graph.program import NARROWED, Node, Program, Value
from ....graph.signatures import Trait
from .terms import Axes, Index, Load

BLOCK = 128
STEP = 16  # the depth is a multiple of this
FEWEST_ROWS = 16  # with fewer, converting the weights costs what the products save
MOST_SHARE = 1 / 16
_FEWEST_COLUMNS, _SHALLOWEST = 32, 64
_LONGEST, _LARGEST = 65_500, 32_767  # of a column's block, once scaled. A row's is half as long.
IGNORED = 2.0**-8  # a weight so small beside its column's typical one hides what it meets
# Five standard deviations of the error are 2**-10 of this, times the lengths of row and block.
_ERROR = 0.05
_LEAST_SPREAD = 0.25  # that any weights need
_SIZES = 2.0**-40, 2.0**40  # of a column, within which no scale underflows or overflows
_PIECE = 2**18  # elements that are measured at a time

_tables: WeakKeyDictionary[Value, dict[object, Value | None]] = WeakKeyDictionary()


def mark_narrow_products(program: Program) -> None:
    """Note on each product whether it may round its operands, as a 16-bit weight shows."""
    if any(NARROWED in graph.attributes for graph in program.entry_graphs()):
        for node in program.walk():
            operands = node.inputs if node.kind == "product" else []
            node.has_rounded_operands = any(map(_is_a_half_weight, operands))


def _is_a_half_weight(value: Value) -> bool:
    def is_widened(node: Node) -> bool:
        return node.output.dtype == "float32" and (node.op == "cast" or node.has(Trait.VIEW))

    half = value.traced_back(is_widened)
    return half.dtype in dtypes.HALVES and half.traced_back(lambda n: n.has(Trait.VIEW)).is_known


def suits(rows: Dim, columns: Dim, depth: Dim) -> bool:
    if not (isinstance(columns, int) and isinstance(depth, int)):
        return False
    is_large = columns >= _FEWEST_COLUMNS and depth >= _SHALLOWEST and depth % STEP == 0
    return is_large and (not isinstance(rows, int) or rows >= FEWEST_ROWS)


def rounding_of(x: np.ndarray, axis: int, depth: int) -> np.ndarray:
    """The step to which each row along `axis` may be rounded, in a sum of `depth` terms."""
    with np.errstate(all="ignore"):
        length = np.linalg.norm(x, axis=axis, keepdims=True)
        spread = np.minimum(abs(x) / length, MOST_SHARE).sum(axis, keepdims=True)
    step = length * 2**-14 * (min(depth, BLOCK) / max(x.shape[axis], 1)) ** 0.5
    return np.where((spread > _LEAST_SPREAD) & (depth >= _SHALLOWEST), step, 0)


def scales_of(
    weights: Load, batch: Axes, columns: tuple[int, Dim], depth: Axes, width: int
) -> Load | None:
    """The start of each panel's table: a row of scales for each block, and then the spread that
    the panel needs, and the most that any panel does.

    None if no row could have the spread that the weights need, as when they are sparse.
    """
    assert isinstance(weights.source, Value) and weights.source.constant is not None
    known = _tables.setdefault(weights.source, {})
    if (key := (weights.index, batch, columns, depth, width)) not in known:
        data = weights.index.view(weights.source.constant, (*batch, columns, *depth))
        known[key] = _table(data, len(batch), width)
    if (table := known[key]) is None:
        return None
    index = Index.dense(zip([*dict(batch), columns[0], -1], table.shape))
    return Load("float32", table, index.with_step(-1, 0))


def _table(weights: np.ndarray, stacked: int, width: int) -> Value | None:
    """Tabulate the scales of weights whose axes are a batch, the columns, and the depth."""
    batch, count = weights.shape[:stacked], weights.shape[stacked]
    depth = int(np.prod(weights.shape[stacked + 1 :]))
    panels, blocks, step = -(-count // width), -(-depth // BLOCK), max(_PIECE // depth, width)
    table = np.zeros((*batch, panels * width, blocks + 1), "float32")
    table[..., :blocks] = 1
    for item in np.ndindex(batch):
        for start in range(0, count, step):
            sizes = abs(dtypes.convert(weights[item][start : start + step], "float32"))
            with np.errstate(all="ignore"):
                table[item][start : start + len(sizes)] = _measured(sizes.reshape(-1, depth))
    table = table.reshape(*batch, panels, width, blocks + 1).swapaxes(-1, -2).copy()
    needed = table[..., -1, 0] = table[..., -1, :].max(-1)
    table[..., -1, 1] = needed.max(-1, keepdims=True)
    usual = min(depth * MOST_SHARE, depth**0.5) / 3  # about half of a normal row's spread
    return constant(table.reshape(*batch, panels, -1)) if (needed < usual).any() else None


def _measured(sizes: np.ndarray) -> np.ndarray:
    """Find, from each column's magnitudes, the scales of its blocks and the spread it needs."""
    depth = sizes.shape[1]
    parts = [sizes[:, start : start + BLOCK] for start in range(0, depth, BLOCK)]
    lengths = np.sqrt(np.stack([np.einsum("ij,ij->i", part, part) for part in parts], 1))
    peaks = np.stack([part.max(1) for part in parts], 1)
    least = np.maximum(lengths / _LONGEST, peaks / _LARGEST).clip(_SIZES[0] / 2**20, _SIZES[1])
    scales = np.exp2(np.ceil(np.log2(np.nan_to_num(least, nan=1), dtype="float64")))

    size = np.linalg.norm(lengths, axis=1, keepdims=True) / np.float32(depth**0.5)
    typical = np.minimum(sizes, size).mean(1)
    ignored = np.count_nonzero(sizes < size * IGNORED, axis=1)
    needed = ignored * MOST_SHARE + _ERROR * lengths.max(1) / typical
    peak = peaks.max(1)
    needed = np.where((peak > _SIZES[0]) & (peak < _SIZES[1]), needed, np.where(peak, np.inf, 0))
    return np.column_stack([scales, needed])
