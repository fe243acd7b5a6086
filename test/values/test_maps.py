import numpy as np
import pytest

from nibble.graph import ElementType, ops
from support.running import assert_matches_reference, module_of, on_every_target, run, tensor

pytestmark = on_every_target

ON_ANY_TYPE = [ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Max, ops.Min, ops.Mod, ops.Fmod, ops.Sqdiff, ops.Prelu]
COMPARISONS = [ops.Equal, ops.Greater, ops.Less, ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor]
ON_INTEGERS = [ops.Pow, ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, ops.ShiftLeft, ops.ShiftRight]


def edge_values(type):
    low, high = type.limits
    numbers = [0, 1, 2, 3, 7, 100, high, low, *([] if type.is_unsigned else [-1, -2, -7])]
    return np.array(numbers + [0.5, -2.5, np.inf, -np.inf, np.nan] * type.is_float, type.dtype)


def stacked(values):
    return ops.Concat(0)(*(value.reshape((1, -1)) for value in values))


@pytest.mark.parametrize("type", ["int8", "uint8", "int32", "uint64", "half"])
def test_arithmetic_on_every_pair_of_edge_values(target, type):
    numbers = edge_values(ElementType.parse(type))
    first, second = (np.ascontiguousarray(grid).ravel() for grid in np.meshgrid(numbers, numbers))
    a, b = tensor("a", type, first.size), tensor("b", type, first.size)
    binary = [op()(a, b) for op in ON_ANY_TYPE + COMPARISONS + ON_INTEGERS * a.type.is_integer]
    unary = [op()(a) for op in (ops.Abs, ops.Neg, ops.Sign, ops.Relu, ops.Not)]
    assert_matches_reference(target, stacked(binary + unary), tolerance=0, a=first, b=second)


@pytest.mark.parametrize("source", ["float", "int64", "uint8"])
def test_conversions_saturate_or_wrap_as_the_reference_does(target, source):
    numbers = edge_values(ElementType.parse(source))
    x = tensor("x", source, numbers.size)
    results = [x.convert(ElementType.parse(type)) for type in ("bool", "int8", "uint16", "int64", "half", "bf16")]
    assert_matches_reference(target, stacked(y.convert(ElementType.F64) for y in results), tolerance=0, x=numbers)


def test_activations(target):
    x = tensor("x", "float", 100)
    unary = [ops.Sigmoid(), ops.Elu(0.7), ops.LeakyRelu(0.1), ops.Nearbyint(), ops.Recip()]
    assert_matches_reference(target, stacked([*(op(x) for op in unary), ops.Clip()(x, x.filled(-1), x.filled(0.5))]))


@pytest.mark.parametrize("type", ["int8", "uint8", "fp8e4m3fn"])
def test_linear_quantisation(target, type):
    x, scale, zero = tensor("x", "float", 300), tensor("scale", "float", 300), tensor("zero", type, 300)
    quantized = ops.QuantizeLinear()(x * 50, scale, zero)
    assert_matches_reference(target, quantized, ops.DequantizeLinear()(quantized, scale, zero))


def test_views_compose(target):
    x = tensor("x", "float", 6, 10, 8)
    picked = ops.Step((1,), (3,))(ops.Reverse((0, 2))(x).transpose((2, 1, 0))).reshape((12, 16)).slice(1, 3, 14)
    assert_matches_reference(target, picked, x, x, tolerance=0)


@pytest.mark.parametrize("mode", ops.PadMode)
def test_pad_and_concat(target, mode):
    padded = ops.Pad(mode, (1, 2, 0, 3), -4)(tensor("x", "half", 3, 5))
    assert_matches_reference(target, ops.Concat(1)(padded, tensor("y", "half", 4, 7)), tolerance=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_counts_negative_indices_from_the_end(target, axis):
    gathered = ops.Gather(axis)(tensor("table", "float", 9, 12), tensor("ids", "int64", 2, 4))
    assert_matches_reference(target, gathered, ids=np.array([[0, -1, 8, 3], [-9, 5, 5, 2]]))


def test_empty_and_scalar_tensors(target):
    empty, number = tensor("empty", "float", 3, 0), tensor("number", "float")
    product = ops.Dot()(empty, empty.transpose((1, 0)))
    assert_matches_reference(target, empty + number, ops.ReduceMax((1,))(empty), product + number, number * number)


@pytest.mark.parametrize("type", ["float", "half", "bf16", "fp8e4m3fn"])
def test_pads_with_zeros_of_either_sign_stay_apart(target, type):
    x = tensor("x", type, 3)
    signs = [ops.Recip()(x.pad_end(0, 1, zero).convert(ElementType.F32)) for zero in (-0.0, 0.0)]
    negative, positive = run(module_of(*signs), target, {"x": np.ones(3, x.type.dtype)})
    assert (negative[-1], positive[-1]) == (-np.inf, np.inf)
