"""Resize and Upsample, one axis at a time. Coordinates are computed in float64."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .... import dtypes
from ....errors import require
from ....graph.builder import constant, op
from ....graph.casts import cast
from ....graph.dims import Dim
from ....graph.indexing import along, positions
from ....graph.program import Value
from ..folding import known
from .interpolation import cubic, is_inside, linear, neighbours, real, to_index
from .operands import axes_of, choice, optional, pick, sizes, tensor
from .table import converts

# The weight of an element at a distance, and how far it can be and still have one.
_Kernel: TypeAlias = tuple[Callable[[Value], Value], Dim]


@dataclass
class _Axis:
    """How one axis is resized. The scale is `stretched / unit`, apart so that ties are exact."""

    axis: int
    length: Dim
    count: Dim
    stretched: Value
    unit: Value
    crop: tuple[Value, Value] | None = None
    is_inexact: bool = False  # its scale is a float32 that may stand for a number such as 0.7

    @property
    def scale(self) -> Value:
        return self.stretched / self.unit

    def is_unchanged(self) -> bool:
        is_whole = self.crop is None or [known(end) for end in self.crop] == [0, 1]
        is_unscaled = self.stretched is self.unit or known(self.scale) == 1
        return self.count == self.length and is_unscaled and is_whole

    def sources(self, transformation: str, is_nearest: bool) -> Value:
        """Where in the input each element of the result lies."""

        def unscaled(place: Value) -> Value:
            exact = place * self.unit / self.stretched
            return _as_float32(exact) if is_nearest and self.is_inexact else exact

        y = cast(positions(self.count), "float64")
        length, count = real(self.length), real(self.count)
        centres = unscaled(y + 0.5)
        gaps = op.maximum(count - 1, 1)
        formulas = {
            "align_corners": y * (length - 1) / gaps,
            "asymmetric": unscaled(y),
            "half_pixel": centres - 0.5,
            "half_pixel_symmetric": (length - count / self.scale) / 2 + centres - 0.5,
            "pytorch_half_pixel": op.where(count > 1, centres - 0.5, 0),
            "tf_half_pixel_for_nn": centres,
        }
        if self.crop is None:
            return choice("coordinate_transformation_mode", transformation, formulas)
        start, end = self.crop
        span = (end - start) * (length - 1)
        return start * (length - 1) + op.where(count > 1, y * span / gaps, span / 2)


def _as_float32(x: Value) -> Value:
    """Round to float32, so that 10 * 0.7 is 7 and 3 / 0.6 is 5, as in ONNX Runtime and PyTorch."""
    return cast(op.cast(x, dtype="float32"), "float64")


_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "ceil": op.ceil,
    "floor": op.floor,
    "round_prefer_ceil": lambda x: op.floor(x + 0.5),
    "round_prefer_floor": lambda x: op.ceil(x - 0.5),
}


def _by_scales(x: Value, axes: Sequence[int], scales: Value) -> list[_Axis]:
    resizes = []
    for position, axis in enumerate(axes):
        length, scale = x.shape[axis], cast(pick(scales, 0, position), "float64")
        factor = known(scale)
        require(factor is None or 0 < factor < 2**31, f"a scale is {factor}")
        if factor is not None and factor % 1 == 0:
            count = length * int(factor)
        else:
            (count,) = sizes(op.floor(_as_float32(real(length) * scale)))
        is_inexact = factor is None or factor % 1 != 0
        resizes.append(_Axis(axis, length, count, scale, real(1), is_inexact=is_inexact))
    return resizes


def _by_sizes(x: Value, axes: Sequence[int], counts: Sequence[Dim], policy: str) -> list[_Axis]:
    resizes = []
    for axis, count in zip(axes, counts):
        unit = real(x.shape[axis])
        stretched = unit if count == x.shape[axis] else real(count)
        resizes.append(_Axis(axis, x.shape[axis], count, stretched, unit))
    policies = {"stretch": None, "not_larger": op.minimum, "not_smaller": op.maximum}
    if extreme := choice("keep_aspect_ratio_policy", policy, policies):
        scale = functools.reduce(extreme, (resize.scale for resize in resizes))
        for resize in resizes:
            (resize.count,) = sizes(op.floor(scale * resize.unit + 0.5))
            resize.stretched, resize.unit = scale, real(1)
    return resizes


@converts("Resize", "Upsample")
def _resize(
    x: Value,
    *operands: Any,
    opset: int,
    mode: str,
    scales: Any = None,
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "",
) -> Value:
    if opset < 11:  # there is no roi yet, and before opset 9 the scales are an attribute
        operands = None, *(operands or [tensor(scales, "float32")])
    roi, scales, counts = optional(operands, 3)
    require((scales is None) != (counts is None), "either scales or sizes must be given")
    resized = axes_of(axes or range(x.rank), x.rank)
    target = scales if counts is None else counts
    require(target.shape == (len(resized),), f"{target} does not suit the axes {resized}")
    if counts is None:
        resizes = _by_scales(x, resized, target)
    else:
        resizes = _by_sizes(x, resized, sizes(counts), keep_aspect_ratio_policy)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        require(roi is not None and roi.shape == (2 * len(resizes),), "roi does not suit the axes")
        for position, resize in enumerate(resizes):
            start, end = (pick(roi, 0, position + offset) for offset in (0, len(resizes)))
            resize.crop = cast(start, "float64"), cast(end, "float64")

    kernels = {"linear": (linear, 1), "cubic": (functools.partial(cubic, a=cubic_coeff_a), 2)}
    kernel = choice("mode", mode, {"nearest": None, "bilinear": kernels["linear"], **kernels})
    y = x if kernel is None or dtypes.is_float(x.dtype) else cast(x, "float64")
    kept, taps = constant(True), {}
    for resize in resizes:
        if resize.is_unchanged():
            continue
        sources = resize.sources(coordinate_transformation_mode, is_nearest=kernel is None)
        if kernel:
            taps[resize.axis] = _taps(resize, sources, kernel, antialias, exclude_outside)
        else:
            nearest = _nearest(sources, resize, nearest_mode)
            y = op.take(y, to_index(nearest, resize.length), axis=resize.axis)
        if resize.crop:
            kept = kept & along(is_inside(sources, resize.length), [resize.axis], x.rank)
    if taps:
        operands = tuple(part for pair in taps.values() for part in pair)
        y = op.interpolate(y, *operands, axes=tuple(taps), method=mode.removeprefix("bi"))
    if kept.rank:
        y = op.where(kept, y, extrapolation_value)
    if y.dtype != x.dtype and not dtypes.is_float(x.dtype):
        require(x.dtype not in ("int64", "uint64", "bool"), f"cannot interpolate {x.dtype}")
        y = op.clip(op.round(y), *dtypes.limits(x.dtype))
    return cast(y, x.dtype)


def _nearest(sources: Value, resize: _Axis, nearest_mode: str) -> Value:
    if nearest_mode:
        return choice("nearest_mode", nearest_mode, _ROUNDINGS)(sources)
    return op.where(resize.scale < 1, op.ceil(sources), op.floor(sources))  # before opset 11


def _taps(
    resize: _Axis, sources: Value, kernel: _Kernel, antialias: int, exclude_outside: int
) -> tuple[Value, Value]:
    """Find the indices that each element of the result reads along an axis, and their weights."""
    weight_at, radius = kernel
    squeeze = op.minimum(resize.scale, 1) if antialias else real(1)
    (radius,) = sizes(op.ceil(radius / squeeze))
    places, distances = neighbours(sources, radius)
    weights = weight_at(distances * squeeze)
    if exclude_outside:
        weights = op.where(is_inside(places, resize.length), weights, 0)
    if antialias or exclude_outside:
        weights = weights / op.sum(weights, axes=(1,), keepdims=True)
    return to_index(places, resize.length), weights
