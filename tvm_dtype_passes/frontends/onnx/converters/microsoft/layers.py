"""Fused activations, norms and embeddings."""

from collections.abc import Callable
from typing import Literal

from .....errors import require
from .....graph.builder import constant, op
from .....graph.casts import cast, in_float32
from .....graph.indexing import broadcast, positions, reshape, slice_axis, with_shape
from .....graph.program import Value
from ..operands import concat, single, stack, static, unsqueeze, wide
from ..table import in_microsoft
from .fused_products import biased

_EPSILON = 1e-12


@in_microsoft("Gelu")
def _gelu(x: Value) -> Value:
    return op.gelu(x)


@in_microsoft("BiasGelu")
@in_float32
def _bias_gelu(x: Value, bias: Value) -> Value:
    return op.gelu(biased(x, bias))


@in_microsoft("FastGelu")
@in_float32
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return op.gelu_tanh(biased(x, bias))


@in_microsoft("QuickGelu")
@in_float32
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return op.silu(x) if alpha == 1 else x * op.sigmoid(x * alpha)


def normalized(name: str, x: Value, *parameters: Value, epsilon: float) -> Value:
    vectors = (with_shape(wide(parameter), x.shape[-1:]) for parameter in parameters)
    last = (x.rank - 1,)
    return getattr(op, name)(x, *vectors, axes=last, along=last, epsilon=epsilon)


@in_microsoft("SkipLayerNormalization")
@in_float32
def _skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Value | None, ...]:
    total = biased(x + skip, bias)
    beta = broadcast(constant(0, x.dtype), gamma.shape) if beta is None else beta
    return normalized("layer_norm", total, gamma, beta, epsilon=epsilon), None, None, total


@in_microsoft("SkipSimplifiedLayerNormalization")
@in_float32
def _skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = _EPSILON
) -> tuple[Value | None, ...]:
    total = biased(x + skip, bias)
    return normalized("rms_norm", total, gamma, epsilon=epsilon), None, None, total


@in_microsoft("EmbedLayerNormalization")
def _embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    # `mask_index_type` says only whether anything uses the second result.
    tables = words, places, segments
    total = _embedded(ids, position_ids, segment_ids, tables, lambda _, rows: wide(rows))
    y = normalized("layer_norm", total, gamma, beta, epsilon=epsilon)
    return cast(y, words.dtype), _lengths(ids, mask), cast(total, words.dtype)


@in_microsoft("QEmbedLayerNormalization")
def _quantized_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *scales_and_zeros: Value,
    epsilon: float = _EPSILON,
) -> tuple[Value, ...]:
    require(len(scales_and_zeros) == 10, "the op needs five scales and five zero points")

    def decoded(position: int, codes: Value) -> Value:
        scale, zero = map(single, scales_and_zeros[position::5])
        return op.dequantize(codes, scale, zero, dtype="float32")

    total = _embedded(ids, None, segment_ids, (words, places, segments), decoded)
    y = normalized("layer_norm", total, decoded(3, gamma), decoded(4, beta), epsilon=epsilon)
    return y, _lengths(ids, mask)


def _embedded(
    ids: Value,
    position_ids: Value | None,
    segment_ids: Value | None,
    tables: tuple[Value, Value, Value | None],
    decoded: Callable[[int, Value], Value],
) -> Value:
    """The sum of each table's rows. `decoded` is told which table they come from."""
    require(ids.rank == 2, f"{ids} is no batch of sequences")
    require((segment_ids is None) == (tables[2] is None), "segments need both ids and a table")
    indices = ids, positions(ids.shape[1]) if position_ids is None else position_ids, segment_ids
    first, *others = (
        decoded(position, op.take(table, at, axis=0))
        for position, (table, at) in enumerate(zip(tables, indices))
        if table is not None
    )
    return sum(others, first)


def _lengths(ids: Value, mask: Value | None) -> Value:
    if mask is None:
        return broadcast(constant(0, "int32"), ids.shape[:1])
    return op.sum(cast(op.equal(with_shape(mask, ids.shape), 1), "int32"), axes=(1,))


@in_microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    require(scale == 1, f"scale={scale} is not supported")
    require(x.rank in (3, 4), f"{x} must have the rank 3 or 4")
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    half = static(cosines.shape[-1], "the width of the cosines")
    heads, length = wide(x), x.shape[-2]
    if x.rank == 3:
        width = static(x.shape[2], "the hidden size")
        size = width // num_heads if rotary_embedding_dim else 2 * half
        heads = reshape(heads, (*x.shape[:2], width // size, size))
    rotated = rotary_embedding_dim or heads.shape[3]
    require(rotated == 2 * half, f"{cosines} does not rotate {rotated} elements of a head")
    if position_ids.rank < 2:  # the position of the first token
        at = unsqueeze(positions(length) + cast(single(position_ids), "int64"), 0)
    else:
        at = with_shape(position_ids, (x.shape[0], length))
    rows = (wide(op.take(table, at, axis=0)) for table in (cosines, sines))
    cos, sin = (unsqueeze(row, 2 if x.rank == 3 else 1) for row in rows)
    second, step = (1, 2) if interleaved else (half, 1)
    real, imaginary = (slice_axis(heads, 3, start, half, step) for start in (0, second))
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    parts = [reshape(stack(parts, 4), (*heads.shape[:3], rotated))] if interleaved else parts
    rest = slice_axis(heads, 3, rotated, heads.shape[3] - rotated)
    return cast(reshape(concat([*parts, rest], 3), x.shape), x.dtype)
