"""Random numbers. They are drawn once, when the model is imported, so every run of a program sees the same ones.

Where a length is symbolic they cannot be stored, so a kernel computes each one from its position and the seed.
"""

from math import prod, tau
from zlib import crc32

import numpy as np
from onnx import TensorProto

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import at_least_f32, full, iota, less, minimum, squeeze, unsqueeze, where
from nibble.builders.limits import check_computed
from nibble.frontends.onnx.parser import Node, parses
from nibble.frontends.onnx.types import data_type, element_type, type_name
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal
from nibble_runtime.sizes import is_fixed


def _generator(seed: float | None, node: Node, lens: Ints) -> np.random.RandomState:
    """The node's random generator. Without a seed its output's name serves, so that two nodes draw differently."""
    check_computed(prod(lens), "a random tensor")
    return np.random.RandomState(crc32(repr(node.outputs[0]).encode()) if seed is None else int(seed) % (1 << 32))


def _hashed(generator: np.random.RandomState, lens: Ints) -> Value:
    """Numbers that are spread evenly over the open interval from 0 to 1, by MurmurHash3's finalizer of a counter."""
    bits = iota(prod(lens), ElementType.U32) * 0x9E3779B9 + int(generator.randint(1 << 32))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = ops.BitwiseXor()(bits, ops.ShiftRight()(bits, bits.filled(shift))) * factor
    return ((ops.ShiftRight()(bits, bits.filled(9)).convert(ElementType.F32) + 0.5) * 2.0**-23).reshape(lens)


def _float_type(code: int) -> ElementType:
    require((type := element_type(code)).is_float, f"draws floats, not {type}")
    return type


@parses("RandomUniform")
def uniform(
    *,
    node: Node,
    shape: Ints,
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    if not is_fixed(*shape):
        return (_hashed(_generator(seed, node, shape), shape) * (high - low) + low).convert(_float_type(dtype))
    return literal(_generator(seed, node, shape).uniform(low, high, shape), _float_type(dtype))


@parses("RandomNormal")
def normal(
    *,
    node: Node,
    shape: Ints,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    generator = _generator(seed, node, shape)
    if is_fixed(*shape):
        return literal(generator.normal(mean, scale, shape), _float_type(dtype))
    radius = ops.Sqrt()(ops.Log()(_hashed(generator, shape)) * -2)  # Box and Muller's transform.
    return (radius * ops.Cos()(_hashed(generator, shape) * tau) * scale + mean).convert(_float_type(dtype))


@parses("RandomUniformLike")
def uniform_like(
    x: Value, *, node: Node, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return uniform(node=node, shape=x.lens, dtype=dtype or data_type(x), low=low, high=high, seed=seed)


@parses("RandomNormalLike")
def normal_like(
    x: Value, *, node: Node, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return normal(node=node, shape=x.lens, dtype=dtype or data_type(x), mean=mean, scale=scale, seed=seed)


@parses("Bernoulli")
def bernoulli(chance: Value, *, node: Node, dtype: int | None = None, seed: float | None = None) -> Value:
    wide = at_least_f32(chance)
    return less(uniform_like(wide, node=node, seed=seed), wide).convert(element_type(dtype or data_type(chance)))


@parses("Multinomial")
def multinomial(
    logits: Value, *, node: Node, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Value:
    """Samples classes. A draw picks the class whose index is the number of cumulative probabilities below it."""
    require(logits.rank == 2, f"the input must be [batch, classes], not of lengths {list(logits.lens)}")
    require(dtype in (TensorProto.INT32, TensorProto.INT64), f"dtype must be INT32 or INT64, not {type_name(dtype)}")
    batch, classes = logits.lens
    bounds = ops.PrefixScanSum(1)(ops.Softmax(1)(at_least_f32(logits)))
    draws = uniform(node=node, shape=(batch, sample_size, 1), dtype=data_type(bounds), seed=seed)
    passed = ops.ReduceSum((2,))(less(unsqueeze(bounds, 1), draws).convert(element_type(dtype)))
    return minimum(squeeze(passed, 2), classes - 1)


@parses("Dropout")
def dropout(
    x: Value, ratio: float = 0.5, training_mode: bool = False, *, node: Node, seed: int | None = None
) -> tuple[Value, Value]:
    """The result of dropout, and its mask, which before opset 10 has the type of the data."""
    if not training_mode or not ratio:
        return x, full(x.lens, 1, ElementType.BOOL if node.opset >= 10 else x.type)
    require(0 < ratio < 1, f"ratio must be at least 0 and below 1, not {ratio}")
    generator = _generator(seed, node, x.lens)
    mask = (
        literal(generator.uniform(0, 1, x.lens) >= ratio)
        if x.shape.is_fixed
        else less(ratio, _hashed(generator, x.lens))
    )
    return where(mask, at_least_f32(x) / (1 - ratio), 0).convert(x.type), mask
