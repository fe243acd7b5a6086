"""Rotary position embeddings (RoPE)."""

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import along, at_least_f32, concat, take, unsqueeze
from nibble.graph import Value, ops
from nibble.graph.value import literal


def apply_rotary(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotates the first pairs of each head of `x`, by angles whose `cos` and `sin` are `[batch, sequence, pairs]`.

    A pair is two neighbours if `interleaved`. Otherwise all the first members come before all the second ones.
    """
    pairs, size = cos.lens[-1], x.lens[3]
    require(2 * pairs <= size, f"{pairs} angles are too many for a head of size {size}")
    member = 4 if interleaved else 3
    paired = at_least_f32(x.slice(3, 0, 2 * pairs)).reshape(x.lens[:3] + ((pairs, 2) if interleaved else (2, pairs)))
    cos, sin = (unsqueeze(table.convert(paired.type), 1, member) for table in (cos, sin))
    signs = along(literal([-1, 1], paired.type), member, 5)
    rotated = paired * cos + ops.Reverse((member,))(paired) * (sin * signs)
    rotated = rotated.reshape((*x.lens[:3], 2 * pairs)).convert(x.type)
    return concat([rotated, x.slice(3, 2 * pairs, size)], 3) if 2 * pairs < size else rotated


def cos_sin_at(cos_cache: Value, sin_cache: Value, position_ids: Value) -> tuple[Value, Value]:
    """The rows of two `[positions, pairs]` tables at `position_ids`, as `apply_rotary` takes them."""
    require_lens("cos_cache", cos_cache, ("positions", "pairs"))
    require_lens("sin_cache", sin_cache, cos_cache.lens)
    return take(cos_cache, position_ids), take(sin_cache, position_ids)
