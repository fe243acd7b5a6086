"""The layers that ONNX Runtime's optimisers fuse, spelt out again. Norms of 16-bit data are taken in f32."""

from dataclasses import dataclass
from typing import Literal

from onnx import TensorProto

from nibble.builders import basic
from nibble.builders.activations import gelu, swish
from nibble.builders.arguments import AttributeGroup, require, require_lens
from nibble.builders.basic import at_least_f32, clamp, equal, full, iota, minimum, move_axis, split, squeeze, take
from nibble.builders.normalization import for_statistics, rms_norm_with_statistics
from nibble.builders.products import matmul
from nibble.builders.reductions import reduce_sum
from nibble.frontends.onnx.parser import Node, parses, parses_contrib
from nibble.frontends.onnx.parsers.normalization import group_normalization, layer_normalization
from nibble.frontends.onnx.parsers.random import dropout
from nibble.frontends.onnx.types import element_type
from nibble.graph import ElementType, Value, ops


def _wide_sum(x: Value, *terms: Value | None) -> Value:
    """`x` plus those of `terms` that are given, in f32 or wider."""
    total = for_statistics(x)
    for term in filter(None, terms):
        require(term.type is x.type, f"cannot add {term.type} to {x.type}")
        total += at_least_f32(term).broadcast_to(x.lens)
    return total


