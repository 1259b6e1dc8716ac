"""Matrix products, convolutions and pools as terms."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from .... import dtypes
from ....graph import dims
from ....graph.dims import Dim, Shape
from ....graph.program import Node, Value
from ....lowering.resampling import pool_windows
from . import block_scales, lazy, terms, winograd
from .lazy import Lazy, Lookup
from .terms import Axes, Buffer, Dot, Index, Load, Piece, Product, Reduce, Scalar, Term, cast
from .terms import coordinate as along
from .tiles import Cpu

_LANE = -100  # the axis across a panel, clear of those of any window
_IN_STEP = -101  # across the integers that a lane multiplies at a time
_FEW_USES = 4
_SMALLEST_PARAMETER = 256  # rows and columns; an attention has fewer features
_FEW_CHANNELS = 16  # with fewer, a test for the border at each tap costs more than padding does


def matmul(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    left, right = node.inputs
    batch = node.output.shape[: max(left.rank - 2, right.rank - 2, 0)]
    row, column = len(batch), len(batch) + 1
    sizes: dict[int, Dim] = {row: 1, column: 1}

    def operand(value: Value, axes: list[int], transposed: bool) -> Term:
        axes = [-1] if value.rank == 1 else axes[:: -1 if transposed else 1]
        sizes.update(zip(axes, value.shape[-2:]))
        stacked = range(row - max(value.rank - 2, 0), row)
        term = lazy.rename(lazy.unanchored(lookup, value), [*stacked, *axes])
        return lazy.stretched(term, dict(zip(stacked, value.shape)), batch)

    a = operand(left, [row, -1], node.attrs["transpose_a"])
    b = operand(right, [-1, column], node.attrs["transpose_b"])
    space, depth = (*batch, sizes[row], sizes[column]), ((-1, sizes[-1]),)
    total: Term | None = None
    if node.output.dtype != "int32":
        total = _by_a_parameter(space, a, b, depth, cpu)
        # Packing pays only where it is done at compile time, or where many rows use it.
        if space[-1] == 1 or (space[-2] in range(_FEW_USES + 1) and not _is_fixed(b)):
            total = total or _in_place(space, a, b, depth, cpu) or _sum_of_products(b, a, depth)
    total = total or _product(space, a, b, column, depth, cpu, node.has_rounded_operands)
    return Lazy(space, cast(total, node.output.dtype), total)


def _by_a_parameter(space: Shape, a: Term, b: Term, depth: Axes, cpu: Cpu) -> Product | None:
    """Multiply by a large matrix that is an input, as weights are that are loaded at run time."""
    load, column, sizes = terms.as_load(b), len(space) - 1, (depth[0][1], space[-1])
    if not (load and isinstance(load.source, Value)):
        return None
    is_input = load.source.constant is None and load.source.producer is None
    is_large = dims.is_static(sizes) and min(sizes) >= _SMALLEST_PARAMETER
    steps = dict(load.index.steps)
    if not (is_input and is_large and steps.keys() == {-1, column} and 1 in steps.values()):
        return None
    if sizes[0] % cpu.lanes or (steps[column] == 1 and sizes[1] % cpu.lanes):
        return None
    tile = cpu.tile(cpu.plan_for(dims.size(space[:-1])), space[-1])
    rows, operands = tuple(range(column)), (cast(a, "float32"), load)
    return Product("float32", rows, column, depth, tile, is_packed=False, operands=operands)


def _in_place(space: Shape, a: Term, b: Term, depth: Axes, cpu: Cpu) -> Product | None:
    """Multiply a few rows by a matrix with dense rows, such as a cache, with no packing."""
    row, column = len(space) - 2, len(space) - 1
    load, (rows, columns) = terms.as_load(b), space[-2:]
    if not (load and isinstance(columns, int)):
        return None
    tile = cpu.tile(terms.estimate(rows), columns)
    if columns % tile[1] or load.index.step(column) != 1 or not load.index.step(-1):
        return None
    panels = dataclasses.replace(load, index=load.index.with_step(column, tile[1]))
    return Product("float32", (row,), column, depth, tile, operands=(cast(a, "float32"), panels))


def quantized_matmul(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    """Multiply by a matrix that `quantized_weights.py` has packed."""
    (x, words), space = node.inputs, node.output.shape
    rows, column = tuple(range(x.rank - 1)), x.rank - 1
    a = cast(lazy.rename(lazy.unanchored(lookup, x), [*rows, -1]), "float32")
    b = lazy.rename(lookup(words).term, [-1, column])
    tile = cpu.tile(cpu.plan_for(dims.size(space[:-1])), space[-1])
    panels = _panels(b, (), (column, space[-1]), ((-1, words.shape[0]),), tile[1])
    depth, encoding = ((-1, x.shape[-1]),), node.attrs["encoding"]
    total = Product("float32", rows, column, depth, tile, encoding, operands=(a, panels))
    return Lazy(space, cast(total, node.output.dtype), total)


def conv(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    """Convolve, in the space (batch, group, channel of the group, *positions)."""
    multiply = functools.partial(_product, cpu=cpu)
    if winograd.suits(node) and (found := winograd.conv(node, lookup, multiply)):
        return found
    data, weight = node.inputs
    orders = node.attrs["layouts"] or [range(data.rank)] * 3
    count, channels, *positions = (node.output.shape[axis] for axis in orders[2])
    _, inputs, *window = (weight.shape[axis] for axis in orders[1])
    groups = node.attrs["groups"]
    outputs = channels // groups
    taps = tuple((-2 - axis, size) for axis, size in enumerate(window))
    depthwise = inputs == outputs == 1 and node.output.dtype != "int32"

    channel = _add(along(1, groups, inputs), along(-1, inputs))
    run = groups if depthwise else inputs
    is_thin = not depthwise and math.prod(window) > 1 and min(inputs + 1, outputs) <= _FEW_CHANNELS
    is_thin &= node.output.dtype != "int32"
    where = tuple(enumerate(positions, 3)), taps
    x = _windows(node, lookup, orders[0], channel, run, *where, 0, in_place=is_thin)
    places = [_add(along(1, groups, outputs), along(2, outputs)), along(-1, inputs)]
    places += [along(*tap) for tap in taps]
    w = terms.substitute(lazy.unanchored(lookup, weight), dict(zip(orders[1], places)))

    space = (count, groups, outputs, *positions)
    if depthwise:
        w = terms.stage(cast(w, "float32"), (*taps, (1, groups)))
        total: Term = _sum_of_products(x, w, taps)
    else:
        total = _product(space, x, w, 2, (*taps, (-1, inputs)), cpu, node.has_rounded_operands)
    result = Lazy(space, cast(total, node.output.dtype), total)
    return _in_layout(result, (count, channels, *positions), orders[2])


def pool(node: Node, lookup: Lookup, cpu: Cpu) -> Lazy:
    order = node.attrs["layout"] or range(node.output.rank)
    space = tuple(node.output.shape[axis] for axis in order)
    taps = tuple((-1 - axis, size) for axis, size in enumerate(node.attrs["window"]))
    op, fill = ("maximum", -math.inf) if node.op == "max_pool" else ("add", 0)
    positions = tuple(enumerate(space))[2:]
    x = _windows(node, lookup, order, along(1, space[1]), space[1], positions, taps, fill)
    total = Reduce("float32", op, taps, operands=(cast(x, "float32"),))
    result: Term = total
    if node.op == "avg_pool":
        result = terms.apply("divide", total, _counts(node, positions))
    return _in_layout(Lazy(space, cast(result, node.output.dtype), total), space, order)


def counts_vary(node: Node) -> bool:
    """Whether an average pool divides by less at the border than inside."""
    padded = any(pads != (0, 0) for pads in node.attrs["padding"])
    return (padded and not node.attrs["count_padding"]) or any(node.attrs["overhang"] or ())


def _counts(node: Node, positions: Axes) -> Term:
    if not counts_vary(node):
        return Scalar("float32", math.prod(node.attrs["window"]))
    per_axis = (divisors for *_, divisors in pool_windows(node))
    counts = np.maximum(functools.reduce(np.multiply.outer, per_axis), 1).astype("float32")
    return Load("float32", Value("float32", counts.shape, constant=counts), Index.dense(positions))


def _windows(
    node: Node,
    lookup: Lookup,
    order: Sequence[int],
    channel: Index,
    run: Dim,
    positions: Axes,
    taps: Axes,
    fill: float,
    in_place: bool = False,
) -> Term:
    """What each tap of a window meets at each position. Vectors lie along `run` channels.

    in_place: make it a plain load of float32, which a product need not gather.
    """
    data = node.inputs[0]
    shape = tuple(data.shape[axis] for axis in order)
    x = lazy.rename(lazy.unanchored(lookup, data), np.argsort(order).tolist())
    x = cast(x, "float32") if in_place else x
    overhang = node.attrs.get("overhang") or [0] * len(taps)
    padding = [(a, b + extra) for (a, b), extra in zip(node.attrs["padding"], overhang)]
    few = terms.estimate(run) < _FEW_CHANNELS
    if few or in_place or not isinstance(x, Load) or x.index.step(1) != 1:
        copied, padding = padding, [(0, 0)] * len(taps)
        padded = (*shape[:2], *(dims.normal(n + a + b) for n, (a, b) in zip(shape[2:], copied)))
        border = [(Scalar(x.dtype, fill), padded, (0,) * data.rank)] if padded != shape else []
        inside = (x, shape, (0, 0, *(before for before, _ in copied)))
        x = lazy.assemble(padded, [0, *range(2, data.rank), 1], [*border, inside])

    sliding = zip(positions, taps, node.attrs["strides"], node.attrs["dilation"], padding)
    met = [
        _add(along(*position, stride, -before), along(*tap, gap))
        for position, tap, stride, gap, (before, _) in sliding
    ]
    index = x.index.substitute(dict(enumerate([along(0, shape[0]), channel, *met])))
    bounds = [(at, size) for at, size, pads in zip(met, shape[2:], padding) if pads != (0, 0)]
    return dataclasses.replace(x, index=index, bounds=tuple(bounds), fill=fill)


def _add(a: Index, b: Index) -> Index:
    return Index.of({0: 1, 1: 1}).substitute({0: a, 1: b})


def _in_layout(result: Lazy, shape: Shape, order: Sequence[int]) -> Lazy:
    """A result with its channels first, as the tensor whose transposition by `order` it is."""
    if list(order) == sorted(order):
        return result
    stored = lazy.reshape(stored_form(result), result.space, shape)
    assert stored, "groups lie next to their channels"
    return Lazy(tuple(shape[axis] for axis in np.argsort(order)), lazy.rename(stored, order))


def stored_form(tensor: Lazy) -> Load:
    """The tensor in a buffer, in the order in which its kernel best writes it."""
    axes = tuple(enumerate(tensor.space))
    if isinstance(product := tensor.anchor, Product):
        # The channels of a convolution come last, with their groups just outside them.
        last = [product.column] if product.column == len(axes) - 1 else [1, product.column]
        axes = tuple(sorted(axes, key=lambda pair: pair[0] in last))
    elif isinstance(tensor.anchor, winograd.Patches):
        axes = tuple(axes[axis] for axis in tensor.anchor.order)
    else:
        axes = terms.memory_order(tensor.term, axes)
        # A window tests for its border once for a whole vector, which so must be of channels.
        if any(load.bounds for load in terms.find(Load, tensor.term)):
            axes = tuple(sorted(axes, key=lambda pair: pair[0] == 1))
    return terms.stage(tensor.term, axes)


def _sum_of_products(a: Term, b: Term, depth: Axes) -> Reduce:
    products = terms.apply("multiply", cast(a, "float32"), cast(b, "float32"))
    return Reduce("float32", "add", depth, operands=(products,))


def _product(
    space: Shape, a: Term, b: Term, column: int, depth: Axes, cpu: Cpu, may_round: bool
) -> Product:
    dtype = "float32" if dtypes.is_float(a.dtype) else "int32"
    spanned = {axis for index in terms.indexes(terms.walk(b)) for axis, _ in index.steps}
    others = [(axis, size) for axis, size in enumerate(space) if axis != column]
    batch = tuple(pair for pair in others if pair[0] in spanned)
    rows = tuple(pair for pair in others if pair[0] not in spanned)
    dot = _dot(a, b, depth[-1][1], cpu) if dtype == "int32" else None
    span, held = (dot.span, dot.left) if dot else (1, dtype)
    count, columns = terms.volume(rows), (column, space[column])
    tile = cpu.tile(cpu.plan_for(count), terms.estimate(space[column]), _spare(dot))
    # Weights stay as narrow as they are; what is packed at run time is widened just once.
    packed = (terms.as_load(b) or b) if _is_fixed(b) else cast(b, held)
    scales: tuple[Term, ...] = ()
    quick = next((dot for dot in cpu.dots if dot.outruns_floats), None)
    may_convert = quick and may_round and _is_fixed(b)
    if may_convert and block_scales.suits(count, space[column], terms.volume(depth)):
        assert isinstance(packed, Load)
        own = cpu.tile(cpu.plan_for(count), space[column], _spare(quick))
        if table := block_scales.scales_of(packed, batch, columns, depth, own[1]):
            dot, tile, scales = quick, own, (table,)
    operands = cast(a, held), _panels(packed, batch, columns, depth, tile[1], span), *scales
    return Product(dtype, tuple(dict(rows)), column, depth, tile, dot=dot, operands=operands)


def _dot(a: Term, b: Term, depth: Dim, cpu: Cpu) -> Dot | None:
    """The quickest instruction that multiplies these integers exactly."""

    def suits(dot: Dot) -> bool:
        holds = np.can_cast(a.dtype, dot.left) and np.can_cast(b.dtype, dot.right)
        if not (holds and depth % dot.span == 0):
            return False
        if (weights := terms.constant_behind(b)) is None:  # it is packed in the dtype of `a`
            return dot.left == dot.right
        return bool(-dot.largest <= weights.min() <= weights.max() <= dot.largest)

    return next(filter(suits, cpu.dots), None)


def _spare(dot: Dot | None) -> int:
    return len(dot.intrinsics) if dot else 0


def _is_fixed(term: Term) -> bool:
    return terms.constant_behind(term) is not None


def _panels(
    b: Term, batch: Axes, columns: tuple[int, Dim], depth: Axes, width: int, span: int = 1
) -> Load:
    """Pack `b` into strips of `width` columns, each of which a product reads from start to end."""
    column, size = columns
    step: Axes = ((_IN_STEP, span),) if span > 1 else ()
    if step:
        last, count = depth[-1][0], dims.normal(depth[-1][1] // span)
        b = terms.substitute(b, {last: _add(along(last, count, span), along(*step[0]))})
        depth = (*depth[:-1], (last, count))
    whole, rest = dims.normal(size // width), dims.normal(size % width)
    panels = column, dims.normal((size + width - 1) // width)
    layout = (*batch, panels, *depth, (_LANE, width), *step)
    index = Index.dense(layout)

    def piece(term: Term, first: Dim, count: Dim, lane: Dim, lanes: Dim) -> Piece:
        panel, across = along(column, count, 1, first), along(_LANE, lanes, 1, lane)
        position = Index.of({0: width, 1: 1}).substitute({0: panel, 1: across})
        return Piece(
            (*batch, (column, count), *depth, *step, (_LANE, lanes)),
            terms.substitute(term, {column: position}),
            index.substitute({column: panel, _LANE: across}),
        )

    pieces = [
        piece(b, 0, whole, 0, width),
        piece(Scalar(b.dtype, 0), whole, dims.minimum(rest, 1), 0, width),
        piece(b, whole, dims.minimum(rest, 1), 0, rest),
    ]
    needed = tuple(piece for piece in pieces if terms.volume(piece.axes) != 0)
    starts = Index.of({axis: index.step(axis) for axis, _ in (*batch, columns)})
    return Load(b.dtype, Buffer(b.dtype, tuple(size for _, size in layout), needed), starts)
