"""Passes under the names that MIGraphX has for them, made of Nibble's own rules. No compilation runs these."""

from collections.abc import Callable
from operator import add

from nibble.graph import Module, Value, ops
from nibble.passes.constants import propagate_constant
from nibble.passes.decompose import decompose, expand_pooling, expand_reduction, expand_softmax
from nibble.passes.fusion import fuse
from nibble.passes.rewriting import rewrite
from nibble.passes.simplify import simplify_algebra


def drop_identity(value: Value) -> Value | None:
    return value.inputs[0] if isinstance(value.op, ops.Identity) else None


def merge_padding(value: Value) -> Value | None:
    """Folds zero padding into the convolution that follows it."""
    match value:
        case Value(ops.Convolution() as op, [Value(ops.Pad(ops.PadMode.constant, pads, 0), [x]), filters]):
            before, after = pads[: x.rank], pads[x.rank :]
            if type(op) is ops.Convolution and not any(before[:2] + after[:2]):
                return op.replace(padding=tuple(map(add, op.padding, before[2:] + after[2:])))(x, filters)
    return None


def eliminate_common_subexpression(module: Module) -> Module:
    return rewrite(module)


def eliminate_identity(module: Module) -> Module:
    return rewrite(module, drop_identity)


def eliminate_pad(module: Module) -> Module:
    return rewrite(module, merge_padding)


def rewrite_pooling(module: Module) -> Module:
    return rewrite(module, expand_pooling)


def rewrite_reduce(module: Module) -> Module:
    return rewrite(module, expand_softmax, expand_reduction)


def optimize_module(module: Module, fast_math: bool = True) -> Module:
    return propagate_constant(simplify_algebra(module, fast_math))


def optimize(module: Module, fast_math: bool = True) -> Module:
    """What `migraphx-driver --optimize` runs."""
    return eliminate_pad(optimize_module(module, fast_math))


def fuse_everything(module: Module) -> Module:
    """Runs all of fusion, as Nibble forms its kernels in one pass."""
    return fuse(decompose(module))


def already_done(module: Module) -> Module:
    """Does nothing: a graph holds no dead code, control flow, recurrent operators, open lengths or negative axes."""
    return module


MIGRAPHX_PASSES: dict[str, Callable[..., Module]] = {
    "dead_code_elimination": already_done,
    "eliminate_common_subexpression": eliminate_common_subexpression,
    "eliminate_dead_code": already_done,
    "eliminate_identity": eliminate_identity,
    "eliminate_pad": eliminate_pad,
    "fuse_pointwise": fuse_everything,
    "fuse_reduce": fuse_everything,
    "inline_module": already_done,
    "normalize_ops": already_done,
    "optimize_module": optimize_module,
    "rewrite_pooling": rewrite_pooling,
    "rewrite_reduce": rewrite_reduce,
    "rewrite_rnn": already_done,
    "simplify_dyn_ops": already_done,
}
