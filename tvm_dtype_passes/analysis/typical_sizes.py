"""Estimates each channel's typical size, which says what error is small beside it.

A bound cannot say that: `tanh(x)` is bounded by 1, and is as tiny as `x` is. A size is an array
that broadcasts to its tensor, after a first axis with one entry for each of these cases.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from .. import dtypes
from ..graph import dims, product_axes
from ..graph.program import Node, Program, Value, reachable
from ..graph.signatures import Trait, ops_of, ops_with
from . import intervals
from .caches import Cache
from .intervals import Interval
from .magnitudes import placed_pieces, smallest_line, typical_size
from .relations import Relations

ASSURED = 0  # inputs and probabilities may be tiny, so only weights and norms give a size
STATED = 1  # the same, but an input with a range fills it
NOMINAL = 2  # an input without a range is of size 1, and dwarfs the biases that it meets

Size = np.ndarray
_USUAL_LENGTH = 4096  # of a sum whose length is symbolic
_MOST_CHANNELS = 2**16
_OUTLIER = 64  # times the typical size of a constant, as a mask or a sentinel is
_PASSED = 0.6  # the share of a tensor's size that an activation leaves
_UNBOUNDED = 2.0**15
_DRIFTED = 2.0**24  # a bound that shows a long way from the last norm


class Sizes:
    """The typical sizes of a program's tensors, as `sizes[value]`.

    varying: the tensors that grow and shrink with an input that has no range.
    raw: those of them that no product has mixed, so that any channel may be of any size.
    synthetic: the tensors that follow from integers and constants alone, as masks do.
    column_lengths: of the weight of each product that has one, in the shape of its result's size.
    """

    def __init__(
        self,
        program: Program,
        bounds: Mapping[Value, Interval],
        relations: Relations,
        ranged: Collection[Value],
        caches: list[Cache],
        observed: Mapping[Value, float],
    ) -> None:
        self.bounds, self.relations, self.constants = bounds, relations, relations.constants
        self.observed, self._ranged = observed, ranged
        self._sizes: dict[Value, Size] = {}
        self.column_lengths: dict[Node, np.ndarray] = {}
        nodes, self._cached = list(program.walk()), {v: c.written for c in caches for v in c.read}
        unknown = [v for graph in program.functions.values() for v in graph.fed]
        opaque = [node for node in nodes if node.kind == "control" or intervals.is_unknown(node)]
        unknown += [value for node in opaque for value in node.outputs]
        unknown = [value for value in unknown if value.is_float]
        flows = [(old, new) for old, new in program.flows() if new.is_float]
        growing = [step for step in flows if bounds[step[1]].peak > _UNBOUNDED]
        free = [v for v in unknown if bounds[v].peak > _UNBOUNDED]
        free = [value for value in free if value not in ranged and value not in self._cached]
        self.varying = reachable(free, growing).keys()
        weighted = {node.output for node in nodes if node.kind == "product"}
        self.raw = reachable(free, (step for step in growing if step[1] not in weighted)).keys()
        lookups = (node for node in nodes if node.op == "take" and node.inputs[0].is_known)
        looked_up = (node.output for node in lookups if node.inputs[0].rank > 1)
        self.synthetic = bounds.keys() - reachable([*unknown, *weighted, *looked_up], flows).keys()
        with np.errstate(all="ignore"):
            for node in (n for n in nodes if n.op != "call" and not intervals.is_unknown(n)):
                for value in (v for v in node.outputs if v.is_float and v not in self.constants):
                    size = _RULES.get(node.op, _smallest)(self, node, value)
                    self._sizes[value] = self._settled(value, size)

    def __getitem__(self, value: Value) -> Size:
        if value not in self._sizes:
            self._sizes[value] = self._settled(value, self._of_a_source(value))
        return self._sizes[value]

    def least(self, value: Value) -> np.ndarray:
        """Give the smallest channel's size in each case. A constant's zeros do not count."""
        size = self[value].reshape(3, -1)
        is_live = size[NOMINAL] > 0
        return size.min(1, initial=np.inf, where=is_live) if is_live.any() else size[:, 0]

    def overall(self, value: Value, case: int = NOMINAL) -> float:
        """The root mean square of the channels' sizes."""
        return float(np.sqrt(np.mean(np.square(self[value][case]))))

    def is_unfilled(self, value: Value) -> bool:
        """Whether it is a cache whose new values come later, and so give it its size."""
        return value in self._cached and value not in self._sizes

    def _of_a_source(self, value: Value) -> Size:
        peak = self.bounds.get(value, intervals.ONE).peak
        if not value.is_float:
            return _cases((1, peak, peak) if value.dtype in ("int8", "uint8") else (1, 1, 1), value)
        if value in self.constants:
            return _of_a_constant(self.constants[value])[None].repeat(3, 0)
        if written := [v for v in self._cached.get(value, ()) if v in self._sizes]:
            return _cases(np.min([self.least(v) for v in written], 0), value)
        is_ranged = value in self._ranged and peak < math.inf
        return _cases((0, peak, peak) if is_ranged else (0, 0, 1), value)

    def _settled(self, value: Value, size: Size) -> Size:
        is_aligned = size.ndim == value.rank + 1 and 0 < size[0].size <= _MOST_CHANNELS
        if not (is_aligned and all(n in (1, m) for n, m in zip(size.shape[1:], value.shape))):
            size = _collapsed(size, value)
        if typical := self.observed.get(value):
            shape = size[NOMINAL] / (np.median(size[NOMINAL]) or math.inf)
            size = (typical * (shape if shape.any() else shape + 1))[None].repeat(3, 0)
        bound = self.bounds.get(value, intervals.ANYTHING)
        return np.nan_to_num(size).clip(min(bound.floor, bound.peak, 1e100), min(bound.peak, 1e100))


