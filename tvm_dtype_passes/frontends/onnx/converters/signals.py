"""Fourier transforms, as matrix products, and the mel scale."""

import math

from ....errors import require
from ....graph import dims
from ....graph.builder import op
from ....graph.casts import cast, in_float32
from ....graph.dims import Dim
from ....graph.indexing import positions, scalar, slice_axis
from ....graph.program import Value
from ..files import element_type
from .interpolation import real
from .operands import Ints, axis_of, move_axis, pick, single, sizes, stack, unsqueeze
from .table import converts


def _transform(x: Value, length: Dim, inverse: int, onesided: int) -> Value:
    """The DFT along the last axis but one. The last holds a real part, and perhaps an imaginary."""
    require(x.shape[-1] in (1, 2), f"{x} is neither real nor complex")
    half = dims.normal(length // 2 + 1)
    reads, writes = (half if onesided and flag else length for flag in (inverse, not inverse))
    reads = dims.minimum(reads, x.shape[-2])
    source = unsqueeze(positions(reads), 1)
    turns = cast(source * positions(writes) % scalar(dims.maximum(length, 1)), "float64")
    angles = turns / real(length) * (2 * math.pi if inverse else -2 * math.pi)
    gain = 1 / real(length) if inverse else real(1)
    if inverse and onesided:  # each frequency also stands for its mirror image, if it has one
        gain = op.where((source > 0) & (source * 2 < scalar(length)), gain * 2, gain)
    cos, sin = (cast(wave(angles) * gain, x.dtype) for wave in (op.cos, op.sin))
    a, *b = (pick(slice_axis(x, -2, 0, reads), -1, part) for part in range(x.shape[-1]))
    parts = [a @ cos - b[0] @ sin, a @ sin + b[0] @ cos] if b else [a @ cos, a @ sin]
    return stack(parts[:1] if inverse and onesided else parts, -1)


@converts("DFT")
@in_float32
def _dft(
    x: Value, length: Value | None = None, axis: Ints | None = None, *, inverse: int, onesided: int
) -> Value:
    axis = axis_of(-2 if axis is None else axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the parts of a complex number")
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (count,) = [natural] if length is None else sizes(length)
    return move_axis(_transform(move_axis(x, axis, -2), count, inverse, onesided), -2, axis)


@converts("STFT")
@in_float32
def _stft(
    x: Value, hop: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    x = unsqueeze(x, 2) if x.rank == 2 else x  # PyTorch writes a real signal so
    natural = x.shape[1] if window is None else window.shape[0]
    (width,) = [natural] if length is None or window is not None else sizes(length)
    hop = op.maximum(cast(single(hop), "int64"), 1)
    (count,) = sizes(scalar(x.shape[1] - width) // hop + 1)
    frames = op.take(x, unsqueeze(positions(count) * hop, 1) + positions(width), axis=1)
    frames = frames if window is None else frames * unsqueeze(window, 1)
    return _transform(frames, width, 0, onesided)


@converts("MelWeightMatrix")
def _mel_weight_matrix(bands: Value, length: Value, *hertz: Value, output_datatype: int) -> Value:
    (count,), (size,) = sizes(bands), sizes(length)
    rate, *edges = (cast(single(x), "float64") for x in hertz)
    low, high = (op.log(edge / 700 + 1) for edge in edges)
    mels = cast(positions(count + 2), "float64") * ((high - low) / real(count + 2)) + low
    bins = op.floor((op.exp(mels) - 1) * 700 * real(size + 1) / rate)
    left, centre, right = (slice_axis(bins, 0, start, count) for start in range(3))
    row = unsqueeze(cast(positions(size // 2 + 1), "float64"), 1)
    slope = op.where(row < centre, (row - left) / (centre - left), (right - row) / (right - centre))
    triangles = op.where(op.equal(row, centre), 1, op.maximum(slope, 0))
    return cast(triangles, element_type(output_datatype, "the result"))
