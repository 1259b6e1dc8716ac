"""A large 3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications in the place of 36.

Sums and differences of a 4x4 patch of the input are multiplied by 16 matrices that follow from the
weights, and sums and differences of those products give 2x2 outputs. An output depends only on its
own window, so a NaN spreads no further than it should. Larger tiles lack that, and round far more.

The differences make NaN of an infinity, and a huge input that a zero weight should hide does not
cancel exactly. So an output that is not finite, or tiny beside its terms, is summed directly.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .... import dtypes
from ....graph import dims
from ....graph.builder import constant
from ....graph.dims import Shape
from ....graph.program import Node, Value
from . import lazy, terms
from .block_scales import IGNORED, MOST_SHARE
from .lazy import Lazy, Lookup
from .terms import Apply, CheckedSum, Gather, Index, Load, Product, Scalar, Term, apply, cast
from .terms import coordinate as along

_FEWEST_CHANNELS = 64
_FEWEST_PATCHES = 48  # with fewer, reading the larger weights costs what the arithmetic saves
_MOST_ZEROS = 0.05  # with more, many outputs would be zero, and be summed directly
_WEAKEST_TAP = 0.2
_MOST_CANCELLATION = 2.0**16
# Each of the four lines of a transformed patch is one line of the input, plus or minus another.
_FIRST, _SECOND, _SIGNS = [0, 1, 2, 1], [2, 2, 1, 3], [-1, 1, -1, -1]
_FROM_WEIGHTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])

# The 16 matrices, and whether their products may be rounded.
_transformed: WeakKeyDictionary[Node, tuple[Value, bool] | None] = WeakKeyDictionary()


@dataclass(eq=False)
class Patches:
    """The anchor of such a result. `order` is that of its space's axes in memory."""

    order: tuple[int, ...]


def suits(node: Node) -> bool:
    (_, weight), result, attrs = node.inputs, node.output, node.attrs
    is_plain = attrs["groups"] == 1 and {*attrs["strides"], *attrs["dilation"]} == {1}
    has_usual_layouts = all(list(order) == sorted(order) for order in attrs["layouts"] or ())
    if not (is_plain and has_usual_layouts and weight.shape[2:] == (3, 3)):
        return False
    count, _, height, width = result.shape
    is_large = min(weight.shape[:2]) >= _FEWEST_CHANNELS and dims.is_static((height, width))
    if not (is_large and dtypes.is_float(result.dtype) and height % 2 == width % 2 == 0):
        return False
    return terms.estimate(count, 1) * height * width >= 4 * _FEWEST_PATCHES


