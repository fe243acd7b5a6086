"""Pads a convolution's channels to whole chunks of 16 bytes, in which a GPU can copy its patches asynchronously."""

from math import prod

from nibble.graph import Module, Value, ops, reference
from nibble.graph.value import literal
from nibble.passes.layout import VECTOR, is_narrow, to_first, to_last
from nibble.passes.pack_weights import is_constant
from nibble.passes.rewriting import rewrite
from nibble_runtime.sizes import hint

LEAST_WORK = 1 << 27
"""The fewest multiply-adds for which the faster product pays for the copy's launch."""


def align_channels(module: Module) -> Module:
    """Adds a launch that copies the input of each 16-bit convolution whose channels are not a multiple of 8."""
    return rewrite(module, _align)


def _align(value: Value) -> Value | None:
    match value:
        case Value(ops.Convolution(group=1) as op, [x, filters]) if x.type.size == 2 and is_constant(filters):
            pays = hint(value.shape.elements) * prod(filters.lens[1:]) >= LEAST_WORK
            if x.lens[1] % VECTOR and pays and not is_narrow(op, filters):
                if x.lens[1] < VECTOR:
                    op, x, filters = _with_taps_as_channels(op, x, filters)
                image, [weights] = _padded(x), reference.evaluate([to_first(_padded(filters))])
                return op(to_first(ops.Layout(tuple(range(x.rank)))(image)), literal(weights, filters.type))
    return None


def _padded(x: Value) -> Value:
    return to_last(x).pad_end(x.rank - 1, -x.lens[1] % VECTOR)


def _with_taps_as_channels(op: ops.Convolution, x: Value, filters: Value) -> tuple[ops.Convolution, Value, Value]:
    """Makes channels of a window's taps along the last axis, so that an RGB image is not mostly padding."""
    ones, spatial = (1,) * (x.rank - 3), x.rank - 2
    own = tuple(n if (place + 1) % spatial == 0 else 0 for place, n in enumerate(op.padding))
    others = tuple(n if (place + 1) % spatial else 0 for place, n in enumerate(op.padding))
    windows = ops.Windows((*ones, filters.lens[-1]), (*ones, op.stride[-1]), (*ones, op.dilation[-1]))
    taps = to_last(windows(ops.spatial_pad(own)(x)))
    rest = op.replace(padding=others, stride=(*op.stride[:-1], 1), dilation=(*op.dilation[:-1], 1))
    depth = filters.lens[-1] * filters.lens[1]
    weights = to_last(filters).reshape((filters.lens[0], *filters.lens[2:-1], 1, depth))
    return rest, to_first(taps.reshape((*taps.lens[: x.rank - 1], depth))), to_first(weights)
