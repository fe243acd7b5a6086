"""The groups of MatMulNBits that ONNX Runtime's optimiser fuses in a language model, spelt out again."""

from functools import partial
from typing import Literal

from nibble.builders.activations import swish
from nibble.builders.arguments import require
from nibble.frontends.onnx.parser import parses_contrib
from nibble.frontends.onnx.parsers.fused_layers import (
    simplified_layer_normalization,
    skip_simplified_layer_normalization,
)
from nibble.frontends.onnx.parsers.packed_weights import matmul_n_bits
from nibble.graph import Value


def _normalized(x: Value, skip: Value | None, scale: Value | None, epsilon: float) -> tuple[Value, ...]:
    """The RMS norm of `x + skip` if there is a `scale`, and then that sum if there is a `skip`."""
    if scale is None:
        require(skip is None, "skip needs norm_scale")
        return (x,)
    if skip is None:
        return simplified_layer_normalization(x, scale, epsilon=epsilon)[:1]
    y, _, _, total = skip_simplified_layer_normalization(x, skip, scale, epsilon=epsilon)
    return y, total


@parses_contrib("MatMulNBitsQkv")
def matmul_n_bits_qkv(
    a: Value,
    skip: Value | None,
    norm_scale: Value,
    q_weights: Value,
    q_scales: Value,
    q_bias: Value | None,
    k_weights: Value,
    k_scales: Value,
    k_bias: Value | None,
    v_weights: Value,
    v_scales: Value,
    v_bias: Value | None = None,
    *,
    K: int,
    Nq: int,
    Nkv: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    epsilon: float = 1e-6,
) -> tuple[Value, ...]:
    x, *total = _normalized(a, skip, norm_scale, epsilon)
    project = partial(matmul_n_bits, x, K=K, block_size=block_size, bits=bits)
    return (
        project(q_weights, q_scales, bias=q_bias, N=Nq),
        project(k_weights, k_scales, bias=k_bias, N=Nkv),
        project(v_weights, v_scales, bias=v_bias, N=Nkv),
        *total,
    )


@parses_contrib("MatMulNBitsMlp")
def matmul_n_bits_mlp(
    a: Value,
    skip: Value | None,
    norm_scale: Value | None,
    gate_weights: Value,
    gate_scales: Value,
    gate_bias: Value | None,
    up_weights: Value,
    up_scales: Value,
    up_bias: Value | None = None,
    *,
    K: int,
    N: int,
    activation: Literal["silu"],
    block_size: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    epsilon: float = 1e-5,
) -> tuple[Value, ...]:
    x, *total = _normalized(a, skip, norm_scale, epsilon)
    project = partial(matmul_n_bits, x, K=K, N=N, block_size=block_size, bits=bits)
    gate, up = project(gate_weights, gate_scales, bias=gate_bias), project(up_weights, up_scales, bias=up_bias)
    return swish(gate) * up, *total


@parses_contrib("MatMulNBitsQLoRA")
def matmul_n_bits_with_adapter(
    x: Value,
    weights: Value,
    scales: Value,
    down_weights: Value,
    down_scales: Value,
    up_weights: Value,
    up_scales: Value,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 32,
    lora_bits: Literal[2, 4, 8] = 8,
    lora_block_size: int = 32,
) -> Value:
    """A product plus a low-rank adapter. An adapter with empty weights adds nothing."""
    y = matmul_n_bits(x, weights, scales, K=K, N=N, block_size=block_size, bits=bits)
    if not (down_weights.shape.elements and up_weights.shape.elements):
        return y
    adapt, rank = partial(matmul_n_bits, block_size=lora_block_size, bits=lora_bits), down_weights.lens[0]
    return y + adapt(adapt(x, down_weights, down_scales, K=K, N=rank), up_weights, up_scales, K=rank, N=N)
