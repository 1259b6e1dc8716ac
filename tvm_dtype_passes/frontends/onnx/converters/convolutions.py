"""Ops that slide a window: convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .... import dtypes
from ....dtypes import accumulator
from ....errors import require
from ....graph import dims, indexing
from ....graph.builder import emit, op
from ....graph.casts import cast, in_float32
from ....graph.dims import Dim, Shape
from ....graph.indexing import along, coordinates, permute, positions, reshape, scalar
from ....graph.program import Value
from ....graph.shapes import window_counts
from .operands import choice, flat, in_range, numbers, sizes, unsqueeze
from .reductions import first_true, reduce
from .table import CONVERTERS, converts

Padding: TypeAlias = tuple[tuple[Dim, Dim], ...]


@dataclass(frozen=True)
class Window:
    """How a window slides. `overhang` is how far the last one may pass the padding."""

    shape: Shape
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Padding
    overhang: Shape

    @staticmethod
    def over(
        spatial: Shape,
        kernel_shape: Sequence[Dim],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> Window:
        """The window that ONNX's attributes describe, over the sizes `spatial`."""
        rank = len(spatial)
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads or [0] * 2 * rank
        lengths = {len(kernel_shape), len(strides), len(dilations), len(pads) / 2}
        require(lengths == {rank}, f"the window does not suit {rank} spatial axes")
        require(dims.is_static(kernel_shape), f"the window {kernel_shape} must be static")
        require(min(*kernel_shape, *strides, *dilations) > 0 <= min(pads), "the window is invalid")
        padding, overhang = [], []
        for axis, (size, stride) in enumerate(zip(spatial, strides)):
            reach = dilations[axis] * (kernel_shape[axis] - 1) + 1
            same = (size + stride - 1) // stride * stride - stride + reach - size
            total = dims.maximum(dims.normal(same), 0)
            before, after = _split_padding(auto_pad, total, pads[axis::rank])
            padding.append((before, after))
            # With ceil_mode a last window may be incomplete, but it starts before the padding.
            free = size + before + after - reach
            last = dims.minimum((free + stride - 1) // stride, (size + before - 1) // stride)
            is_ceil = ceil_mode and auto_pad in ("NOTSET", "VALID")
            overhang.append(dims.maximum(dims.normal(last * stride - free), 0) if is_ceil else 0)
        parts: Any = map(tuple, (kernel_shape, strides, dilations, padding, overhang))
        return Window(*parts)

    @property
    def margins(self) -> Padding:
        return tuple((a, b + extra) for (a, b), extra in zip(self.padding, self.overhang))

    @property
    def is_plain(self) -> bool:
        """Whether the padding can be an attribute of the op."""
        return all(map(dims.is_static, self.padding)) and set(self.overhang) == {0}

    def counts(self, spatial: Shape) -> Shape:
        """How many positions the window takes along each axis."""
        sliding = self.shape, self.strides, self.dilation, self.margins
        return tuple(map(dims.normal, window_counts((1, 1, *spatial), *sliding)))

    def slide(self, name: str, x: Value, *weight: Value, fill: float = 0, **attrs: Any) -> Value:
        """Emit a neutral op, after an explicit pad with `fill` if it needs one."""
        require(3 <= x.rank <= 5, "1 to 3 spatial axes are supported")
        padding = self.padding if self.is_plain else ((0, 0),) * len(self.shape)
        x = x if self.is_plain else _pad(x, self.margins, fill)
        attrs |= {"strides": self.strides, "dilation": self.dilation, "padding": padding}
        if not weight:
            attrs["window"] = self.shape
        return emit(name, x, *weight, **attrs)

    def patches(self, x: Value, fill: float) -> Value:
        """What each window sees, along a new last axis."""
        counts = self.counts(x.shape[2:])
        y = _pad(x, self.margins, fill)
        for axis in reversed(range(len(counts))):
            starts = unsqueeze(positions(counts[axis]) * self.strides[axis], 1)
            offsets = positions(self.shape[axis]) * self.dilation[axis]
            y = op.take(y, starts + offsets, axis=axis + 2)
        y = permute(y, (0, 1, *range(2, y.rank, 2), *range(3, y.rank, 2)))
        return reshape(y, (*x.shape[:2], *counts, dims.size(self.shape)))


def _split_padding(auto_pad: str, total: Dim, explicit: Sequence[int]) -> tuple[Dim, Dim]:
    """The padding before and after an axis, where keeping its size would take `total`."""
    half = dims.normal(total // 2)
    rest = dims.normal(total - half)
    shares = {"SAME_UPPER": (half, rest), "SAME_LOWER": (rest, half), "VALID": (0, 0)}
    return choice("auto_pad", auto_pad, {"NOTSET": tuple(explicit), **shares})


def _pad(x: Value, padding: Padding, fill: float) -> Value:
    if all(pair == (0, 0) for pair in padding):
        return x
    return op.pad(x, fill, widths=((0, 0), (0, 0), *padding))


def _with_bias(y: Value, bias: Value | None, dtype: str) -> Value:
    return y if bias is None else cast(y + along(cast(bias, y.dtype), [1], y.rank), dtype)


def kernel_window(x: Value, weight: Value, kernel_shape: Shape = (), **sliding: Any) -> Window:
    suits = not kernel_shape or tuple(kernel_shape) == weight.shape[2:]
    require(suits, f"kernel_shape is {kernel_shape}, but the weights are {weight}")
    return Window.over(x.shape[2:], weight.shape[2:], **sliding)


def convolve(x: Value, weight: Value, dtype: str, group: int, **sliding: Any) -> Value:
    return kernel_window(x, weight, **sliding).slide("conv", x, weight, groups=group, dtype=dtype)


@converts("Conv")
def _conv(x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> Value:
    dtype = x.dtype if bias is None else accumulator(x.dtype)
    return _with_bias(convolve(x, weight, dtype, **attributes), bias, x.dtype)


@converts("ConvTranspose")
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **sliding: Any,
) -> Value:
    require(3 <= x.rank <= 5, "1 to 3 spatial axes are supported")
    window, rank = kernel_window(x, weight, **sliding), x.rank - 2
    trims = []  # what to take off each end of the whole result; a negative amount adds zeros
    for axis, extra in enumerate(output_padding or [0] * rank):
        size, stride = x.shape[axis + 2], window.strides[axis]
        whole = (size - 1) * stride + window.dilation[axis] * (window.shape[axis] - 1) + 1 + extra
        total = dims.normal(whole - (output_shape[axis - rank] if output_shape else size * stride))
        require(isinstance(total, int), "output_shape needs an input of static size")
        mode = "SAME_LOWER" if output_shape and auto_pad != "SAME_UPPER" else auto_pad
        before, after = _split_padding(mode, max(total, 0), window.padding[axis])
        trims.append((before, after - extra + (min(total, 0) if "SAME" in mode else 0)))
    y = op.conv_transpose(
        x,
        weight,
        strides=window.strides,
        dilation=window.dilation,
        padding=tuple((before, max(after, 0)) for before, after in trims),
        output_padding=(0,) * rank,
        groups=group,
        dtype=x.dtype if bias is None else accumulator(x.dtype),
    )
    return _with_bias(_pad(y, tuple((0, max(-after, 0)) for _, after in trims), 0), bias, x.dtype)


def _pool_window(x: Value, auto_pad: str, **sliding: Any) -> Window:
    window = Window.over(x.shape[2:], auto_pad=auto_pad, **sliding)
    # ONNX's formula then gives a negative padding, which only some runtimes take at its word.
    skips = any(stride > extent + 1 for stride, extent in zip(window.strides, window.shape))
    require(not (skips and "SAME" in auto_pad), f"{auto_pad} is ambiguous with these strides")
    return window


@converts("MaxPool")
def _max_pool(x: Value, *, outputs: int, storage_order: int = 0, **sliding: Any) -> Any:
    window, lowest = _pool_window(x, **sliding), dtypes.extremes(x.dtype)[0]
    y = window.slide("max_pool", x, fill=lowest)
    if outputs == 1:
        return y
    spatial = range(2, x.rank)
    index = coordinates(x.shape, 0)
    for axis in (1, *(reversed(spatial) if storage_order else spatial)):
        index = index * scalar(x.shape[axis]) + coordinates(x.shape, axis)
    places, seen = window.patches(index, -1), window.patches(x, lowest)
    first = first_true((places >= 0) & ~(seen < unsqueeze(y, -1)), x.rank)
    return y, reshape(op.gather_elements(places, first, axis=x.rank), y.shape)


@converts("AveragePool")
def _average_pool(x: Value, *, count_include_pad: int = 0, **sliding: Any) -> Value:
    window = _pool_window(x, **sliding)
    if window.is_plain:
        return window.slide("avg_pool", x, count_padding=bool(count_include_pad))
    # ONNX's reference counts the overhang as padding. PyTorch and ONNX Runtime do not, and we
    # follow them for the pools that PyTorch can export.
    is_disputed = count_include_pad and set(window.overhang) != {0} and max(window.dilation) > 1
    require(not is_disputed, "count_include_pad is ambiguous with ceil_mode and dilations")
    dtype = accumulator(x.dtype)
    present = op.full(1, shape=(1, 1, *x.shape[2:]), dtype=dtype)
    present = _pad(present, window.padding, bool(count_include_pad))
    present = _pad(present, tuple((0, extra) for extra in window.overhang), 0)
    inside = Window.over(present.shape[2:], window.shape, window.strides, window.dilation)
    mean = window.slide("avg_pool", cast(x, dtype)) / inside.slide("avg_pool", present)
    return cast(mean, x.dtype)


def _powers(x: Value, p: float) -> Value:
    return x * x if p == 2 else op.abs(x) if p == 1 else op.power(op.abs(x), p)


def _root(x: Value, p: float) -> Value:
    return op.sqrt(x) if p == 2 else x if p == 1 else op.power(x, 1 / p)


@converts("LpPool")
@in_float32
def _lp_pool(x: Value, *, p: float, **sliding: Any) -> Value:
    window = _pool_window(x, **sliding)
    mean = window.slide("avg_pool", _powers(x, p), count_padding=True)
    return _root(mean * dims.size(window.shape), p)


def _globally(name: str, x: Value) -> Value:
    return reduce(name, x, tuple(range(2, x.rank)))


CONVERTERS.update(
    GlobalAveragePool=lambda x: _globally("mean", x),
    GlobalMaxPool=lambda x: _globally("max", x),
    GlobalLpPool=in_float32(lambda x, *, p: _root(_globally("sum", _powers(x, p)), p)),
)


@converts("MaxUnpool")
def _max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, **sliding: Any
) -> Value:
    window = Window.over(x.shape[2:], **sliding)
    parts = zip(x.shape[2:], window.strides, window.shape, window.padding)
    shape = (*x.shape[:2], *((n - 1) * stride + k - sum(pads) for n, stride, k, pads in parts))
    shape = shape if output_shape is None else tuple(sizes(output_shape))
    zeros = op.full(0, shape=(dims.size(shape),), dtype=x.dtype)
    places = in_range(flat(indices), *zeros.shape)
    return reshape(op.scatter_elements(zeros, places, flat(x), axis=0), shape)


@converts("Col2Im")
def _col2im(columns: Value, image_shape: Value, block_shape: Value, **sliding: Any) -> Value:
    spatial = tuple(sizes(image_shape))
    window = Window.over(spatial, numbers(block_shape, "block_shape"), **sliding)
    area, taps = dims.size(spatial), dims.size(window.shape)
    # What falls on the padding is added to one extra pixel, which is then dropped.
    pixels = window.patches(reshape(positions(area) + 1, (1, 1, *spatial)), 0)
    pixels = flat(permute(reshape(pixels, (-1, taps)), (1, 0)))
    planes = columns.shape[0], dims.normal(columns.shape[1] // taps)
    terms = reshape(columns, (*planes, pixels.shape[0]))
    zeros = op.full(0, shape=(*planes, area + 1), dtype=columns.dtype)
    pixels = indexing.broadcast(pixels, terms.shape)
    image = op.scatter_elements(zeros, pixels, terms, axis=2, reduction="add")
    return reshape(indexing.slice_axis(image, 2, 1, area), (*planes, *spatial))
