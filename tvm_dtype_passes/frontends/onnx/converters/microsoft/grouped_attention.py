"""GroupQueryAttention: rotary positions, a cache, and attention whose heads share their keys."""

from typing import Any, NamedTuple

from ..... import dtypes
from .....errors import Error, require
from .....graph import dims, indexing
from .....graph.builder import constant, op, require_at_most
from .....graph.casts import cast
from .....graph.dims import Dim
from .....graph.indexing import along, broadcast, permute, positions, reshape, scalar, with_shape
from .....graph.program import Value
from ..operands import concat, flat, pick, sizes, static, unsqueeze, wide
from ..table import in_microsoft
from .layers import normalized, rotary_embedding
from .multi_head import in_heads, split_last


class _Cache(NamedTuple):
    """Which tokens the rows of a cache hold. Each value has a row for each sequence of the batch.

    before, after: how many tokens the sequence has had, without and with the new ones.
    window: if not 0, a full cache evicts all but this many, and its length stays.
    """

    before: Value
    after: Value
    past_rows: Dim
    present_rows: Dim
    window: int

    def evicted(self, tokens: Value) -> Value:
        if not self.window:
            return tokens * 0
        step = scalar(dims.maximum(self.past_rows - self.window + 1, 1))
        return (op.maximum(tokens - scalar(self.past_rows), 0) + step - 1) // step * step

    def key_positions(self, queries: Value) -> Value:
        """Find the tokens of the past rows and then the new ones, with -1 for an empty row."""
        past = self.evicted(self.before) + positions(self.past_rows)
        return concat([op.where(past < self.before, past, -1), queries], 1)

    def present(self, joined: Value) -> Value:
        """The past rows that are in use, then the new ones, and then zeros."""
        batch, heads, rows, size = joined.shape
        tokens = self.evicted(self.after) + positions(self.present_rows)
        new = tokens - self.before + scalar(self.past_rows)
        old = tokens - self.evicted(self.before)
        sources = unsqueeze(op.where(tokens < self.before, old, new), 1)
        starts = reshape(positions(batch * heads) * scalar(rows), (batch, heads, 1))
        table = reshape(joined, (batch * heads * rows, size))
        found = op.take(table, starts + op.minimum(sources, scalar(rows - 1)), axis=0)
        return op.where(unsqueeze(sources < scalar(rows), 3), found, 0)


