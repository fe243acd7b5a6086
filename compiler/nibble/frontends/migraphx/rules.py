"""Applies the operators that both the graph and MIGraphX have, by MIGraphX's looser rules."""

from collections.abc import Sequence

from nibble.builders.basic import take
from nibble.builders.folding import Folder
from nibble.frontends.migraphx.tensors import as_scalar, constant, is_scalar, with_rank
from nibble.graph import ElementType, Op, ShapeError, Value, ops
from nibble.graph.value import common_lens


def apply(op: Op, inputs: Sequence[Value], folder: Folder) -> Value:
    """Applies `op`. An input of rank 0 stays so where it can, and is otherwise MIGraphX's scalar."""
    try:
        return _apply(op, inputs, folder)
    except ShapeError:
        if all(x.rank for x in inputs):
            raise
    return _apply(op, list(map(with_rank, inputs)), folder)


def whole_numbers(x: Value, folder: Folder) -> tuple[int, ...]:
    if not x.type.is_integer:
        raise ShapeError(f"lengths, axes and positions must be integers, not {x.type}")
    return tuple(map(int, folder.contents(x).flat))


def _apply(op: Op, inputs: Sequence[Value], folder: Folder) -> Value:
    match op, inputs:
        case ops.Literal(data, type), []:
            return constant(data, type)
        case ops.Identity(), [x, *_]:
            return as_scalar(x) if is_scalar(x) else op(x)
        case ops.Multibroadcast(), [x, _, *_]:
            return ops.Multibroadcast(common_lens(*(other.lens for other in inputs)))(x)
        case ops.Broadcast(), [x, like]:
            return op.replace(out_lens=like.lens)(x)
        case ops.Reshape(), [x, like]:
            return x.reshape(like.lens)
        case ops.Reduce(axes=()), [x, axes]:
            return op.replace(axes=whole_numbers(axes, folder))(x)
        case ops.Slice(), [x, _, *_]:
            return _with_bounds(op, inputs[1:], folder)(x)
        case ops.Pad(pads=pads), [x] if len(pads) == 2 * x.rank and min(pads, default=0) < 0:
            return _cropping(op, x)
        case ops.Gather(axis), [data, indices]:
            x = take(data, indices.reshape(()) if is_scalar(indices) else indices, axis)
            return with_rank(x) if indices.rank else x
        case ops.Squeeze(), [x] if x.rank:
            return with_rank(op(x))
        case ops.Unsqueeze(), [x] if is_scalar(x):
            return ops.Reshape((1,))(x)
        case ops.Unary(), [x] if op.takes is float and x.type.is_integer:
            return op(x.convert(ElementType.F64)).convert(x.type)
        case ops.Elementwise(), [_, *_] if all(map(is_scalar, inputs)):
            return as_scalar(op(*inputs))
    return op(*inputs)


def _with_bounds(op: Op, given: Sequence[Value], folder: Folder) -> Op:
    """The slice `op`, with its unset attributes taken from the inputs after the data."""
    unset = [name for name in ("starts", "ends", "axes") if not op.attributes()[name]]
    if len(unset) != len(given):
        raise ShapeError(f"slice: takes the data and {', '.join(unset) or 'nothing more'}, not {1 + len(given)} inputs")
    return op.replace(**{name: whole_numbers(x, folder) for name, x in zip(unset, given, strict=True)})


def _cropping(pad: ops.Pad, x: Value) -> Value:
    """Applies `pad`, in which a negative count cuts elements off."""
    x = pad.replace(pads=tuple(max(count, 0) for count in pad.pads))(x)
    for axis, (before, after) in enumerate(pad.widths()):
        x = x.slice(axis, max(-before, 0), max(x.lens[axis] + min(after, 0), 0))
    return x
