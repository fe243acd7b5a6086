"""Seeded quantised weights."""

import numpy as np

from nibble.graph import ElementType, mx, ops
from nibble.graph.value import broadcast, literal


def uint4_weights(type, k, n, block=32, zero_points=True):
    """Weights `[k, n]` as `MatMulNBits` gives them: in pairs along k, with a scale and a zero point for each block."""
    rng, blocks = np.random.default_rng(2), -(-k // block)

    def nibbles(length):
        return ops.UnpackUint4(1)(literal(rng.integers(0, 256, (n, -(-length // 2)), np.uint8))).slice(1, 0, length)

    scales = mx.repeat_blocks(literal(rng.standard_normal((n, blocks)), ElementType.parse(type)), 1, k, block)
    zeros = mx.repeat_blocks(nibbles(blocks), 1, k, block) if zero_points else literal(8, ElementType.U8)
    return ops.DequantizeLinear()(*broadcast(nibbles(blocks * block).slice(1, 0, k), scales, zeros)).swapped


def int4_weights(type, k, n, block=32, levels=16):
    """Weights `[k, n]` as ONNX's `DequantizeLinear` gives them: signed, and a byte each."""
    rng, blocks = np.random.default_rng(2), -(-k // block)
    codes, zeros = (literal(rng.integers(-8, levels - 8, (rows, n), np.int8)) for rows in (k, blocks))
    scales = literal(rng.standard_normal((blocks, n)), ElementType.parse(type))
    return ops.DequantizeLinear()(codes, *(mx.repeat_blocks(x, 0, k, block) for x in (scales, zeros)))


def mxfp4_weights(type, k, n, pairs_along_k=True):
    """Weights `[k, n]`. ONNX stores them in pairs along n."""
    rng = np.random.default_rng(2)
    lens = (n, k // 2) if pairs_along_k else (k, n // 2)
    codes = ops.UnpackFp4(1)(literal(rng.integers(0, 256, lens, np.uint8), ElementType.FP4X2))
    scales = literal(rng.integers(115, 130, (n, -(-k // 32)), np.uint8).view(ElementType.E8M0.dtype))
    rows = ops.DequantizeLinear()(codes if pairs_along_k else codes.swapped, mx.repeat_blocks(scales, 1, k))
    return rows.convert(ElementType.parse(type)).swapped
