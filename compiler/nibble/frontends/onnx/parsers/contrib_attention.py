"""ONNX Runtime's Attention, QAttention and MultiHeadAttention, which share masks and past state, and T5's bias."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nibble.builders.arguments import AttributeGroup, Count, Ints, fits, require, require_equal, require_lens
from nibble.builders.attention import attend, merge_heads, split_heads
from nibble.builders.basic import along, concat, either, less, pick, split, stack, unsqueeze
from nibble.builders.limits import check_computed
from nibble.builders.masks import key_positions, mask_out, per_batch, query_positions
from nibble.builders.products import matmul
from nibble.frontends.onnx.parser import parses_contrib
from nibble.frontends.onnx.parsers.attention import check_past
from nibble.frontends.onnx.parsers.integer import matmul_integer_to_float
from nibble.graph import Array, ElementType, Value, ops
from nibble.graph.value import literal
from nibble_runtime.sizes import assume


@dataclass(frozen=True)
class Past:
    """The keys and values of earlier steps. A buffer that is shared with the present is in use only up to `length`."""

    key: Value | None = None
    value: Value | None = None
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes(AttributeGroup):
    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: bool = False


@dataclass(frozen=True)
class Masking:
    mask: Value | None
    bias: Value | None

    def biases(self, lens: Ints, past: int, given: AttentionAttributes) -> tuple[Value | None, Value | None]:
        """What to add to scores of lengths `lens`, when `past` keys come before the first query."""
        batch, heads, queries, keys = lens
        require_lens("attention_bias", self.bias, *((b, h, queries, keys) for b in (batch, 1) for h in (heads, 1)))
        hidden = self.mask and _hidden_keys(self.mask, batch, queries, keys)
        penalties = hidden and mask_out(hidden, penalty=given.mask_filter_value)
        if given.unidirectional and queries != 1:
            later = less(query_positions(queries, past), key_positions(keys))
            penalties = mask_out(later, penalties, ElementType.F32.limits[0])
        return self.bias, penalties


def _hidden_keys(mask: Value, batch: int, queries: int, keys: int) -> Value | None:
    """The keys that `mask` hides.

    A mask of rank 1 holds each sequence's end, and then its start if it is twice as long. The others hold flags.
    """
    require(mask.type.is_integer, f"the mask must hold integers, not {mask.type}")
    if keys not in (0, 1) and mask.lens in ((1, 1), (batch, 1)):
        return None  # ONNX Runtime's placeholder for no mask.
    if fits(mask, (batch, 1, "max", "max")) and mask.lens[2] == mask.lens[3] and assume(mask.lens[3] >= keys):
        return less(mask.slice(2, keys - queries, keys).slice(3, 0, keys), 1)
    require_lens("the mask", mask, (batch,), (2 * batch,), (3 * batch + 2,), (batch, keys), (batch, queries, keys))
    if mask.rank > 1:
        return less(unsqueeze(mask, 1, 2) if mask.rank == 2 else unsqueeze(mask, 1), 1)
    past_end = less(per_batch(mask.slice(0, 0, batch)) - 1, key_positions(keys))
    if mask.lens != (2 * batch,):
        return past_end
    return either(past_end, less(key_positions(keys), per_batch(mask.slice(0, batch, 2 * batch))))


def _attend(
    q: Value, k: Value, v: Value, past: Past, masking: Masking, given: AttentionAttributes
) -> tuple[Value, ...]:
    """The output, the present key and value, and the scores."""
    check_past(past.key, past.value, k, v)
    start, end, queries = 0, k.lens[2], q.lens[2]
    if given.unidirectional and queries != 1:
        require_equal([queries], [end], f"unidirectional needs {queries} new keys, not {end}")
    if past.key and past.value:
        start = past.key.lens[2] if past.length is None else past.length
        end += start
        fit = past.length is None or (assume(start >= 0) and end <= past.key.lens[2])
        require(fit, f"places {start} to {end} lie outside a shared buffer of {past.key.lens[2]}")
        k, v = _written(past.key, k, start), _written(past.value, v, start)
    biases = masking.biases((*q.lens[:3], end), start, given)
    steps = attend(q, k.slice(2, 0, end), v.slice(2, 0, end), *biases, scale=given.scale or None)
    return merge_heads(steps.output), k, v, steps.masked.convert(q.type)


def _written(cache: Value, new: Value, start: int) -> Value:
    return concat([cache.slice(2, 0, start), new, cache.slice(2, start + new.lens[2], cache.lens[2])], 2)


def _self_attention(
    projected: Value, sizes: Ints, past: Value | None, length: int | None, masking: Masking, given: AttentionAttributes
) -> tuple[Value, ...]:
    """Attention on a packed QKV projection. The past and the present stack the keys on the values."""
    width = projected.lens[2]
    sizes = sizes or (width // 3,) * 3
    fit = len(sizes) == 3 and sizes[0] == sizes[1] and min(sizes) > 0 and sum(sizes) == width
    require(fit, f"hidden sizes {list(sizes)} for Q, K and V must fill the weights' {width} columns, and Q's be K's")
    require_lens("past", past, (2, "batch", "heads", "past", "head size"))
    q, k, v = (split_heads(part, given.num_heads) for part in split(projected, 2, sizes))
    state = Past(pick(past, 0, 0), pick(past, 0, 1), length) if past else Past()
    y, k, v, _ = _attend(q, k, v, state, masking, given)
    return (y, stack([k, v])) if k.lens == v.lens else (y,)


def _check_projection(x: Value, weights: Value, bias: Value | None) -> None:
    require_lens("the input", x, ("batch", "sequence", "hidden"))
    require_lens("the weights", weights, (x.lens[2], "Q + K + V"))
    require_lens("the bias", bias, weights.lens[1:])


@parses_contrib("Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Count | None = None,
    *,
    given: AttentionAttributes,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
) -> tuple[Value, ...]:
    _check_projection(x, weights, bias)
    shares = past and past_present_share_buffer
    require(not shares or past_sequence_length is not None, "past_present_share_buffer needs past_sequence_length")
    length = past_sequence_length if shares else None
    projected = matmul(x, weights) + bias if bias else matmul(x, weights)
    return _self_attention(projected, qkv_hidden_sizes, past, length, Masking(mask_index, attention_bias), given)


@parses_contrib("QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    x_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    given: AttentionAttributes,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> tuple[Value, ...]:
    _check_projection(x, weights, bias)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
    return _self_attention(projected, (), past, None, Masking(mask_index, None), given)


@parses_contrib("MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Count | None = None,
    cache_indirection: Value | None = None,
    *,
    given: AttentionAttributes,
) -> tuple[Value, ...]:
    require(cache_indirection is None, "the input cache_indirection, for beam search, is not supported")
    q, k, v = _unpacked(query, key, value, given.num_heads)
    if bias:
        sizes = [given.num_heads * x.lens[3] for x in (q, k, v)]
        require_lens("the bias", bias, (sum(sizes),))
        q_bias, k_bias, v_bias = (split_heads(along(part, 2, 3), given.num_heads) for part in split(bias, 0, sizes))
        is_cached = key and key.rank == 4  # Cached keys and values have had their bias already.
        q, k, v = (q + q_bias, k, v) if is_cached else (q + q_bias, k + k_bias, v + v_bias)
    return _attend(
        q, k, v, Past(past_key, past_value, past_sequence_length), Masking(key_padding_mask, attention_bias), given
    )


def _unpacked(query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """The queries, keys and values in heads, from each of the ways in which MultiHeadAttention takes them."""

    def members(packed: Value) -> list[Value]:
        return [pick(packed, 3, i).transpose((0, 2, 1, 3)) for i in range(packed.lens[3])]

    if key is None:
        require(value is None, "value cannot come without key")
        require_lens("without a key, the query", query, ("batch", "sequence", heads, 3, "head size"))
        return members(query)
    require_lens("the query", query, ("batch", "sequence", "hidden"))
    q = split_heads(query, heads)
    if value is None:
        require_lens("without a value, the key", key, ("batch", "sequence", heads, 2, "head size"))
        return [q, *members(key)]
    for name, x in (("the key", key), ("the value", value)):
        require_lens(name, x, ("batch", "sequence", "hidden"), ("batch", heads, "sequence", "head size"))
    require(key.rank == value.rank, f"the key {list(key.lens)} and the value {list(value.lens)} must share a rank")
    return [q, key, value] if key.rank == 4 else [q, split_heads(key, heads), split_heads(value, heads)]


@parses_contrib("RelativePositionBias")
def relative_position_bias(
    table: Value, query_length: int, key_length: int, *, max_distance: int, is_bidirectional: bool = False
) -> Value:
    """T5's bias `[1, heads, queries, keys]`. The table is `[buckets, heads]`, but is stored column by column."""
    require_lens("the table", table, ("buckets", "heads"))
    require(query_length == key_length >= 0, f"{query_length} queries need as many keys, not {key_length}")
    check_computed(query_length * key_length, "a table of buckets")
    count, heads = table.lens
    ahead = np.arange(key_length) - np.arange(query_length)[:, None]
    if is_bidirectional:
        buckets = _buckets(np.abs(ahead), count // 2, max_distance) + count // 2 * (ahead > 0)
    else:
        buckets = _buckets(np.maximum(-ahead, 0), count, max_distance)
    return unsqueeze(ops.Gather(1)(table.reshape((heads, count)), literal(buckets.astype(np.int32))), 0)


def _buckets(distances: Array, count: int, max_distance: int) -> Array:
    """The bucket of each distance. Half hold one distance each, and the rest widen geometrically to `max_distance`."""
    exact = count // 2
    require(0 < exact < max_distance, f"{count} buckets in one direction do not fit max_distance={max_distance}")
    ratios = np.maximum(distances, exact).astype(np.float32) / exact  # In f32, which settles the buckets' edges.
    far = exact + (np.log(ratios) / np.log(np.float32(max_distance / exact)) * (count - exact)).astype(np.int64)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))
