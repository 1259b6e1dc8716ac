"""The shape of each op's result, and what the op needs of its operands' shapes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..errors import require
from . import dims
from .dims import Dim, Shape
from .shape_constraints import at_most, equal, stretches
from .signatures import Trait, ops_of, ops_with, signature


def broadcast(*shapes: Shape, **_: Any) -> Shape:
    result, problem = [], f"the shapes {' and '.join(['{}'] * len(shapes))} do not broadcast"
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        wanted = dict.fromkeys(size for size in sizes if size != 1)
        static = [size for size in wanted if isinstance(size, int)]
        size = functools.reduce(dims.maximum, static[:1] or wanted or [1])
        for own in wanted:
            stretches(own, size, problem, *shapes)
        result.append(size)
    return tuple(result[::-1])


def _same(x: Shape, *_: Shape, **__: Any) -> Shape:
    return x


def _with(x: Shape, axis: int, *sizes: Dim) -> Shape:
    require(0 <= axis < len(x), f"the shape {x} has no axis {axis}")
    return (*x[:axis], *sizes, *x[axis + 1 :])


def _along(x: Shape, *_: Shape, axis: int, **__: Any) -> Shape:
    _with(x, axis)
    return x


def _reshape(x: Shape, shape: Shape) -> Shape:
    equal(dims.size(x), dims.size(shape), "cannot reshape {} to {}", x, shape)
    return shape


def _transpose(x: Shape, axes: tuple[int, ...]) -> Shape:
    require(sorted(axes) == list(range(len(x))), f"{axes} is no order of the axes of {x}")
    return tuple(x[axis] for axis in axes)


def _broadcast_to(x: Shape, shape: Shape) -> Shape:
    require(len(x) <= len(shape), f"cannot broadcast {x} to {shape}")
    for size, full in zip(x[::-1], shape[::-1]):
        stretches(size, full, "cannot broadcast {} to {}", x, shape)
    return shape


def _concat(*parts: Shape, axis: int) -> Shape:
    first, *others = (_with(part, axis, 0) for part in parts)
    problem = f"cannot concatenate the shapes {{}} along axis {axis}"
    for other in others:
        require(len(other) == len(first), problem.format(parts))
        for a, b in zip(first, other):
            equal(a, b, problem, parts)
    return _with(first, axis, sum(part[axis] for part in parts))


def _slice(x: Shape, axes: tuple[int, ...], starts: Shape, counts: Shape, steps: Shape) -> Shape:
    for axis, start, count, step in zip(axes, starts, counts, steps):
        for end in start, start + (count - 1) * step:
            for excess in -end, end + 1 - x[axis]:  # a slice of nothing may lie anywhere
                excess = dims.minimum(dims.normal(excess), count)
                at_most(excess, 0, "{} elements from {} on lie outside {}", count, start, x)
        x = _with(x, axis, count)
    return x


def _pad(x: Shape, _: Shape, widths: tuple[Shape, ...], mode: str) -> Shape:
    require(len(widths) == len(x), f"the pad widths {widths} do not suit the shape {x}")
    for size, pair in zip(x, widths) if mode != "constant" else ():
        is_padded = dims.minimum(dims.normal(sum(pair)), 1)
        at_most(is_padded, size, f"cannot pad {{}} in the mode {mode}, as it is empty", x)
    return tuple(size + before + after for size, (before, after) in zip(x, widths))


def _reduce(x: Shape, *_: Shape, axes: tuple[int, ...], keepdims: bool, **__: Any) -> Shape:
    for axis in sorted(set(axes), reverse=True):
        x = _with(x, axis, *[1] * keepdims)
    return x


def _position(x: Shape, axes: tuple[int, ...], keepdims: bool, last: bool) -> Shape:
    at_most(1, dims.size(x[axis] for axis in axes), "the shape {} has no elements to choose", x)
    return _reduce(x, axes=axes, keepdims=keepdims)


def _topk(x: Shape, k: Dim, axis: int, largest: bool) -> Shape:
    at_most(k, x[axis], "cannot take the top {} of the shape {}", k, x)
    return _with(x, axis, k)


def _by_elements(x: Shape, indices: Shape, *updates: Shape, axis: int, **_: Any) -> Shape:
    problem = "indices of the shape {} do not suit the shape {}"
    require(len(indices) == len(x), problem.format(indices, x))
    for count, size in zip(_with(indices, axis, 0), x):
        at_most(count, size, problem, indices, x)
    for count, size in zip(indices, *updates) if updates else ():
        at_most(count, size, problem, indices, *updates)
    return x if updates else indices


def _per_channel(x: Shape, *vectors: Shape, along: tuple[int, ...], **attrs: Any) -> Shape:
    for vector in vectors:
        for size, axis in zip(vector, along):
            stretches(size, x[axis], "parameters of the shape {} do not suit {}", vector, x)
    if groups := attrs.get("groups"):
        at_most(x[along[0]] % groups, 0, "the shape {} has no {} groups", x, groups)
    return x


def _interpolate(x: Shape, *taps: Shape, axes: tuple[int, ...], method: str) -> Shape:
    for axis, indices in zip(axes, taps[::2]):
        x = _with(x, axis, indices[0])
    return x


def _matmul(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool) -> Shape:
    require(bool(a and b), "matmul takes no scalars")
    a = (*a[:-2], a[-1], a[-2]) if transpose_a else a
    b = (*b[:-2], b[-1], b[-2]) if transpose_b else b
    equal(a[-1], b[-2:][0], "cannot multiply the shapes {} and {}", a, b)
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def window_counts(x: Shape, window: Shape, strides: Shape, dilation: Shape, padding: Any) -> Shape:
    """The spatial sizes after a window slid over `x`, which has its channels first."""
    rank = len(x) - 2
    suits = all(len(part) == rank for part in (window, strides, dilation, padding))
    require(suits and min(*strides, *dilation) > 0, f"the window does not suit the shape {x}")
    return tuple(
        (size + sum(pads) - gap * (extent - 1) - 1) // stride + 1
        for size, extent, stride, gap, pads in zip(x[2:], window, strides, dilation, padding)
    )


def _pool(
    x: Shape, window: Shape, strides: Shape, dilation: Shape, padding: Any, **_: Any
) -> Shape:
    return (*x[:2], *window_counts(x, window, strides, dilation, padding))


def _conv(x: Shape, weight: Shape, groups: int, layouts: None, **sliding: Any) -> Shape:
    problem = f"the weights {{}} do not suit the shape {{}} in {groups} groups"
    require(groups > 0 and weight[0] % groups == 0, problem.format(weight, x))
    equal(x[1], weight[1] * groups, problem, weight, x)
    counts = window_counts(x, weight[2:], **sliding)
    for count in counts:
        at_most(1, count, "a window of {} does not fit the shape {}", weight[2:], x)
    return (x[0], weight[0], *counts)


def _conv_transpose(x: Shape, weight: Shape, groups: int, **attrs: Any) -> Shape:
    equal(x[1], weight[0], "the weights {} do not suit the shape {}", weight, x)
    at_most(1, dims.size(x[2:]), "the shape {} has no positions", x)
    parts = (attrs[key] for key in ("strides", "dilation", "padding", "output_padding"))
    spatial = (
        (size - 1) * stride + gap * (extent - 1) + 1 - sum(pads) + extra
        for size, extent, stride, gap, pads, extra in zip(x[2:], weight[2:], *parts, strict=True)
    )
    return (x[0], weight[1] * groups, *spatial)


SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(ops_of("elementwise"), broadcast),
    **dict.fromkeys(ops_with(Trait.SAME_SHAPE), _along),
    **dict.fromkeys(["identity", "barrier", "bind"], _same),
    **dict.fromkeys(["batch_norm", *ops_with(Trait.NORM)], _per_channel),
    **dict.fromkeys(["gather_elements", "scatter_elements"], _by_elements),
    **dict.fromkeys(["bias_add", "prelu", "quantize", "dequantize", "trilu"], _same),
    **dict.fromkeys(["sum", "prod", "mean", "max", "min", "all", "any", "scale_of"], _reduce),
    **dict.fromkeys(["argmax", "argmin"], _position),
    **dict.fromkeys(["max_pool", "avg_pool"], _pool),
    "where": broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "concat": _concat,
    "slice": _slice,
    "take": lambda x, indices, axis, mode: _with(x, axis, *indices),
    "interpolate": _interpolate,
    "pad": _pad,
    "topk": _topk,
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "full": lambda value, shape: shape,
    "arange": lambda count, start, step: (count,),
    "shape_of": lambda x: (len(x),),
    "size": lambda dim: (),
}


def shape_of_call(op: str, operands: list[Shape], attrs: dict[str, Any]) -> Shape | None:
    """Apply the rule of a call that was read, which may have any layout. None if it has no rule."""
    if op not in SHAPES or attrs.get("axis", 0) is None:  # then it flattens its operand
        return None
    if overhang := attrs.get("overhang"):
        padding = tuple((a, b + extra) for (a, b), extra in zip(attrs["padding"], overhang))
        attrs = attrs | {"padding": padding}
    orders = attrs.get("layouts") or [attrs.get("layout")]
    if not orders[0]:
        return SHAPES[op](*operands, **attrs)
    channels_first = (tuple(x[axis] for axis in order) for x, order in zip(operands, orders))
    shape = SHAPES[op](*channels_first, **attrs)
    return tuple(shape[orders[-1].index(axis)] for axis in range(len(shape)))


def constrain_call(op: str, operands: list[Shape], result: Shape, attrs: dict[str, Any]) -> None:
    """State the constraints of a call that was read, which brings its own shape."""
    if signature(op).traits & Trait.RESHAPE:
        _reshape(operands[0], result)
    elif op in ("bias_add", "prelu"):
        _per_channel(*operands, along=(attrs["axis"],))
    else:
        shape_of_call(op, operands, attrs)
    for size in result:
        at_most(0, size, f"{op} would have the shape {{}}", result)
