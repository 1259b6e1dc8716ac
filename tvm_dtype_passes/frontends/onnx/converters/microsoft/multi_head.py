"""Attention, with or without the projection that comes before it."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from ..... import dtypes
from .....dtypes import accumulator
from .....errors import require
from .....graph import dims
from .....graph.builder import constant, op, require_broadcasts, require_equal
from .....graph.casts import cast
from .....graph.dims import Dim
from .....graph.indexing import permute, positions, reshape, scalar, slice_axis, with_shape
from .....graph.program import Value
from ..operands import concat, pick, stack, static, unsqueeze, wide
from ..table import in_microsoft
from .fused_products import biased, integer_product

_MASKED = -10000.0


@in_microsoft("Attention")
def _attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Value | None, ...]:
    projected = biased(op.matmul(x, weights, dtype=accumulator(x.dtype)), bias)
    settings = mask, attention_bias, unidirectional, scale, mask_filter_value
    return _of_projected(projected, past, num_heads, qkv_hidden_sizes, x.dtype, *settings)


@in_microsoft("QAttention")
def _quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Value | None, ...]:
    parameters = wide(x_scale), weight_scale, x_zero_point, weight_zero_point, bias
    settings = mask, None, unidirectional, scale, mask_filter_value
    projected = integer_product(x, weights, *parameters)
    return _of_projected(projected, past, num_heads, (), bias.dtype, *settings)


@in_microsoft("MultiHeadAttention")
def _multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASKED,
) -> tuple[Value, ...]:
    # Keys and values of the rank 4 come from a cache, and are in heads already.
    ranks = query.rank, key.rank, value.rank
    require(ranks in ((3, 3, 3), (3, 4, 4)), f"operands of the ranks {ranks} are not supported")
    require((past_key is None) == (past_value is None), "a past needs both keys and values")
    require(key.rank == 3 or past_key is None, "keys that are in heads cannot have a past")
    parts = [wide(x) for x in (query, key, value)]
    if bias is not None:
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
        biases = split_last(bias, widths)
        parts = [biased(x, b) if x.rank == 3 else x for x, b in zip(parts, biases)]
    q, k, v = (in_heads(x, num_heads) if x.rank == 3 else x for x in parts)
    settings = mask, attention_bias, unidirectional, scale, mask_filter_value
    results = _attend(q, k, v, (past_key, past_value), *settings)
    return tuple(cast(result, query.dtype) for result in results)


def split_last(x: Value, widths: Sequence[Dim]) -> list[Value]:
    x = with_shape(x, (*x.shape[:-1], dims.normal(sum(widths))))
    starts = itertools.accumulate(widths, initial=0)
    return [slice_axis(x, -1, start, width) for start, width in zip(starts, widths)]


def in_heads(x: Value, heads: int) -> Value:
    width = static(x.shape[2], "the hidden size")
    require(heads > 0 and width % heads == 0, f"a width of {width} does not make {heads} heads")
    return permute(reshape(x, (*x.shape[:2], heads, width // heads)), (0, 2, 1, 3))


def _of_projected(
    x: Value, past: Value | None, heads: int, widths: Sequence[int], dtype: str, *settings: Any
) -> tuple[Value | None, ...]:
    """Attend, with queries, keys and values side by side. Only equal widths make a present."""
    require(x.rank == 3 and len(widths) in (0, 3), "the op needs a rank of 3, and three widths")
    q, k, v = (in_heads(part, heads) for part in split_last(x, widths or [x.shape[2] // 3] * 3))
    require(past is None or past.shape[:1] == (2,), f"{past} does not hold keys and values")
    pasts = [None if past is None else pick(past, 0, half) for half in (0, 1)]
    y, k, v = _attend(q, k, v, pasts, *settings)
    return cast(y, dtype), cast(stack([k, v], 0), dtype) if k.shape == v.shape else None


def _attend(
    q: Value,
    k: Value,
    v: Value,
    pasts: Sequence[Value | None],
    mask: Value | None,
    bias: Value | None,
    is_causal: int,
    scale: float,
    masked: float,
) -> tuple[Value, Value, Value]:
    """The result, and all the keys and values. Each operand is batch by heads by length by size."""
    (batch, heads, length, size), new = q.shape, k.shape[2]
    k, v = with_shape(k, (batch, heads, new, size)), with_shape(v, (batch, heads, new, v.shape[3]))
    k, v = (x if past is None else concat([wide(past), x], 2) for past, x in zip(pasts, (k, v)))
    total = k.shape[2]
    scores = (q * (scale or static(size, "a head's size") ** -0.5)) @ permute(k, (0, 1, 3, 2))
    if bias is not None:
        require_broadcasts(bias.shape, scores.shape)
        scores = scores + wide(bias)
    if mask is not None:
        penalty = constant(masked, scores.dtype)
        scores = scores + op.where(_is_seen(mask, batch, length, total), 0, penalty)
    if is_causal and length != 1:
        require_equal(new, length, "unidirectional needs as many keys as its {} queries", length)
        is_ahead = positions(total) > unsqueeze(positions(length) + scalar(total - new), 1)
        scores = op.where(is_ahead, dtypes.limits("float32")[0], scores)
    y = permute(op.softmax(scores, axis=3) @ v, (0, 2, 1, 3))
    return reshape(y, (batch, length, heads * v.shape[3])), k, v


def _is_seen(mask: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """Read a mask: a flag for each key or pair, or each sequence's end and perhaps its start."""
    require(1 <= mask.rank <= 3, f"a mask of the rank {mask.rank} is not supported")
    if mask.rank == 3:
        return unsqueeze(with_shape(mask, (batch, length, total)), 1) > 0
    if mask.rank == 2:
        return reshape(with_shape(mask, (batch, total)), (batch, 1, 1, total)) > 0
    count = 2 if mask.shape[0] == dims.normal(2 * batch) else 1
    limits = cast(with_shape(mask, (dims.normal(count * batch),)), "int64")
    limits = reshape(limits, (count, batch, 1, 1, 1))
    is_before_end = positions(total) < pick(limits, 0, 0)
    return is_before_end & (positions(total) >= pick(limits, 0, 1)) if count == 2 else is_before_end
