"""Four-bit integers, in pairs within a byte of int8 or uint8. The low nibble comes first."""

from nibble.graph import ops
from nibble.graph.value import Value, broadcast, literal


def unpack(pairs: Value, axis: int) -> Value:
    """Unpacks two 4-bit integers from each byte, which doubles `axis`. Signed integers keep their sign."""
    before, after = pairs.lens[: axis + 1], pairs.lens[axis + 1 :]
    to_top = literal([4, 0], pairs.type).reshape((2, *(1 for _ in after)))
    on_top = ops.ShiftLeft()(*broadcast(pairs.reshape((*before, 1, *after)), to_top))
    numbers = ops.ShiftRight()(on_top, on_top.filled(4))
    return numbers.reshape(pairs.shape.with_length(axis, 2 * pairs.lens[axis]).lens)


def pack(x: Value, axis: int) -> Value:
    """Packs two 4-bit integers into each byte, which halves `axis`. A number that does not fit saturates."""
    held = ops.Clip()(*broadcast(x, *((0, 15) if x.type.is_unsigned else (-8, 7))))
    low, high = (ops.Step((axis,), (2,))(held.slice(axis, first, x.lens[axis])) for first in (0, 1))
    return high * 16 + ops.BitwiseAnd()(low, low.filled(15))
