"""Ops that read a tensor at coordinates that are themselves data."""

import math
from typing import Any

from .... import dtypes
from ....errors import require
from ....graph import dims
from ....graph.builder import op
from ....graph.casts import cast, in_float32
from ....graph.dims import Dim
from ....graph.indexing import along, broadcast, coordinates, permute, positions, reshape, scalar
from ....graph.program import Value
from .convolutions import kernel_window
from .interpolation import Taps, cubic, is_inside, linear, neighbours, real, weighted_terms
from .operands import choice, pick, sizes, unsqueeze, wide
from .reductions import reduce
from .table import converts


def _linear_taps(points: Value) -> Taps:
    places, distances = neighbours(points, 1)
    return places, linear(distances)


def _cubic_taps(points: Value) -> Taps:
    places, distances = neighbours(points, 2)
    return places, cubic(distances)


def _nearest_taps(points: Value) -> Taps:
    places = unsqueeze(op.round(points), -1)
    return places, op.full(1, shape=places.shape, dtype=places.dtype)


def _zero_outside(taps: Taps, size: Dim) -> Taps:
    places, weights = taps
    return places, op.where(is_inside(places, size), weights, 0)


def _reflected(taps: Taps, size: Dim, align_corners: int) -> Taps:
    """Reflect at the outer elements if the corners are aligned, else beside them."""
    places, weights = taps
    beside = 0 if align_corners else 1
    period = real(dims.maximum(2 * (size - 1 + beside), 1), places.dtype)
    phase = places - op.floor(places / period) * period
    return op.minimum(phase, period - beside - phase), weights


@converts("GridSample")
def _grid_sample(
    x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int
) -> Value:
    require(dtypes.is_float(x.dtype) or mode == "nearest", f"cannot interpolate {x.dtype}")
    require(grid.rank == x.rank and grid.shape[-1] == x.rank - 2, f"{grid} does not suit {x}")
    modes = {"nearest": _nearest_taps, "linear": _linear_taps, "cubic": _cubic_taps}
    taps_of = choice("mode", mode.removeprefix("bi"), modes)
    paddings = {
        "zeros": _zero_outside,
        "border": lambda taps, size: taps,
        "reflection": lambda taps, size: _reflected(taps, size, align_corners),
    }
    padded = choice("padding_mode", padding_mode, paddings)
    points = reshape(wide(grid), (x.shape[0], dims.size(grid.shape[1:-1]), x.rank - 2))
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit, length = pick(points, 2, x.rank - 3 - axis) + 1, real(size, points.dtype)
        point = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        taps.append(padded(taps_of(point), size))
    y = op.sum(weighted_terms(wide(x), taps), axes=(3,))
    return cast(reshape(y, (*x.shape[:2], *grid.shape[1:-1])), x.dtype)


@converts("AffineGrid")
@in_float32
def _affine_grid(theta: Value, size: Value, *, align_corners: int) -> Value:
    """Build a sampling grid. ONNX's own definition squeezes a batch of one away."""
    batch, _, *spatial = sizes(size)
    rank = len(spatial)
    suits = theta.shape[1:] == (rank, rank + 1)
    suits &= batch == theta.shape[0] or not dims.is_static([batch, theta.shape[0]])
    require(suits, f"{theta} does not suit {batch} images of the size {spatial}")
    # ONNX's definition divides by zero there, and runtimes differ.
    is_ambiguous = align_corners and 1 in spatial[-2:]
    require(not is_ambiguous, "align_corners is ambiguous with a height or width of 1")

    def column(index: int) -> Value:
        return along(pick(theta, 2, index), [0, rank + 1], rank + 2)

    grid = column(rank)
    for axis, count in enumerate(spatial):
        gaps = dims.maximum(count - 1, 1) if align_corners else count
        doubled = positions(count) * 2 + scalar((0 if align_corners else 1) - gaps)
        points = cast(doubled, theta.dtype) / real(gaps, theta.dtype)
        grid = grid + along(points, [axis + 1], rank + 2) * column(rank - 1 - axis)
    return grid


@converts("DeformConv")
@in_float32
def _deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    **sliding: Any,
) -> Value:
    window, (batch, channels, *spatial) = kernel_window(x, weight, **sliding), x.shape
    counts, rank = window.counts(x.shape[2:]), len(spatial)
    grid = (*window.shape, *counts)
    images, area = batch * offset_group, dims.size(counts)
    offset = reshape(offset, (images, *window.shape, rank, *counts))
    taps = []
    for axis, size in enumerate(spatial):
        start = coordinates(grid, rank + axis) * window.strides[axis] - window.padding[axis][0]
        regular = cast(start + coordinates(grid, axis) * window.dilation[axis], x.dtype)
        points = reshape(pick(offset, rank + 1, axis) + regular, (images, dims.size(grid)))
        taps.append(_zero_outside(_linear_taps(points), size))
    planes = reshape(x, (images, channels // offset_group, *spatial))
    columns = op.sum(weighted_terms(planes, taps), axes=(3,))
    if mask is not None:
        columns = columns * reshape(mask, (images, 1, dims.size(grid)))
    depth = dims.size(weight.shape[1:])
    y = reshape(weight, (group, -1, depth)) @ reshape(columns, (batch, group, depth, area))
    y = reshape(y, (batch, weight.shape[0], *counts))
    return y if bias is None else y + along(bias, [1], y.rank)


@converts("RoiAlign")
@in_float32
def _roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    """Every bin is sampled as often as the largest region's, and the surplus is masked."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    corners = rois * spatial_scale - shift
    points, used = [], []  # along the axes: region, bin row, bin column, sample row, sample column
    for axis, bins in enumerate([output_height, output_width]):
        start, end = (along(pick(corners, 1, column - axis), [0], 5) for column in (1, 3))
        extent = (end - start if shift else op.maximum(end - start, 1)) / bins
        samples = op.ceil(extent) if sampling_ratio <= 0 else real(sampling_ratio, x.dtype)
        (most,) = sizes(op.maximum(reduce("max", samples, tuple(range(samples.rank))), 1))
        cell = along(cast(positions(bins), x.dtype), [1 + axis], 5)
        sample = along(cast(positions(most), x.dtype), [3 + axis], 5)
        points.append(start + cell * extent + (sample + 0.5) * extent / op.maximum(samples, 1))
        used.append(sample < samples)
    shape = (rois.shape[0], output_height, output_width, used[0].shape[3], used[1].shape[4])

    def listed(y: Value) -> Value:
        return reshape(broadcast(y, shape), (1, dims.size(shape)))

    taps = [_nearest_taps(listed(along(cast(images, x.dtype), [0], 5)))]
    for point, size in zip(map(listed, points), x.shape[2:], strict=True):
        length = real(size, x.dtype)
        places, weights = _linear_taps(op.minimum(op.maximum(point, 0), length - 1))
        taps.append((places, op.where(unsqueeze((point >= -1) & (point <= length), 2), weights, 0)))
    terms = weighted_terms(unsqueeze(permute(x, (1, 0, 2, 3)), 0), taps)
    name, neutral = choice("mode", mode, {"avg": ("sum", 0), "max": ("max", -math.inf)})
    is_used = used[0] & used[1]
    values = op.where(is_used, reshape(reduce(name, terms, (3,)), (x.shape[1], *shape)), neutral)
    y = reduce(name, values, (4, 5), keepdims=False)
    count = op.sum(cast(is_used, x.dtype), axes=(3, 4))
    y = op.where(count > 0, y / count if mode == "avg" else y, 0)
    return permute(y, (1, 0, 2, 3))
