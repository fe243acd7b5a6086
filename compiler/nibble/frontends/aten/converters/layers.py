"""Products, convolutions, pooling, norms and attention."""

from functools import partial
from math import prod
from typing import Any

from nibble.builders import normalization
from nibble.builders.arguments import Ints, require
from nibble.builders.attention import attend
from nibble.builders.basic import full, where
from nibble.builders.convolution import ConvWindow, conv, conv_transpose
from nibble.builders.masks import additive_mask, fully_masked, key_positions, query_positions, window_mask
from nibble.builders.products import matmul
from nibble.frontends.aten.attention import ATTENTION
from nibble.frontends.aten.converters.pointwise import operands
from nibble.frontends.aten.converters.registry import Axes, aligned, aten, cast, converts
from nibble.frontends.aten.sizes import FloatInput
from nibble.graph import ElementType, Shape, Value, ops
from nibble_runtime.sizes import Size, is_fixed


@converts(aten.mm.default)
def mm(out: Shape, a: Value, b: Value) -> Value:
    return matmul(a, b)


@converts(aten.bmm.default)
def bmm(out: Shape, a: Value, b: Value) -> Value:
    """A batched product. It restores the batch axes that `torch.matmul` flattened, so that attention is matched."""
    x, y = (operand.inputs[0] if isinstance(operand.op, ops.Reshape) else operand for operand in (a, b))
    was_flattened = x.lens[:-2] == y.lens[:-2] and (x.lens[-2:], y.lens[-2:]) == (a.lens[1:], b.lens[1:])
    return matmul(x, y).reshape(out.lens) if was_flattened else matmul(a, b)


@converts(aten.addmm.default)
def addmm(out: Shape, bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    if alpha == beta == 1:
        return matmul(a, b) + bias
    product, gain, bias, weight = operands(out, matmul(a, b), alpha, bias, beta)
    return product * gain + bias * weight if beta else product * gain


def _each(sizes: Axes, rank: int) -> Ints:
    """A size for each spatial axis. One size may stand for all."""
    return tuple(sizes) * (rank // len(sizes))


@converts(aten.convolution)
def convolve(
    out: Shape,
    x: Value,
    filters: Value,
    bias: Value | None,
    stride: Axes,
    padding: Axes,
    dilation: Axes,
    transposed: bool,
    output_padding: Axes,
    groups: int,
) -> Value:
    require(x.type.is_float, "only floats are convolved")
    each = partial(_each, rank=x.rank - 2)
    build = partial(conv_transpose, output_padding=each(output_padding)) if transposed else conv
    window = ConvWindow(dilations=each(dilation), group=groups, pads=each(padding) * 2, strides=each(stride))
    return build(x, filters, bias, window=window)


def _pooled(rank: int, out: Shape, x: Value, op: ops.Pooling, window: Axes, stride: Axes, padding: Axes) -> Value:
    """Applies the pooling `op` to `x`, whose batch axis is optional."""
    op = op.replace(lengths=_each(window, rank), stride=_each(stride or window, rank), padding=_each(padding, rank))
    y = op(x.reshape((-1, *x.lens[-rank - 1 :])))
    return y.reshape(y.lens[-out.rank :])


def max_pool(
    rank: int,
    out: Shape,
    x: Value,
    window: Axes,
    stride: Axes = (),
    padding: Axes = (0,),
    dilation: Axes = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    op = ops.Pooling(ops.PoolingMode.max, dilations=_each(dilation, rank), ceil_mode=ceil_mode)
    return [_pooled(rank, out, x, op, window, stride, padding)]


def average_pool(
    rank: int,
    out: Shape,
    x: Value,
    window: Axes,
    stride: Axes = (),
    padding: Axes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    op = ops.Pooling(dilations=(1,) * rank, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    return _pooled(rank, out, x, op, window, stride, padding)


converts(aten.max_pool2d_with_indices)(partial(max_pool, 2))
converts(aten.max_pool3d_with_indices)(partial(max_pool, 3))
converts(aten.avg_pool2d)(partial(average_pool, 2))
converts(aten.avg_pool3d)(partial(average_pool, 3))


def _affine(gain: Value | None, shift: Value | None, lens: Axes, type: ElementType) -> tuple[Value, Value]:
    return gain or full(lens, 1, type), shift or full(lens, 0, type)


@converts(aten.native_layer_norm)
def layer_norm(out: Shape, x: Value, lens: Axes, gain: Value | None, shift: Value | None, eps: float) -> list[Value]:
    return [normalization.layer_norm(x, *_affine(gain, shift, lens, x.type), axis=-len(lens), epsilon=eps)]


@converts(aten.native_group_norm)
def group_norm(
    out: Shape, x: Value, gain: Value | None, shift: Value | None, n: int, c: int, size: int, groups: int, eps: float
) -> list[Value]:
    return [normalization.group_norm(x, *_affine(gain, shift, [c], x.type), groups=groups, epsilon=eps)]


@converts(aten._native_batch_norm_legit_no_training)
def batch_norm(
    out: Shape, x: Value, gain: Value | None, shift: Value | None, mean: Value, var: Value, momentum: float, eps: float
) -> list[Value]:
    return [normalization.batch_norm(x, *_affine(gain, shift, mean.lens, x.type), mean, var, epsilon=eps)]


@converts(ATTENTION)
def attention(
    out: Shape,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: Any = None,
    shares_heads: bool = False,
) -> Value:
    """Scaled dot-product attention, in which a fully masked query gives zeros."""
    batch = out.lens[:-3]
    # Tracing does not compare these lengths, so each tensor of a cache may have symbols of its own.
    outer = (*batch, *k.lens[-3:-2]) if shares_heads else out.lens[:-2]
    k = aligned(k, (*outer, k.lens[-2], q.lens[-1]))
    v = aligned(v, (*outer, k.lens[-2], v.lens[-1]))
    mask = mask and aligned(mask, (*out.lens[:-1], k.lens[-2]))

    def in_heads(x: Value) -> Value:
        """`x` as `[batch, heads, rows, columns]`."""
        lens = (1, 1, *x.lens)[-3:]
        return x.broadcast_to(batch + lens).reshape((prod(batch), *lens))

    bias = mask and in_heads(additive_mask(mask))
    if is_causal:
        bias = window_mask(query_positions(q.lens[-2]), key_positions(k.lens[-2]), bias)
    if isinstance(scale, Size | FloatInput) or (scale is None and not is_fixed(q.lens[-1])):
        wide = q.type.accumulator
        scale = ops.Rsqrt()(cast(q.lens[-1], wide)) if scale is None else cast(scale, wide)
    y = attend(in_heads(q), in_heads(k), in_heads(v), bias, scale=scale).output
    if mask and bias:
        y = where(fully_masked(bias), 0, y)
    return y.reshape(y.lens[-out.rank :] if out.rank < 4 else batch + y.lens[1:])