@in_microsoft("GroupQueryAttention")
def _group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
) -> tuple[Value, ...]:
    require(k_scale is None and v_scale is None, "a quantized cache is not supported")
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0, "the heads do not make groups")
    require((key is None) == (value is None), "keys and values are both packed, or neither is")
    require((past_key is None) == (past_value is None), "a past needs both keys and values")
    require(local_window_size > 0 or not sliding_window_cache, "a sliding cache needs a window")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, length, size = q.shape
    window = local_window_size if sliding_window_cache else 0
    (total,) = sizes(total_length)
    cache = _cache_of(past_key, with_shape(flat(last_positions), (batch,)), length, total, window)
    places = cache.before + positions(length)

    if q_norm_weight is not None:
        q = normalized("rms_norm", q, q_norm_weight, epsilon=qk_norm_epsilon)
    if k_norm_weight is not None:
        k = normalized("rms_norm", k, k_norm_weight, epsilon=qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            raise Error("do_rotary needs cosines and sines")
        at = places if position_ids is None else _given_positions(position_ids, places, total)
        width = 2 * cosines.shape[1]
        how: dict[str, Any] = {"interleaved": rotary_interleaved, "rotary_embedding_dim": width}
        q = rotary_embedding(q, at, cosines, sines, num_heads=num_heads, **how)
        k = rotary_embedding(k, at, cosines, sines, num_heads=kv_num_heads, **how)
    k, v = (_joined(past, cast(new, query.dtype)) for past, new in ((past_key, k), (past_value, v)))

    keys = cache.key_positions(places)
    is_held = (keys >= 0) & (keys < cache.after)
    distances = unsqueeze(places, 2) - unsqueeze(keys, 1)
    is_seen = unsqueeze(is_held, 1) & (distances >= 0) if causal else unsqueeze(is_held, 1)
    is_seen = is_seen & (distances < local_window_size) if local_window_size > 0 else is_seen

    scores = _grouped_product(q * (scale or size**-0.5), permute(wide(k), (0, 1, 3, 2)))
    scores = op.tanh(scores / softcap) * softcap if softcap > 0 else scores
    if attention_bias is not None:
        columns = broadcast(along(op.maximum(keys, 0), (0, 3), 4), scores.shape)
        bias = broadcast(wide(attention_bias), (*scores.shape[:3], attention_bias.shape[3]))
        columns = indexing.from_start(columns, bias.shape[3])
        scores = scores + op.gather_elements(bias, columns, axis=3)
    scores = op.where(unsqueeze(is_seen, 1), scores, dtypes.limits("float32")[0])
    sink = constant([0], scores.dtype) if head_sink is None and smooth_softmax > 0 else head_sink
    values = op.where(along(is_held, (0, 2), 4), wide(v), 0)  # an unused row may hold anything
    y = permute(_grouped_product(_softmax(scores, sink), values), (0, 2, 1, 3))
    y = cast(reshape(y, (batch, length, num_heads * size)), query.dtype)
    return y, cache.present(k), cache.present(v)


def _heads(
    query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> list[Value]:
    """Queries, keys and values, each batch by heads by length by size."""
    require(query.rank == 3, f"{query} must have the rank 3")
    counts = heads, groups, groups
    size = static(query.shape[2], "the hidden size") // (sum(counts) if key is None else heads)
    widths = [count * size for count in counts]
    parts = split_last(query, widths) if key is None or value is None else (query, key, value)
    return [
        in_heads(wide(with_shape(x, (*query.shape[:2], width))), count)
        for x, width, count in zip(parts, widths, counts)
    ]


def _cache_of(past: Value | None, last: Value, length: Dim, total: Dim, window: int) -> _Cache:
    """Count the tokens. A prompt that is padded on the right has fewer than its length."""
    rows = 0 if past is None else past.shape[2]
    require_at_most(length, total, "{} new tokens are more than the total of {}", length, total)
    require_at_most(window, rows, "a cache of {} rows cannot hold its window", rows)
    present_rows = rows if window else dims.maximum(total, rows)
    # `from_start` refuses a count of tokens that the cache has no rows for.
    after = indexing.from_start(cast(unsqueeze(last, 1), "int64"), total) + 1
    before = op.maximum(after - scalar(length), 0)
    before = before if window else indexing.from_start(before, rows + 1)
    return _Cache(before, after, rows, present_rows, window)


def _given_positions(given: Value, places: Value, total: Dim) -> Value:
    """Read the given positions. Of a first prompt's, ONNX Runtime reads only the first."""
    length = places.shape[1]
    is_first = op.equal(scalar(length), scalar(total))
    counted = pick(flat(given), 0, 0) + positions(length)
    return op.where(is_first, counted, with_shape(given, places.shape))


def _joined(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    return concat([with_shape(past, (*new.shape[:2], past.shape[2], new.shape[3])), new], 2)


def _grouped_product(a: Value, shared: Value) -> Value:
    """Multiply, where each matrix of `shared` serves several heads of `a`."""
    (batch, heads, rows, depth), groups = a.shape, shared.shape[1]
    product = reshape(a, (batch, groups, heads // groups, rows, depth)) @ unsqueeze(shared, 2)
    return reshape(product, (batch, heads, rows, shared.shape[3]))


def _softmax(scores: Value, sink: Value | None) -> Value:
    """Take a softmax. A head's sink is one more score, whose share goes to no value."""
    if sink is None:
        return op.softmax(scores, axis=3)
    sinks = broadcast(along(wide(sink), [1], 4), (*scores.shape[:3], 1))
    shares = op.softmax(concat([scores, sinks], 3), axis=3)
    return indexing.slice_axis(shares, 3, 0, scores.shape[3])