def conv(node: Node, lookup: Lookup, multiply: Callable[..., Product]) -> Lazy | None:
    """Convolve, in the space (batch, channel, patch row, row in it, patch column, column in it)."""
    kernels = lazy.unanchored(lookup, node.inputs[1])
    if node not in _transformed:
        _transformed[node] = _matrices(kernels, node.inputs[1].shape)
    if (found := _transformed[node]) is None:
        return None
    matrices, is_even = found
    count, outputs, height, width = node.output.shape
    inputs, rows, columns = matrices.shape[1], height // 2, width // 2

    # The products' space is (place in a patch, batch, patch's row, patch's column, channel).
    x = _padded(node, lookup)
    corners = along(1, count), along(-1, inputs), along(2, rows, 2), along(3, columns, 2)
    corner = terms.substitute(x, dict(enumerate(corners)))

    def met(row: list[int], column: list[int]) -> Term:
        offsets = np.add.outer(np.array(row) * (width + 2), column)
        return Gather(x.dtype, inputs, operands=(corner, _table(offsets, "int32", 0)))

    down, across = (_table(x, "float32", 0) for x in np.meshgrid(_SIGNS, _SIGNS, indexing="ij"))
    lines = (_plus(met(row, _FIRST), across, met(row, _SECOND)) for row in (_FIRST, _SECOND))
    patch = _plus(next(lines), down, next(lines))
    weights = lazy.rename(lazy.row_major(matrices).term, [0, -1, 4])
    space = (16, count, rows, columns, outputs)
    may_round = is_even and node.has_rounded_operands
    sums = multiply(space, patch, weights, 4, ((-1, inputs),), may_round=may_round)
    sums = dataclasses.replace(sums, batch_shares_rows=True)
    products = terms.stage(sums, tuple(enumerate(space)))

    def product(row: int, column: int) -> Term:
        place = Index.of({3: 4, 5: 1}, 4 * row + column)
        others = along(0, count), along(2, rows), along(4, columns), along(1, outputs)
        return terms.substitute(products, dict(enumerate([place, *others])))

    def folded(a: Term, b: Term, c: Term, axis: int) -> Term:
        """a + b + c for the first of two outputs, and a - b - c for the second."""
        return _plus(a, _table([1, -1], "float32", axis), apply("add", b, c))

    a, b, c = (folded(product(row, 0), product(row, 1), product(row, 2), 5) for row in range(3))
    quick = folded(a, b, c, 3)
    sizes = (apply("abs", product(row, column)) for row in range(3) for column in range(3))
    least = apply("multiply", apply("abs", quick), Scalar("float32", _MOST_CANCELLATION))
    margin = apply("subtract", least, functools.reduce(functools.partial(apply, "add"), sizes))
    is_sound = Apply("bool", "greater_equal", operands=(margin, Scalar("float32", 0)))
    is_wrong = Apply("bool", "logical_not", operands=(is_sound,))

    taps = ((-3, 3), (-2, 3), (-1, inputs))
    window = {0: along(0, count), 1: along(-1, inputs)}
    window |= {2: Index.of({2: 2, 3: 1, -3: 1}), 3: Index.of({4: 2, 5: 1, -2: 1})}
    w = lazy.rename(kernels, [1, -1, -3, -2])
    w = terms.stage(terms.as_load(w) or w, (*taps, (1, outputs)))
    summand = apply("multiply", terms.substitute(x, window), cast(w, "float32"))
    result = cast(
        CheckedSum("float32", taps, operands=(quick, is_wrong, summand)), node.output.dtype
    )
    return Lazy((count, outputs, rows, 2, columns, 2), result, Patches((0, 2, 3, 4, 5, 1)))


def _plus(a: Term, sign: Term, b: Term) -> Term:
    return apply("add", a, apply("multiply", sign, b))


def _table(numbers: Any, dtype: str, axis: int) -> Term:
    value = constant(np.ravel(numbers), dtype)
    return lazy.rename(lazy.row_major(value).term, [axis])


def _padded(node: Node, lookup: Lookup) -> Load:
    """The input with its channels innermost, in a border of zeros."""
    x = cast(lazy.unanchored(lookup, node.inputs[0]), "float32")
    count, channels, height, width = shape = node.inputs[0].shape
    (top, bottom), (left, right) = node.attrs["padding"]
    zero, whole = Scalar("float32", 0), left + width + right
    border = [
        ((top, whole), (0, 0)),
        ((bottom, whole), (top + height, 0)),
        ((height, left), (top, 0)),
        ((height, right), (top, left + width)),
    ]
    parts = [(zero, (count, channels, *sizes), (0, 0, *corner)) for sizes, corner in border]
    padded = (count, channels, top + height + bottom, whole)
    return lazy.assemble(padded, [0, 2, 3, 1], [(x, shape, (0, 0, top, left)), *parts])


def _matrices(term: Term, shape: Shape) -> tuple[Value, bool] | None:
    load, data = terms.as_load(term), terms.constant_behind(term)
    if load is None or data is None:
        return None
    weights = load.index.view(data, tuple(enumerate(shape))).astype("float64")
    zeros = (weights == 0)[weights.any((1, 2, 3))][:, weights.any((0, 2, 3))]
    if not (zeros.size and zeros.mean() <= _MOST_ZEROS and np.isfinite(weights).all()):
        return None
    both = np.kron(_FROM_WEIGHTS, _FROM_WEIGHTS)
    taps = weights.reshape(*shape[:2], 9)
    return constant(np.tensordot(both, taps.T, 1), "float32"), _is_even(abs(taps))


def _is_even(taps: np.ndarray) -> bool:
    """Whether each output heeds each tap. A pixel gets the rounding errors of all the taps."""
    sums = taps.sum(1)
    ignored = np.count_nonzero(taps < IGNORED * taps.max(2, keepdims=True), axis=1)
    is_heeded = sums.min(1) >= _WEAKEST_TAP * sums.mean(1)
    return bool(is_heeded.all() and ignored.max() * MOST_SHARE <= max(taps.shape[1] / 256, 1))
