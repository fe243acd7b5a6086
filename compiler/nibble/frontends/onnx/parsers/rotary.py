"""Rotary position embeddings: the standard's operator, and ONNX Runtime's."""

from dataclasses import dataclass, replace
from typing import Literal

from nibble.builders.arguments import AttributeGroup, require, require_lens
from nibble.builders.attention import apply_rotary, cos_sin_at, merge_heads, split_heads
from nibble.builders.basic import flattened, iota, unsqueeze
from nibble.frontends.onnx.parser import parses, parses_contrib
from nibble.graph import ElementType, Value


@dataclass(frozen=True, kw_only=True)
class RotaryAttributes(AttributeGroup):
    interleaved: bool = False
    num_heads: int = 0
    rotary_embedding_dim: int = 0


def _in_heads(x: Value, heads: int) -> Value:
    require_lens("the input", x, ("batch", "sequence", "hidden"), ("batch", "heads", "sequence", "head size"))
    return split_heads(x, heads) if x.rank == 3 else x


@parses("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value, cos_cache: Value, sin_cache: Value, position_ids: Value | None = None, *, given: RotaryAttributes
) -> Value:
    heads = _in_heads(x, given.num_heads)
    batch, _, length, size = heads.lens
    width = given.rotary_embedding_dim or size
    require(width % 2 == 0, f"an odd number of elements, {width}, cannot be turned in pairs")
    require_lens("position_ids", position_ids, (batch, length), (1, length))
    cos, sin = cos_sin_at(cos_cache, sin_cache, position_ids) if position_ids else (cos_cache, sin_cache)
    for table in (cos, sin):
        require_lens("the angles of the positions", table, (batch, length, width // 2), (1, length, width // 2))
    y = apply_rotary(heads, cos, sin, interleaved=given.interleaved)
    return merge_heads(y) if x.rank == 3 else y


@parses_contrib("RotaryEmbedding")
def contrib_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    given: RotaryAttributes,
    is_packed_batching: Literal[0] = 0,
    scale: float = 1.0,
) -> Value:
    """RoPE in which a lone position is the first token's. Without `rotary_embedding_dim`, the caches give the size."""
    require(scale == 1, f"scale={scale:g} is not supported; it must be 1")
    require(given.num_heads or not given.rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    require_lens("cos_cache", cos_cache, ("positions", "pairs"))
    heads = given.num_heads or x.lens[-1] // (2 * cos_cache.lens[1])
    if position_ids.lens in ((), (1,)):
        position_ids = unsqueeze(iota(x.lens[-2]) + flattened(position_ids).convert(ElementType.I64), 0)
    if 0 < given.rotary_embedding_dim < 2 * cos_cache.lens[1]:
        cos_cache, sin_cache = (cache.slice(1, 0, given.rotary_embedding_dim // 2) for cache in (cos_cache, sin_cache))
    return rotary_embedding(x, cos_cache, sin_cache, position_ids, given=replace(given, num_heads=heads))
