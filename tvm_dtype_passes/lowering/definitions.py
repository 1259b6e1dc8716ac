"""Ops written in simpler ones, for where an IR lacks an op or TVM gets it wrong.

A definition takes the node and its operands, and emits the nodes that stand in for it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import dtypes
from ..graph import dims, indexing, shapes
from ..graph.builder import constant, emit, in_role, op, repeat
from ..graph.casts import cast, explicit_cast, in_float32
from ..graph.indexing import along, broadcast, permute, reshape, scalar, slice_axis
from ..graph.program import Node, Role, Value
from ..graph.signatures import Trait, ops_with
from . import guards, resampling
from .saturating_casts import saturate

Definition = Callable[..., Any]


def _pad(node: Node, x: Value, value: Value) -> Value:
    mode = node.attrs["mode"]
    for axis, (before, after) in enumerate(node.attrs["widths"]):
        if (before, after) == (0, 0):
            continue
        if x.shape[axis] == 0:
            return broadcast(value, node.output.shape)
        size = scalar(x.shape[axis])
        source = indexing.positions(x.shape[axis] + before + after) - scalar(before)
        if mode == "wrap":
            index = source % size
        elif mode == "reflect":
            period = op.maximum(2 * (size - 1), 1)
            index = op.minimum(source % period, period - source % period)
        else:
            index = op.maximum(op.minimum(source, size - 1), 0)
        x = op.take(x, index, axis=axis, mode="clip")
        if mode == "constant":
            x = op.where(along((source >= 0) & (source < size), [axis], x.rank), x, value)
    return x


def _slice(node: Node, x: Value) -> Value:
    parts = (node.attrs[key] for key in ("axes", "starts", "counts", "steps"))
    for axis, start, count, step in zip(*parts):
        x = op.take(x, indexing.positions(count) * step + scalar(start), axis=axis, mode="clip")
    return x


def _index(node: Node, x: Value, *indices: Value) -> Value:
    """Take from the indexed axes as one. TVM's own reads outside `x` at a negative index."""
    flat = scalar(0)
    for index, size in zip(indices, x.shape):
        flat = flat * scalar(size) + indexing.from_start(index, size)
    rows = reshape(x, (dims.size(x.shape[: len(indices)]), *x.shape[len(indices) :]))
    return op.take(rows, flat, axis=0, mode="clip")


