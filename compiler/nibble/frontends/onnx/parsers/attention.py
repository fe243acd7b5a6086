"""The standard's Attention. Microsoft's operator of that name is in `contrib_attention`."""

from math import inf
from typing import Literal

from onnx import TensorProto

from nibble.builders import masks
from nibble.builders.arguments import require, require_lens
from nibble.builders.attention import attend, merge_heads, split_heads
from nibble.builders.basic import concat, less, where
from nibble.builders.masks import key_positions, mask_out, per_batch, query_positions
from nibble.frontends.onnx.parser import parses
from nibble.graph import Value


@parses("Attention", since=23)
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = TensorProto.FLOAT,
) -> tuple[Value, ...]:
    """Attention in which a fully masked query gives zeros. The softmax is in f32, or f64 for f64, whatever is asked."""
    q, k, v = _in_heads("Q", query, q_num_heads), _in_heads("K", key, kv_num_heads), _in_heads("V", value, kv_num_heads)
    check_past(past_key, past_value, k, v)
    require(not (past_key and nonpad_kv_seqlen), "nonpad_kv_seqlen cannot go with past_key")
    require_lens("nonpad_kv_seqlen", nonpad_kv_seqlen, q.lens[:1])
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more")

    first: Value | int = 0
    if past_key and past_value:
        first, k, v = past_key.lens[2], concat([past_key, k], 2), concat([past_value, v], 2)
    keys = key_positions(k.lens[2])
    bias = attn_mask and _additive(attn_mask, k.lens[2])
    if nonpad_kv_seqlen:
        first = per_batch(nonpad_kv_seqlen) - q.lens[2]
        bias = mask_out(less(per_batch(nonpad_kv_seqlen) - 1, keys), bias)
    after = 0 if is_causal else right_window_size
    bias = masks.window_mask(query_positions(q.lens[2], first), keys, bias, before=left_window_size, after=after)

    steps = attend(q, k, v, bias, scale=scale, softcap=softcap)
    y, weights = steps.output, steps.weights
    if bias and (attn_mask or nonpad_kv_seqlen or left_window_size >= 0):
        sees_nothing = masks.fully_masked(bias)
        y, weights = where(sees_nothing, 0, y), where(sees_nothing, 0, weights)
    scores = (steps.scaled, steps.capped, steps.masked, weights)[qk_matmul_output_mode]
    return (merge_heads(y) if query.rank == 3 else y).convert(q.type), k, v, scores.convert(q.type)


def check_past(past_key: Value | None, past_value: Value | None, k: Value, v: Value) -> None:
    require((past_key is None) == (past_value is None), "past_key and past_value must come together")
    if past_key:
        require_lens("past_key", past_key, (*k.lens[:2], "past", k.lens[3]))
        require_lens("past_value", past_value, (*past_key.lens[:3], v.lens[3]))


def _in_heads(name: str, x: Value, heads: int) -> Value:
    require_lens(name, x, ("batch", heads or "heads", "sequence", "head size"), ("batch", "sequence", "hidden"))
    require(x.rank == 4 or heads, "inputs of rank 3 need q_num_heads and kv_num_heads")
    return split_heads(x, heads) if x.rank == 3 else x


def _additive(mask: Value, keys: int) -> Value:
    """`attn_mask` as a bias. A mask that is too short masks out the keys past its end."""
    require(mask.rank and mask.lens[-1] <= keys, f"attn_mask {list(mask.lens)} does not fit {keys} keys")
    return masks.additive_mask(mask).pad_end(-1, keys - mask.lens[-1], -inf)