@parses_contrib("Gelu", "BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_wide_sum(x, bias)).convert(x.type)


@parses_contrib("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_wide_sum(x, bias), approximate="tanh").convert(x.type)


@parses_contrib("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@parses_contrib("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    half, odd = divmod(x.lens[-1], 2)
    require(not odd, f"the last axis of {list(x.lens)} must have an even length")
    total = _wide_sum(x, bias)
    return (total.slice(-1, 0, half) * gelu(total.slice(-1, half, 2 * half))).convert(x.type)


@parses_contrib("SwiGLU")
def clamped_swiglu(
    gate: Value,
    up: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: bool = False,
) -> Value:
    """SwiGLU, clamped if `limit` is positive. Without `up`, the last axis of `gate` holds the gate, then `up`."""
    type = gate.type
    if up is None:
        require(gate.rank and gate.lens[-1] % 2 == 0, f"the last axis of {list(gate.lens)} must have an even length")
        gate, up = split(gate, -1, (gate.lens[-1] // 2,) * 2)
    require_lens("up", up, gate.lens)
    gate, up = _wide_sum(gate), _wide_sum(up)
    if limit > 0:
        gate, up = minimum(gate, limit), clamp(up, -limit, limit)
    gate = swish(gate, alpha=activation_alpha)
    gate = at_least_f32(gate.convert(type)) if round_activation else gate
    return (gate * (up + activation_beta if activation_beta else up)).convert(type)


@parses_contrib("ScaledSiLU")
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    """SiLU of `x` times `scale`, or else `alpha`. The operator is defined to round each step to the type of `x`."""
    require_lens("the scale", scale, (), (1,))
    wide = _wide_sum(x)
    scaled = (wide * (scale.reshape(()).convert(wide.type) if scale else alpha)).convert(x.type)
    return scaled * ops.Sigmoid()(scaled)


@parses_contrib("BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: bool, axis: int = 1) -> Value:
    """A softmax over all axes from `axis` on. A row of the bias serves a run of rows, or they take turns."""
    rows, length = basic.as_matrix(x, x.shape.axis(axis)).lens
    count = bias.shape.elements // length if length else 0
    fits = count and count * length == bias.shape.elements and rows % count == 0
    require(fits, f"the bias {list(bias.lens)} does not repeat evenly over {rows} rows of {length}")
    runs = (count, rows // count) if is_inner_broadcast else (rows // count, count)
    bias = bias.reshape((count, 1, length) if is_inner_broadcast else (count, length))
    total = _wide_sum(x.reshape((*runs, length)), bias)
    return ops.Softmax(-1)(total).convert(x.type).reshape(x.lens)


@parses_contrib("BiasDropout")
def bias_dropout(
    x: Value,
    bias: Value,
    residual: Value | None = None,
    ratio: float = 0.5,
    training_mode: bool = False,
    *,
    node: Node,
    seed: int | None = None,
) -> tuple[Value, Value]:
    y, mask = dropout(_wide_sum(x, bias), ratio, training_mode, node=node, seed=seed)
    return _wide_sum(y, residual and at_least_f32(residual)).convert(x.type), mask.convert(ElementType.BOOL)


@parses_contrib("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _wide_sum(x, bias, skip).convert(x.type)


@parses("SimplifiedLayerNormalization")
@parses_contrib("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> tuple[Value, Value]:
    y, inverse = rms_norm_with_statistics(at_least_f32(x), scale, axis=axis, epsilon=epsilon)
    return y.convert(scale.type), inverse.convert(element_type(stash_type))


def _skip_sum(x: Value, skip: Value, gamma: Value, bias: Value | None) -> Value:
    require_lens("the input", x, ("batch", "sequence", "hidden"), ("tokens", "hidden"))
    require_lens("skip", skip, x.lens, x.lens[-2:], (1, *x.lens[-2:]))
    require_lens("gamma", gamma, x.lens[-1:])
    require_lens("bias", bias, x.lens[-1:])
    return _wide_sum(x, skip, bias)


@parses_contrib("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, gamma, bias)
    require_lens("beta", beta, gamma.lens)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return y.convert(x.type), mean, inverse, total.convert(x.type)


@parses_contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """A residual add and an RMS norm. The mean that this norm takes off, its second output, is zero."""
    total = _skip_sum(x, skip, gamma, bias)
    y, inverse = simplified_layer_normalization(total, at_least_f32(gamma), epsilon=epsilon)
    return y.convert(x.type), inverse.filled(0), inverse, total.convert(x.type)


@parses_contrib("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    words: Value,
    position_embedding: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    """BERT's embeddings and their layer norm. The second output counts the tokens that `mask` keeps in a sequence."""
    require_lens("input_ids", input_ids, ("batch", "sequence"))
    batch, length = input_ids.lens
    require_lens("segment_ids", segment_ids, input_ids.lens)
    require_lens("the mask", mask, input_ids.lens)
    require_lens("position_ids", position_ids, input_ids.lens, (1, length))
    require_lens("gamma", gamma, ("hidden",))
    for table in (words, position_embedding, segments):
        require_lens("an embedding", table, ("rows", *gamma.lens))
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding must come together")
    most = position_embedding.lens[0]
    require(position_ids or length <= most, f"{length} words are past the {most} positions")

    segment = take(segments, segment_ids) if segments and segment_ids else None
    total = _wide_sum(take(words, input_ids), take(position_embedding, position_ids or iota(length)), segment)
    y, _, _ = layer_normalization(total, gamma, beta, epsilon=epsilon)
    kept = equal(mask, 1).convert(ElementType.I32) if mask else full((batch, 1), 0, ElementType.I32)
    return y.convert(words.type), squeeze(reduce_sum(kept, (1,)), 1), total.convert(words.type)


@parses_contrib("GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Value:
    """Group normalisation, followed by SiLU if `activation` is 1."""
    axis = -1 if channels_last else 1
    y = group_normalization(move_axis(_wide_sum(x), axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    return move_axis(swish(y) if activation else y, 1, axis).convert(x.type)


@parses_contrib("SkipGroupNorm")
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    require_lens("the input", x, ("N", "H", "W", "C"))
    one_pixel = (x.lens[0], 1, 1, x.lens[3])
    require_lens("skip", skip, x.lens, one_pixel, (x.lens[0], x.lens[3]))
    total = _wide_sum(x, skip.reshape(one_pixel) if skip.rank == 2 else skip, bias)
    y = group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon)
    return y.convert(x.type), total.convert(x.type)


@dataclass(frozen=True, kw_only=True)
class FusedMatMulAttributes(AttributeGroup):
    alpha: float = 1.0
    transA: bool = False
    transB: bool = False
    transBatchA: bool = False
    transBatchB: bool = False


@parses_contrib("FusedMatMul", "TransposeMatMul")
def fused_matmul(a: Value, b: Value, *, given: FusedMatMulAttributes) -> Value:
    def arranged(x: Value, transposed: bool, rows_first: bool) -> Value:
        x = move_axis(x, 0, -2) if rows_first else x
        return move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    product = matmul(arranged(a, given.transA, given.transBatchA), arranged(b, given.transB, given.transBatchB))
    return product if given.alpha == 1 else (at_least_f32(product) * given.alpha).convert(a.type)