def _mean_of_integers(node: Node, x: Value) -> Value:
    """Sum quotients and remainders apart, so that nothing overflows, and truncate."""
    wide = cast(x, "uint64" if x.dtype == "uint64" else "int64")
    count = cast(scalar(dims.size(x.shape[axis] for axis in node.attrs["axes"])), wide.dtype)
    remainder = op.sum(wide % count, **node.attrs)
    floor = op.sum(wide // count, **node.attrs) + remainder // count
    return op.where((floor < 0) & (remainder % count > 0), floor + 1, floor)


def _power_of_integers(node: Node, base: Value, exponent: Value) -> Value:
    """A product of as many factors as the exponent says."""
    most = 66  # past this only 0 and ±1 have a power that fits, and it depends on parity alone
    if exponent.constant is not None and exponent.constant.min(initial=0) >= 0:
        most = min(most, int(exponent.constant.max(initial=1)))
    base, exponent = (reshape(x, (*x.shape, 1)) for x in (base, exponent))
    ordinary = (exponent >= 0) & (exponent <= most)
    factors = cast(op.where(ordinary, exponent, 64 + exponent % 2), "int64")
    base = op.where((exponent < 0) & (op.abs(base) > 1), 0, base)
    terms = op.where(indexing.positions(most) < factors, base, 1)
    return op.prod(terms, axes=(terms.rank - 1,))


def _clip(node: Node, x: Value, low: Value, high: Value) -> Value:
    if not node.drops_nan:
        return op.minimum(op.maximum(x, low), high)
    result = op.maximum(capped := op.minimum(x, high), low)
    capped.producer.drops_nan = result.producer.drops_nan = True
    return result


@in_float32
def _arg_extreme(node: Node, x: Value) -> Value:
    """The first, or last, position of the extreme. As in NumPy, a NaN beats every number."""
    axes, last = node.attrs["axes"], node.attrs["last"]
    x = cast(x, "uint8") if x.dtype == "bool" else x
    x = permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    kept = x.rank - len(axes)
    x = reshape(x, (*x.shape[:kept], dims.size(x.shape[kept:])))
    with in_role(Role.LEGALIZED):
        extreme = emit(node.op.removeprefix("arg"), x, axes=(kept,), keepdims=True)
    # The key of an element is lower the better it is, and holds its position as a remainder.
    count, index = scalar(x.shape[-1]), indexing.positions(x.shape[-1])
    keys = count - 1 - index if last else index
    keys = op.where(op.equal(x, extreme), keys + count, keys + 2 * count)
    if x.is_float:
        keys = op.where(op.isnan(x), keys % count, keys)
    best = op.min(keys, axes=(kept,)) % op.maximum(count, 1)
    return reshape(count - 1 - best if last else best, node.output.shape)


def _order_of_uint64(node: Node, x: Value) -> Value:
    """Sort as int64, whose order uint64 has with the top bit flipped."""
    signed = cast(op.bitwise_xor(x, 2**63), "int64")
    if node.op == "argsort":
        return op.argsort(signed, **node.attrs, dtype=node.output.dtype)
    return op.bitwise_xor(cast(op.sort(signed, **node.attrs), "uint64"), 2**63)


def _topk(node: Node, x: Value) -> list[Value]:
    axis, dtype = node.attrs["axis"], node.outputs[1].dtype
    order = op.argsort(x, axis=axis, descending=node.attrs["largest"], dtype=dtype)
    order = slice_axis(order, axis, 0, node.attrs["k"])
    return [op.gather_elements(x, order, axis=axis), order]


def _nearest_resize(node: Node, x: Value, *sizes: Value) -> Value:
    """Resize each element's coordinates, which TVM's float32 holds, and gather by them."""
    flat: Any = 0
    for axis, size in enumerate(x.shape):
        places = broadcast(cast(indexing.coordinates(x.shape, axis), "float32"), x.shape)
        (resized,) = repeat(node, [places, *sizes], ["float32"])
        flat = cast(resized, "int64") + flat * scalar(size) if axis else cast(resized, "int64")
    return op.take(reshape(x, [-1]), flat, axis=0, mode="clip")


@in_float32
def _norm(node: Node, x: Value, gamma: Value, beta: Value | None = None) -> Value:
    axes, groups, scaled = (node.attrs[key] for key in ("axes", "groups", "along"))
    y = x
    if groups:
        (channels,) = scaled
        before, (count, *after) = x.shape[:channels], x.shape[channels:]
        y = reshape(x, (*before, groups, count // groups, *after))
        axes = (channels + 1, *(axis + (axis > channels) for axis in axes))
    # The deviations are stored. TVM's GPU schedules fail on a sum that computes them as it goes.
    y = y if beta is None else y - _fusable_mean(y, axes)
    y = reshape(y / op.sqrt(_fusable_mean(y * y, axes) + node.attrs["epsilon"]), x.shape)
    y = y * along(gamma, scaled, x.rank) if node.attrs["scale"] else y
    return y + along(beta, scaled, x.rank) if beta is not None and node.attrs["center"] else y


def _fusable_mean(x: Value, axes: tuple[int, ...]) -> Value:
    """Emit a mean as a sum where its length is fixed. Relax fuses nothing into a mean's operand."""
    if isinstance(count := dims.size(x.shape[axis] for axis in axes), int):
        return op.sum(x, axes=axes, keepdims=True) / count
    return op.mean(x, axes=axes, keepdims=True)


@in_float32
def _batch_norm(node: Node, x: Value, *vectors: Value) -> list[Value]:
    gamma, beta, mean, variance = (along(v, node.attrs["along"], x.rank) for v in vectors)
    gain = gamma if node.attrs["scale"] else 1
    y = (x - mean) * (gain / op.sqrt(variance + node.attrs["epsilon"]))
    return [y + beta if node.attrs["center"] else y, *vectors[2:]]


@in_float32
def _softmax(node: Node, x: Value) -> Value:
    row: dict[str, Any] = {"axes": (node.attrs["axis"],), "keepdims": True}
    shifted = x - op.max(x, **row)
    powers = op.exp(shifted)
    if node.op == "softmax":
        return powers / op.sum(powers, **row)
    is_peak = op.equal(shifted, 0)  # its 1 would swallow the rest of the sum, where that is tiny
    rest = op.sum(op.where(is_peak, 0, powers), **row)
    return shifted - _log1p(rest + (op.sum(cast(is_peak, x.dtype), **row) - 1))


def _log1p(x: Value) -> Value:
    """log(1 + x), with the rounding of the sum divided out again."""
    total = 1 + x
    return op.where(op.equal(total, 1), x, op.log(total) * x / (total - 1))


def _interpolate(node: Node, x: Value, *taps: Value) -> Value:
    y = cast(x, dtypes.promote(x.dtype, "float32"))
    for axis, indices, weights in zip(node.attrs["axes"], taps[::2], taps[1::2]):
        seen = op.take(y, indices, axis=axis, mode="clip")
        y = resampling.weighted_sum(seen, axis, cast(weights, y.dtype))
    return y


def _quantize(node: Node, x: Value, scale: Value, zero_point: Value) -> Value:
    work = node.attrs["division"]
    x = cast(x, work)
    steps = op.round(op.where(op.isnan(x), 0, x) / cast(scale, work))
    zero_point = cast(zero_point, work)
    with in_role(Role.ZERO_POINT):
        shifted = steps + zero_point
    return saturate(shifted, node.output.dtype)


def _dequantize(node: Node, x: Value, scale: Value, zero_point: Value) -> Value:
    work = dtypes.promote(node.output.dtype, scale.dtype, "float32")
    is_centered = zero_point.constant is not None and not zero_point.constant.any()
    steps = cast(x, work, fold=False)  # weights stay as small as they are
    steps = steps if is_centered else steps - cast(zero_point, work)
    return steps * cast(scale, work)


def _transposed(x: Value) -> Value:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _matmul(node: Node, a: Value, b: Value) -> Value:
    """Reshape to a product of two matrices, or of two equal stacks of them."""
    a = _transposed(a) if node.attrs["transpose_a"] else a
    b = _transposed(b) if node.attrs["transpose_b"] else b
    a = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if b.rank == 2:
        a = reshape(a, (dims.size(a.shape[:-1]), a.shape[-1]))
    else:
        batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
        a, b = (
            reshape(broadcast(x, (*batch, *x.shape[-2:])), (dims.size(batch), *x.shape[-2:]))
            for x in (a, b)
        )
    return reshape(op.matmul(a, b, dtype=node.output.dtype), node.output.shape)


def _conv(node: Node, x: Value, weight: Value) -> Value:
    """Convolve in two dimensions where it has one, and else group by group."""
    attrs, dtype = dict(node.attrs), node.output.dtype
    if x.rank == 3:
        for key, neutral in ("strides", 1), ("dilation", 1), ("padding", (0, 0)):
            attrs[key] = (neutral, *attrs[key])
        x, weight = (reshape(y, (*y.shape[:2], 1, y.shape[2])) for y in (x, weight))
        return reshape(op.conv(x, weight, dtype=dtype, **attrs), node.output.shape)
    groups = attrs.pop("groups")
    reads, writes = weight.shape[1], weight.shape[0] // groups
    pairs = (
        (slice_axis(x, 1, group * reads, reads), slice_axis(weight, 0, group * writes, writes))
        for group in range(groups)
    )
    return op.concat(*(op.conv(*pair, dtype=dtype, **attrs) for pair in pairs), axis=1)


def _spread_out(x: Value, axis: int, stride: int) -> Value:
    """Follow each element along `axis` with `stride - 1` zeros."""
    if stride == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    widths = tuple((0, stride - 1 if i == axis + 1 else 0) for i in range(x.rank + 1))
    padded = op.pad(reshape(x, (*before, size, 1, *after)), 0, widths=widths)
    return reshape(padded, (*before, size * stride, *after))


def _conv_transpose(node: Node, x: Value, weight: Value) -> Value:
    """An ordinary convolution of the input, spread out with zeros, with the mirrored kernel."""
    attrs, groups, window = node.attrs, node.attrs["groups"], weight.shape[2:]
    padding = []
    for axis, (extent, stride) in enumerate(zip(window, attrs["strides"])):
        reach, (before, after) = (extent - 1) * attrs["dilation"][axis], attrs["padding"][axis]
        lead, trail = reach - before, reach - after + attrs["output_padding"][axis] - (stride - 1)
        x = _spread_out(x, axis + 2, stride)
        x = slice_axis(x, axis + 2, max(-lead, 0), x.shape[axis + 2] + min(lead, 0) + min(trail, 0))
        padding.append((max(lead, 0), max(trail, 0)))
    kernels = reshape(weight, (groups, -1, weight.shape[1], dims.size(window)))
    kernels = permute(kernels, (0, 2, 1, 3))
    kernels = slice_axis(kernels, 3, kernels.shape[3] - 1, kernels.shape[3], -1)
    kernels = reshape(kernels, (node.output.shape[1], -1, *window))
    sliding = {"strides": (1,) * len(window), "dilation": attrs["dilation"], "groups": groups}
    return op.conv(x, kernels, padding=tuple(padding), dtype=node.output.dtype, **sliding)


def _floored(node: Node, a: Value, b: Value) -> Value:
    """Correct the truncating division. TVM's `a - floor(a / b) * b` loses a float's remainder."""
    rest = op.mod(a, b)
    rounded_up = op.logical_xor(rest < 0, b < 0) & ~op.equal(rest, 0)
    if node.op == "floor_mod":
        return op.where(rounded_up, rest + b, rest)
    return (a - rest) / b - cast(rounded_up, a.dtype)


def _division_of_integers(node: Node, a: Value, b: Value) -> Value:
    """Divide without a trap: as in NumPy, `x / 0` gives 0 and `min / -1` wraps round."""
    traps = op.equal(b, 0) | op.equal(b, -1) if b.dtype in dtypes.SIGNED else op.equal(b, 0)
    divisor = op.where(traps, 1, b)
    with in_role(Role.LEGALIZED):
        result = emit(node.op, a, divisor)
    return op.where(traps, a * b, result) if node.op == "divide" else result


def _one_hot(node: Node, indices: Value, on: Value, off: Value) -> Value:
    axis, shape, dtype = node.attrs["axis"], node.output.shape, node.output.dtype
    indices = reshape(cast(indices, "int64"), (*shape[:axis], 1, *shape[axis + 1 :]))
    is_hot = op.equal(indices, indexing.coordinates(shape, axis))
    return op.where(is_hot, cast(on, dtype), cast(off, dtype))


def _trilu(node: Node, x: Value, k: Value | None = None) -> Value:
    offset = scalar(node.attrs["offset"]) if k is None else cast(k, "int64")
    above = indexing.coordinates(x.shape, x.rank - 1) - indexing.coordinates(x.shape, x.rank - 2)
    return op.where(above >= offset if node.attrs["upper"] else above <= offset, x, 0)


def _eye(node: Node) -> Value:
    rows, columns = (indexing.coordinates(node.attrs["shape"], axis) for axis in (0, 1))
    return op.equal(rows + scalar(node.attrs["k"]), columns)


def _arange(node: Node) -> Value:
    dtype = "float64" if node.output.is_float else "int64"
    start, step = (
        constant(number, dtype) if isinstance(number, float) else cast(scalar(number), dtype)
        for number in (node.attrs["start"], node.attrs["step"])
    )
    return cast(op.arange(count=node.attrs["count"], dtype="int64"), dtype) * step + start


def _round_to_even(node: Node, x: Value) -> Value:
    x = op.barrier(x)  # Relay's fusion would copy all before it eight times
    below = op.floor(x)
    is_odd = op.floor(below * 0.5) < below * 0.5
    rest = x - below
    return op.barrier(op.where((rest > 0.5) | (op.equal(rest, 0.5) & is_odd), op.ceil(x), below))


def _power_below(size: Value, unit: float) -> Value:
    """The power of two at or below `size / unit`. Within a rounding of one, either will do."""
    return op.power(2, op.floor(op.log(size) * (1 / math.log(2))) - math.log2(unit))


def _finite_sizes(x: Value) -> Value:
    negated = x * -1
    with in_role(Role.LEGALIZED):  # stock Relay has no `abs` or `isfinite` of a symbolic shape
        sizes = op.maximum(x, negated)
    # Not `< inf`, which TVMScript prints in a form that it cannot parse.
    return op.where(sizes <= dtypes.limits(x.dtype)[1], sizes, 0)


def _scale_of(node: Node, x: Value) -> Value:
    top, least = node.attrs["top"], node.attrs["least"]
    with in_role(Role.RUNTIME_SCALE):
        peak = unfused_maximum(_finite_sizes(x), node.attrs["axes"])
        return _power_below(op.maximum(peak, 2 * least * top), top)


def unfused_maximum(x: Value, axes: tuple[int, ...]) -> Value:
    """A maximum in a kernel of its own. Fused with what follows, one GPU thread would find it."""
    with in_role(Role.LEGALIZED):  # a scale needs no guard for NaN
        peak = op.max(x, axes=axes, keepdims=True)
    return op.barrier(peak)


def _round_bfloat16(node: Node, x: Value) -> Value:
    sizes = _finite_sizes(x)
    with in_role(Role.LEGALIZED):
        sizes = op.maximum(sizes, dtypes.smallest_normal("bfloat16"))
    step = _power_below(sizes, 1 / dtypes.epsilon("bfloat16"))
    return op.round(x / step) * step


def _softplus(node: Node, x: Value) -> Value:
    z = x * node.attrs["beta"]
    log1p = _log1p(op.exp(-op.abs(z)))
    return op.where(z > node.attrs["threshold"], x, (op.relu(z) + log1p) / node.attrs["beta"])


def _erf(node: Node, x: Value) -> Value:
    """Integrate by Gauss-Legendre quadrature. Relay's erf has only float32's precision."""
    points, weights = (half[24:] for half in np.polynomial.legendre.leggauss(48))
    heights = op.exp(reshape(x * x, (*x.shape, 1)) * -(points**2))
    area = x * op.sum(heights * (weights * 2 / math.sqrt(math.pi)), axes=(x.rank,))
    return op.where(op.abs(x) > 6, op.sign(x), area)


def _gelu_tanh(node: Node, x: Value) -> Value:
    return x * op.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))


def _logical_reduction(reduction: str) -> Definition:
    return lambda node, x: emit(reduction, cast(x, "uint8"), **node.attrs) > 0


DEFINITIONS: dict[str, Definition] = {
    "cast": lambda node, x: explicit_cast(x, node.output.dtype),
    "clip": _clip,
    "full": lambda node, value: op.broadcast_to(value, shape=node.attrs["shape"]),
    "pad": _pad,
    "slice": _slice,
    "index": _index,
    "one_hot": _one_hot,
    "eye": _eye,
    "trilu": _trilu,
    "arange": _arange,
    "mean": _mean_of_integers,
    "power": _power_of_integers,
    "resize": _nearest_resize,
    **dict.fromkeys(["avg_pool", "adaptive_avg_pool"], resampling.average_of_integers),
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    **dict.fromkeys(["floor_mod", "floor_divide"], in_float32(_floored)),
    "all": _logical_reduction("min"),
    "any": _logical_reduction("max"),
    "sign": lambda node, x: op.minimum(x, 1),  # of unsigned integers
    "bitwise_not": lambda node, x: op.bitwise_xor(x, ~np.zeros((), x.dtype)),
    "negative": lambda node, x: op.bitwise_not(x) + 1,
    **dict.fromkeys(["divide", "mod"], _division_of_integers),
    "isnan": lambda node, x: ~(x <= dtypes.extremes(x.dtype)[1]),
    "square": lambda node, x: x * x,
    "round": in_float32(_round_to_even),
    "round_bfloat16": _round_bfloat16,
    "round_float16": lambda node, x: explicit_cast(explicit_cast(x, "float16"), x.dtype),
    "scale_of": _scale_of,
    "erf": _erf,
    "silu": in_float32(lambda node, x: x * op.sigmoid(x)),
    "gelu": in_float32(lambda node, x: x * (0.5 + 0.5 * op.erf(x * math.sqrt(0.5)))),
    "gelu_tanh": in_float32(_gelu_tanh),
    "softplus": in_float32(_softplus),
    **dict.fromkeys(["max", "min", "max_pool", "adaptive_max_pool"], guards.extreme),
    **dict.fromkeys(["tanh", "atanh"], guards.near_zero),
    **dict.fromkeys(["sinh", "cosh"], guards.hyperbolic),
    **dict.fromkeys(ops_with(Trait.SOFTMAX), _softmax),
    **dict.fromkeys(["argmax", "argmin"], _arg_extreme),
    **dict.fromkeys(["sort", "argsort"], _order_of_uint64),
    "topk": _topk,
    "batch_norm": _batch_norm,
    "interpolate": _interpolate,
    "quantize": _quantize,
    "dequantize": _dequantize,
    **dict.fromkeys(ops_with(Trait.NORM), _norm),
}
