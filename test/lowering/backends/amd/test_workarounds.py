"""Graphs whose LLVM IR is right, but which LLVM 22's AMDGPU back end miscompiles unless it is kept from doing so."""

import numpy as np
import pytest

from nibble.graph import ElementType, ops, reference
from nibble.graph.value import broadcast, literal
from support.amd import CHIPS, on_every_chip
from support.running import module_of, run, tensor

U16, I32, I64 = ElementType.U16, ElementType.I32, ElementType.I64


def apply(op, a, b):
    return op()(*broadcast(a, b))


def low_24_bits(x):
    return apply(ops.BitwiseAnd, x, 0xFFFFFF)


def any_bits(random, x):
    if x.type.is_float:
        return random.standard_normal(x.lens).astype(x.type.dtype)
    return random.integers(0, 256, (*x.lens, x.type.size), np.uint8).view(x.type.dtype)[..., 0]


def assert_same_bits(chip, *outputs, **given):
    module, random = module_of(*outputs), np.random.default_rng(0)
    inputs = {name: any_bits(random, x) for name, x in module.named_parameters.items()} | given
    for got, want in zip(run(module, chip, inputs), reference.run(module, list(inputs.values())), strict=True):
        np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"))


@on_every_chip
def test_three_bytes_times_three_bytes(chip):
    a, b = (tensor(name, "int8", 1, 3).convert(I32) for name in "ab")
    inputs = {"a": np.array([[1, 2, 3]], np.int8), "b": np.array([[1, 10, 100]], np.int8)}
    assert run(module_of(ops.ReduceSum((1,))(a * b)), chip, inputs)[0].item() == 321


@on_every_chip
@pytest.mark.parametrize(("type", "sum_type"), [("int8", I32), ("uint8", I32), ("int8", I64), ("int16", I32)])
def test_sums_of_narrow_products_with_masked_terms(chip, type, sum_type):
    sides = [[tensor(f"{name}{n}", type, 3, n).convert(sum_type) for name in "ab"] for n in (3, 9, 70)]
    assert_same_bits(chip, *(ops.ReduceSum((1,))(a * b) for a, b in sides))


@on_every_chip
def test_a_depthwise_convolution_of_bytes(chip):
    filters = literal(np.random.default_rng(1).integers(-128, 128, (8, 1, 3, 3), np.int8))
    assert_same_bits(chip, ops.QuantConvolution(group=8)(tensor("x", "int8", 1, 8, 6, 6), filters))


@on_every_chip
def test_a_long_multiply_add_of_masked_operands(chip):
    a, b, c = (tensor(name, "int64", 16, 4) for name in "abc")
    assert_same_bits(chip, low_24_bits(a) * low_24_bits(b) + c)


@on_every_chip
def test_an_or_keeps_the_sign_bytes_of_a_shift(chip):
    a, b, byte = tensor("a", "int32", 16, 4), tensor("b", "int32", 16, 4), tensor("byte", "int8", 16, 4)
    shifted = [(apply(ops.ShiftRight, a, 24), 8), (apply(ops.ShiftRight, a, 16), 16), (byte.convert(I32), 8)]
    assert_same_bits(chip, *(apply(ops.BitwiseOr, low, apply(ops.ShiftLeft, b, count)) for low, count in shifted))


@on_every_chip
@pytest.mark.parametrize("op", [ops.Div, ops.Fmod])
@pytest.mark.parametrize("type", [I32, I64])
def test_division_of_24_bit_numbers(chip, op, type):
    a, b = (low_24_bits(tensor(name, "uint32", 256)).convert(type) for name in "ab")
    inputs = {"a": np.full(256, 0xFFFFFE, np.uint32), "b": np.arange(1, 257, dtype=np.uint32)}
    assert_same_bits(chip, op()(a, b), **inputs)


@pytest.mark.parametrize("chip", CHIPS[:3])
def test_a_byte_extended_by_its_sign_and_then_by_zeros(chip):
    a, b = tensor("a", "int8", 16, 8), tensor("b", "uint8", 16, 8)
    assert_same_bits(chip, a.convert(U16).convert(I32) * b.convert(I32))


@on_every_chip
@pytest.mark.parametrize("length", [1, 7])
def test_a_negative_zero_in_the_upper_half_of_a_register(chip, length):
    x, y = tensor("x", "half", length), tensor("y", "half", length + 1)
    assert_same_bits(chip, x.pad_end(0, 1, -0.0) * y, -x.pad_end(0, 1, 0.0) * y)


@on_every_chip
def test_a_product_that_is_rounded_to_f16_keeps_a_negative_zero(chip):
    a, b = tensor("a", "float", 60, 3), tensor("b", "float", 60, 3)
    assert_same_bits(chip, (a * b).convert(ElementType.F16), b=np.zeros(b.lens, np.float32))


@on_every_chip
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("negate", [lambda x: -x, lambda x: x * -1], ids=["neg", "times -1"])
def test_every_lane_of_a_selection_among_bits_is_negated(chip, width, negate):
    a, b, c = (tensor(name, "int32", 61, width) for name in "abc")
    chosen = ops.BitCast(ElementType.F32)(ops.Where()(apply(ops.Less, a, 0), b, c))
    ones = {name: np.full(a.lens, number, np.float32).view(np.int32) for name, number in (("b", 1), ("c", 2))}
    assert_same_bits(chip, ops.Max()(negate(chosen), tensor("x", "float", 61, width)), **ones)


@on_every_chip
def test_padded_bf16_is_negated(chip):
    padded = tensor("x", "bf16", 1, 7).pad_end(1, 1, -np.inf).convert(ElementType.F32)
    assert_same_bits(chip, ops.Min()(tensor("y", "float", 1, 8), -padded))
