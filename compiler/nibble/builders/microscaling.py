"""MX fake quantisation whose treatment of NaN and infinity depends on what reads it.

Most operators see those pass through element by element. A matrix product sees the whole MX block as NaN, which is
what the scaled matrix instructions compute, and so lets it use them.
"""

from dataclasses import dataclass, field
from functools import reduce

from nibble.graph import ElementType, Value, mx
from nibble.graph.access import beneath_views
from nibble.graph.module import in_order, with_inputs


@dataclass(frozen=True, eq=False, repr=False)
class _RoundTrip(Value):
    """The elementwise form, which carries the blockwise one."""

    blockwise: Value = field(kw_only=True)


def mx_round_trip(x: Value, axis: int, element: ElementType) -> Value:
    """`x` quantised in MX blocks along `axis`, and dequantised again."""
    y = mx.fake_quantize_finite(x, axis, element)
    return _RoundTrip(y.op, y.inputs, y.shape, blockwise=mx.fake_quantize(x, axis, element))


def product_operand(x: Value) -> Value:
    """`x` as a matrix product reads it."""
    if not isinstance(source := beneath_views(x), _RoundTrip):
        return x
    views = list(in_order([x], stop=lambda value: value is source))[1:]
    return reduce(lambda value, view: with_inputs(view, [value]), views, source.blockwise)
