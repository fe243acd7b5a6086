"""Turns numbers into the entries that `SortRuns` takes: integers whose order is that of a stable sort.

An entry is a key and then a position, in one word if they fit and otherwise in two. The position is the lower half of
the last word, and is never all ones.
"""

from nibble.builders.basic import along, less, stack, where
from nibble.graph import ElementType, Value, ops
from nibble_runtime.sizes import proved

_SIGNED = {1: ElementType.I8, 2: ElementType.I16, 4: ElementType.I32, 8: ElementType.I64}


def sort_entries(x: Value, descending: bool = False) -> Value:
    """The entries that sort the last axis of `x`. Their words lie along a new last axis."""
    key, length = _key(x), x.lens[-1]
    key = ops.BitwiseXor()(key, key.filled(-1)) if descending else key
    positions = along(ops.Iota(0, length)(), -1, x.rank).broadcast_to(x.lens)
    if key.type.size == 8:
        return stack([key, positions], -1)
    word = ElementType.I32 if key.type.size <= 2 and proved(length < 1 << 16) else ElementType.I64
    upper = key.convert(word) * (1 << 4 * word.size)
    return stack([ops.BitwiseOr()(upper, positions.convert(word))], -1)


def entry_positions(entries: Value) -> Value:
    """Where each of `entries` stood before it was sorted."""
    words = entries.lens[-1]
    last = entries.slice(-1, words - 1, words).reshape(entries.lens[:-1])
    return ops.BitwiseAnd()(last, last.filled((1 << 4 * last.type.size) - 1)).convert(ElementType.I64)


def _key(x: Value) -> Value:
    """Signed integers in the order of `x`. The two zeros are equal, and so are all NaNs, which are the largest."""
    if x.type.size == 1:
        x = x.convert(ElementType.BF16 if x.type.is_float else ElementType.I16)
    signed = _SIGNED[x.type.size]
    bits = x if x.type is signed else ops.BitCast(signed)(x)
    lowest, highest = signed.limits
    if not x.type.is_float:
        return ops.BitwiseXor()(bits, bits.filled(lowest)) if x.type.is_unsigned else bits
    magnitude = ops.BitwiseAnd()(bits, bits.filled(highest))
    infinity = ops.BitCast(signed)(x.filled(float("inf")))
    return where(less(infinity, magnitude), highest, where(less(bits, 0), -magnitude, magnitude))
