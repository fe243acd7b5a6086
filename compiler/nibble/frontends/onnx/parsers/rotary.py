"""Rotary position embeddings: the standard's operator, and ONNX Runtime's."""

from typing import Literal

from nibble.builders.basic import along, at_least_f32, concat, flattened, iota, take, unsqueeze
from nibble.frontends.onnx.parser import parses, require
from nibble.frontends.onnx.parsers.fused_layers import parses_contrib
from nibble.frontends.onnx.parsers.heads import merge_heads, split_heads
from nibble.frontends.onnx.parsers.lengths import require_lens
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the first pairs of each head of `x`, by angles that are `[batch, sequence, pairs]`.

    A pair is two neighbours if `interleaved`. Otherwise all the first members come before all the second ones.
    """
    pairs, size = cos.lens[-1], x.lens[3]
    require(2 * pairs <= size, f"{pairs} angles are too many for a head of size {size}")
    member = 4 if interleaved else 3
    paired = at_least_f32(x.slice(3, 0, 2 * pairs)).reshape(x.lens[:3] + ((pairs, 2) if interleaved else (2, pairs)))
    cos, sin = (unsqueeze(table.convert(paired.type), 1, member) for table in (cos, sin))
    signs = along(literal([-1, 1], paired.type), member, 5)
    turned = paired * cos + ops.Reverse((member,))(paired) * (sin * signs)
    turned = turned.reshape((*x.lens[:3], 2 * pairs)).convert(x.type)
    return concat([turned, x.slice(3, 2 * pairs, size)], 3) if 2 * pairs < size else turned


def look_up(cos_cache: Value, sin_cache: Value, places: Value) -> tuple[Value, Value]:
    require_lens("cos_cache", cos_cache, ("positions", "pairs"))
    require_lens("sin_cache", sin_cache, cos_cache.lens)
    return take(cos_cache, places), take(sin_cache, places)


def _in_heads(x: Value, heads: int) -> Value:
    require_lens("the input", x, ("batch", "sequence", "hidden"), ("batch", "heads", "sequence", "head size"))
    return split_heads(x, heads) if x.rank == 3 else x


@parses("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _in_heads(x, num_heads)
    batch, _, length, size = heads.lens
    width = rotary_embedding_dim or size
    require(width % 2 == 0, f"an odd number of elements, {width}, cannot be turned in pairs")
    require_lens("position_ids", position_ids, (batch, length), (1, length))
    cos, sin = look_up(cos_cache, sin_cache, position_ids) if position_ids else (cos_cache, sin_cache)
    for table in (cos, sin):
        require_lens("the angles of the positions", table, (batch, length, width // 2), (1, length, width // 2))
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.rank == 3 else y


@parses_contrib("RotaryEmbedding")
def contrib_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A single position is that of the first token. Without `rotary_embedding_dim`, the caches give the head size."""
    require(scale == 1, f"scale={scale:g} is not supported; it must be 1")
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    require_lens("cos_cache", cos_cache, ("positions", "pairs"))
    heads = num_heads or x.lens[-1] // (2 * cos_cache.lens[1])
    if position_ids.lens in ((), (1,)):
        position_ids = unsqueeze(iota(x.lens[-2]) + flattened(position_ids).convert(ElementType.I64), 0)
    if 0 < rotary_embedding_dim < 2 * cos_cache.lens[1]:
        cos_cache, sin_cache = (cache.slice(1, 0, rotary_embedding_dim // 2) for cache in (cos_cache, sin_cache))
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
