"""Four-bit integers, in pairs within a byte of int8 or uint8. The low nibble comes first."""

from nibble.graph import ops
from nibble.graph.access import beneath_views, inputs_as_viewed, splat
from nibble.graph.mx import repeats_in_blocks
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


def block_quantized(x: Value, axis: int) -> tuple[Value, Value, Value] | None:
    """The uint4 numbers, scales and zero points that `x` is dequantised from, each viewed as `x` is.

    None unless the last two are the same for each 32 elements along `axis`, and the zero points are uint4 too.
    """
    match beneath_views(x):
        case Value(ops.DequantizeLinear(), [codes, _, _]) if _is_uint4(codes):
            codes, scale, zero_point = inputs_as_viewed(x)
            is_small = _is_uint4(zero_point) or splat(zero_point) in range(16)
            if is_small and repeats_in_blocks(scale, axis) and repeats_in_blocks(zero_point, axis):
                return codes, scale, zero_point
    return None


def _is_uint4(x: Value) -> bool:
    return isinstance(beneath_views(x).op, ops.UnpackUint4)