def _cases(sizes: ArrayLike, value: Value) -> Size:
    """Make one size for every channel, from one number for each case."""
    return np.array(sizes, "float64").reshape(3, *[1] * value.rank)


def _collapsed(size: Size, value: Value) -> Size:
    """Merge the sizes of all channels into one."""
    flat = size.reshape(3, -1) if size.size else np.zeros((3, 1))
    return _cases(np.sqrt(np.mean(np.square(flat), 1)), value)


def _of_a_constant(array: np.ndarray) -> np.ndarray:
    """Give a vector's own magnitudes, or a root mean square for each place on the last axis."""
    if sum(size > 1 for size in array.shape) <= 1 and array.size <= _MOST_CHANNELS:
        return np.nan_to_num(np.abs(dtypes.convert(array, "float64")), posinf=0)
    rows = array.reshape(-1, array.shape[-1]) if array.size else np.zeros((1, 1))
    sizes = np.abs(dtypes.widen(rows[:: len(rows) // 251 + 1]))
    sizes = sizes.clip(max=_OUTLIER * typical_size(array))
    return np.sqrt(np.mean(np.square(sizes), 0)).reshape(*[1] * (array.ndim - 1), -1)


def _aligned(size: Size, result: Value) -> Size:
    """Give a size the rank of a result, as broadcasting would."""
    if (missing := result.rank + 1 - size.ndim) < 0:
        return _collapsed(size, result)
    return size.reshape(3, *[1] * missing, *size.shape[1:])


def _combined(combine: Callable[[Size, Size], Size], parts: list[Size], result: Value) -> Size:
    total, *others = (_aligned(part, result) for part in parts)
    for other in others:
        pairs = list(zip(total.shape, other.shape))
        is_too_large = math.prod(map(max, pairs)) > 3 * _MOST_CHANNELS
        if is_too_large or any(1 != m != n != 1 for m, n in pairs):
            other = _collapsed(other, result)
        total = combine(total, other)
    return total


def _along(size: Size, axis: int, result: Value) -> Size:
    """Place the size of a vector along one axis."""
    return size.reshape(3, *[1] * axis, -1, *[1] * (result.rank - axis - 1))


def _smallest(sizes: Sizes, node: Node, result: Value) -> Size:
    """Take the size of the smallest operand. Zeros, as of a pad, are exact in any dtype."""
    operands = [*node.data, *(v for region in node.regions for v in region.outputs)]
    operands = operands or node.inputs
    operands = [v for v in operands if sizes.bounds[v].peak and not sizes.is_unfilled(v)]
    floats = [v for v in operands if v.is_float] or operands
    if not floats:
        return _cases((1, 1, 1), result)
    keeps_places = node.kind == "elementwise"
    keeps_places |= node.has(Trait.POOL | Trait.SAME_SHAPE | Trait.ADDS_UP)
    keeps_places |= node.op in ("where", "pad", "broadcast_to")
    keeps_places &= node.attrs.get("keepdims", True)
    parts = [sizes[v] if keeps_places else _collapsed(sizes[v], result) for v in floats]
    size = _combined(np.minimum, parts, result)
    if node.has(Trait.ACTIVATION):
        return size * _PASSED
    is_linear = node.signature.gain < math.inf or node.kind != "elementwise"
    return size if is_linear else np.minimum(size, 1)


def _sum(sizes: Sizes, node: Node, result: Value) -> Size:
    """Take the size of the larger term. A mask may be zero just where the other term is tiny."""

    def term(value: Value) -> Size:
        size = sizes[value]
        is_vector = value in sizes.constants and size[0].size == dims.size(value.shape)
        if value in sizes.synthetic and not is_vector and result not in sizes.synthetic:
            size = _cases([sizes.bounds[value].floor] * 3, value)
        if node.op == "bias_add" and value is node.inputs[1]:
            size = _along(size, node.attrs["axis"], result)
        is_dwarfed = result in sizes.varying and value not in sizes.varying
        return size * _cases((1, 1, not is_dwarfed), result).reshape(3, *[1] * (size.ndim - 1))

    return _combined(np.maximum, list(map(term, node.inputs)), result)


def _reshaped(sizes: Sizes, node: Node, result: Value) -> Size:
    """Follows the channels where the axes that they lie along are split or merged."""
    size, old, new = sizes[node.inputs[0]], node.inputs[0].shape, result.shape
    axes = [axis for axis, count in enumerate(size.shape[1:]) if count > 1]
    for step in (1, -1) if axes else ():  # the sizes on one side may be symbolic
        before, after = _element_counts(old[::step]), _element_counts(new[::step])
        places = sorted(axis if step > 0 else len(old) - 1 - axis for axis in axes)
        common = [at for at, count in enumerate(before) if count and count in after]
        starts = [at for at in common if at <= places[0]]
        stops = [at for at in common if at > places[-1]]
        if starts and stops and before[stops[0]] // before[starts[-1]] <= _MOST_CHANNELS:
            low, high = before[starts[-1]], before[stops[0]]
            spans = (
                [n if low <= total < high else 1 for n, total in zip(shape[::step], totals)][::step]
                for shape, totals in ((old, before), (new, after))
            )
            return np.broadcast_to(size, (3, *next(spans))).reshape(3, *next(spans))
    return _collapsed(size, result)


def _element_counts(shape: dims.Shape) -> list[int]:
    """Count the elements of each leading part of a shape. From a symbolic size on, it is 0."""
    sizes = (size if isinstance(size, int) else 0 for size in shape)
    return list(itertools.accumulate(sizes, operator.mul, initial=1))


def _sliced(sizes: Sizes, node: Node, result: Value) -> Size:
    size = sizes[node.inputs[0]]
    spans = (node.attrs[key] for key in ("axes", "starts", "counts", "steps"))
    for axis, start, count, step in zip(*spans):
        if size.shape[axis + 1] > 1 and dims.is_static((start, count)):
            size = size.take(start + step * np.arange(count), axis + 1)
    return size


def _looked_up(sizes: Sizes, node: Node, result: Value) -> Size:
    # A run may choose nothing but the smallest row of a table.
    table = node.inputs[0]
    if table not in sizes.constants or node.attrs["axis"] == table.rank - 1:
        return _cases(sizes.least(table), result)
    size, array = sizes[table], sizes.constants[table]
    return _aligned(np.minimum(size.reshape(3, -1), smallest_line(array)), result)


def _product(sizes: Sizes, node: Node, result: Value) -> Size:
    x, weight = node.inputs
    if weight not in sizes.constants or weight.rank < 2 or 0 in weight.shape:
        if x in sizes.relations.unit_rows:  # a weighted mean
            return _collapsed(sizes[weight], result) / 4
        left, right = (_collapsed(sizes[value], result) for value in node.inputs)
        return left * right * math.sqrt(terms_of(node))
    axis, depth = product_axes.inner_axis(node, 0), product_axes.inner_axis(node, 1)
    *_, (column, place) = product_axes.result_axes(node, 1).items()
    array = np.moveaxis(sizes.constants[weight], (depth, column), (0, 1))
    squares = np.moveaxis(np.square(sizes[x]), axis + 1, 1)
    if sizes.bounds[x].peak > _DRIFTED and x not in sizes.observed:
        squares[:NOMINAL] = squares[:NOMINAL].clip(max=1)  # or a guess would grow with each layer
    squares = squares.reshape(*squares.shape[:2], -1).mean(2)
    depthwise = squares if len(array) == 1 and squares.shape[1] == array.shape[1] else None
    squares = squares if squares.shape[1] == len(array) else squares.mean(1, keepdims=True)
    squares = np.vstack([np.broadcast_to(squares, (3, len(array))), np.ones(len(array))])
    total = np.zeros((4, 1))
    for rows, piece in placed_pieces(array):
        terms = np.square(piece, dtype="float64").reshape(*piece.shape[:2], -1).sum(2)
        total = total + squares[:, rows] @ np.nan_to_num(terms)
    if depthwise is not None:
        total[:3] = depthwise * total[3]
    stacked = math.prod(array.shape[2:]) if node.op == "matmul" else 1
    lengths = np.sqrt(total / stacked)
    sizes.column_lengths[node] = lengths[3]
    return _along(lengths[:3], place, result)


def terms_of(product: Node) -> int:
    count = product_axes.term_count(product)
    return max(count, 1) if isinstance(count, int) else _USUAL_LENGTH


def _quotient(sizes: Sizes, node: Node, result: Value) -> Size:
    x, divisor = node.inputs
    size = sizes[divisor] if divisor in sizes.constants else _collapsed(sizes[divisor], divisor)
    largest = np.broadcast_to(size[NOMINAL], size.shape).copy()
    largest[:NOMINAL] = np.inf if divisor in sizes.varying else largest[:NOMINAL]
    return _combined(np.divide, [sizes[x], largest], result)


def _power(sizes: Sizes, node: Node, result: Value) -> Size:
    degree = node.signature.degree
    if node.op == "power":
        low, high = sizes.bounds[node.inputs[1]]
        degree = low if low == high else 0
    if not 0 < degree <= 2:  # a higher power spreads its elements too far to have a usual size
        return _cases((0, 0, 1), result)
    return _aligned(sizes[node.inputs[0]], result) ** degree


def _extreme(sizes: Sizes, node: Node, result: Value) -> Size:
    """Take the size of the smallest channel, which wins where the others have the wrong sign."""
    axes = tuple(axis + 1 for axis in node.attrs["axes"])
    return sizes[node.inputs[0]].min(axes, keepdims=node.attrs["keepdims"])


def _transposed(sizes: Sizes, node: Node, result: Value) -> Size:
    return sizes[node.inputs[0]].transpose(0, *(axis + 1 for axis in node.attrs["axes"]))


def _norm(sizes: Sizes, node: Node, result: Value) -> Size:
    # What is normalized counts as of size 1.
    size = _cases([node.attrs.get("factor", 1)] * 3, result)
    flags = node.attrs["scale"], node.attrs["center"]
    for vector, is_on, combine in zip(node.inputs[1:], flags, (np.multiply, np.maximum)):
        if is_on:
            size = combine(size, _per_channel(sizes[vector], node))
    return size


def _per_channel(size: Size, node: Node) -> Size:
    along = node.attrs["along"]
    return _along(size, along[0], node.output) if len(along) == 1 else _collapsed(size, node.output)


def batch_norm_gain(sizes: Sizes, node: Node) -> Size:
    gamma, _, _, variance = (_per_channel(sizes[value], node) for value in node.inputs[1:])
    return (gamma if node.attrs["scale"] else 1) / np.sqrt(variance + node.attrs["epsilon"])


def _batch_norm(sizes: Sizes, node: Node, result: Value) -> Size:
    if result is not node.output or not all(v in sizes.constants for v in node.inputs[1:]):
        return _cases((0, 0, 1), result)
    size = _combined(np.multiply, [sizes[node.inputs[0]], batch_norm_gain(sizes, node)], result)
    beta = _per_channel(sizes[node.inputs[2]], node) * node.attrs["center"]
    return np.maximum(size, beta * _cases((1, 1, result not in sizes.varying), result))


_RULES: dict[str, Callable[[Sizes, Node, Value], Size]] = {
    **dict.fromkeys(ops_with(Trait.SUM), _sum),
    **dict.fromkeys(ops_with(Trait.RESHAPE), _reshaped),
    **dict.fromkeys(ops_of("product"), _product),
    **dict.fromkeys(ops_with(Trait.NORM), _norm),
    **dict.fromkeys(["power", "square", "sqrt", "rsqrt", "variance"], _power),
    # Callers may take the logarithm of a probability, however small it is.
    **dict.fromkeys(ops_with(Trait.PROBABILITY), lambda sizes, node, y: _cases((0, 0, 0.5), y)),
    **dict.fromkeys(["prod", "cumprod"], lambda sizes, node, y: _cases((0, 0, 1), y)),
    "multiply": lambda sizes, node, y: _combined(np.multiply, [sizes[v] for v in node.inputs], y),
    "transpose": _transposed,
    "prelu": lambda sizes, node, y: sizes[node.inputs[0]],
    **dict.fromkeys(["max", "min"], _extreme),
    "divide": _quotient,
    "slice": _sliced,
    "take": _looked_up,
    "batch_norm": _batch_norm,
}
