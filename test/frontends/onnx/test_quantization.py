"""Quantised operators against ONNX Runtime and ONNX's reference, and the kernels that they reach."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import nibble
from nibble.frontends.onnx.model import load
from nibble.graph import ElementType, ops
from nibble.passes.pipeline import fuse_for
from support.onnx_graphs import assert_agrees, compiled, graph_of, run
from support.onnx_nodes import Fixed, codes, contrib, node, normal

BYTES = [np.int8, np.uint8]


def scales(*lens):
    return np.asarray(np.abs(normal(*lens)) / 50 + np.float32(0.01))


def fused(model, target="gfx950"):
    return fuse_for(load(model).module(), nibble.get_target(target))


def kernels(module):
    return [value.op.module for value in module.values if isinstance(value.op, ops.KernelCall)]


def products(model):
    """The name and the operand types of each product that is compiled."""
    found = [x for kernel in kernels(fused(model)) for x in kernel.values if isinstance(x.op, ops.Product)]
    return [(x.op.name, *(operand.type for operand in x.inputs)) for x in found]


def assert_as_reference(model, inputs, target="ref"):
    for got, wanted in zip(run(model, inputs, target), ReferenceEvaluator(model).run(None, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def round_trip(name, *parameters, **attributes):
    return [
        helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}_codes"], **attributes),
        helper.make_node("DequantizeLinear", [f"{name}_codes", *parameters], [f"{name}_real"], **attributes),
    ]


@pytest.mark.parametrize("name", ["int8", "uint8", "uint16", "int4", "uint4", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize(
    ("lens", "attributes"),
    [((), {}), ((7,), {"axis": -1}), ((2, 7), {"axis": 0, "block_size": 3}), ((5, 1), {"block_size": 8})],
)
def test_round_trips(name, lens, attributes):
    zero_points = codes(np.uint8, *lens) % (1 if "float" in name else 4)
    constants = {"s": scales(*lens), "z": np.asarray(zero_points).astype(getattr(ml_dtypes, name, name))}
    inputs = {"x": normal(5, 7)}
    assert_as_reference(graph_of(round_trip("x", "s", "z", **attributes), inputs, ["x_real"], constants, 23), inputs)


@pytest.mark.parametrize("target", ["ref", "cpu"])
@pytest.mark.parametrize("x", [normal(4, 9), np.abs(normal(5)), -np.abs(normal(5)), np.zeros(3, np.float32)])
def test_dynamic_quantize(x, target):
    assert_agrees(*node("DynamicQuantizeLinear", x, outputs=3), target)


@pytest.mark.parametrize("left", BYTES)
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize(
    ("a", "b", "rows", "columns"),
    [((3, 5), (5, 4), (3,), (4,)), ((2, 3, 5), (5, 4), (), ()), ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4))],
)
def test_matmul_integer(left, right, a, b, rows, columns):
    operands = codes(left, *a), codes(right, *b), codes(left, *rows), codes(right, *columns)
    a, b, rows, columns = (x.astype(np.int32) for x in operands)
    [got] = run(*node("MatMulInteger", *operands))
    np.testing.assert_array_equal(got, (a - (rows[:, None] if rows.ndim == 1 else rows)) @ (b - columns), strict=True)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("given", [np.asarray, Fixed])
@pytest.mark.parametrize("options", [{"pads": [1, 0, 2, 1], "strides": [2, 1]}, {"auto_pad": "SAME_LOWER"}])
def test_conv_integer_pads_with_the_zero_point(dtype, given, options):
    x, filters, zero, zeros = codes(dtype, 2, 4, 5, 6), codes(dtype, 6, 2, 3, 2), dtype(7), codes(dtype, 6)
    [got] = run(*node("ConvInteger", x, filters, given(zero), given(zeros), group=2, **options))
    real = x - np.float32(zero), filters - zeros.reshape(6, 1, 1, 1).astype(np.float32)
    np.testing.assert_array_equal(got, *run(*node("Conv", *real, group=2, **options)))


def quantized(dtype, *lens, scale=0.02, zero=3):
    return codes(dtype, *lens), np.float32(scale), dtype(zero)


def result(dtype):
    return np.float32(0.0371), dtype(100)


def weights(*lens, count):
    """Of seven bits, because ONNX Runtime's products saturate on some processors."""
    return Fixed(codes(np.int8, *lens) // 2), Fixed(scales(count) / 10), Fixed(np.zeros(count, np.int8))


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_quantized_products(target):
    a, image, y = quantized(np.uint8, 3, 8), quantized(np.uint8, 1, 4, 5, 4), result(np.uint8)
    b, bias = weights(8, 6, count=6), codes(np.int8, 6).astype(np.int32) * 20
    for case in (
        node("QLinearMatMul", *a, *b, *y),
        node("QLinearConv", *image, *weights(6, 4, 3, 3, count=6), *y, bias, pads=[1, 1, 1, 1]),
        contrib("QLinearConv", *image, *weights(6, 4, 3, 3, count=6), *y, channels_last=1),
        contrib("QGemm", *a, *weights(6, 8, count=6), bias, *y, transB=1, alpha=0.5),
        contrib("QGemm", *a, *b, bias),
        contrib("MatMulIntegerToFloat", a[0], b[0], a[1], b[1], a[2], b[2], normal(6)),
        contrib("DynamicQuantizeMatMul", normal(2, 3, 8), *b, normal(6)),
    ):
        assert_agrees(*case, target)


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_operators(dtype):
    x, other, y = quantized(dtype, 2, 3, 4, 5), quantized(dtype, 2, 3, 4, 5, scale=0.013, zero=9), result(dtype)
    fixed = [Fixed(parameter) for parameter in (*x[1:], np.float32(1 / 256), dtype(np.iinfo(dtype).min))]
    for case in (
        contrib("QLinearAdd", *x, *quantized(dtype, 5), *y),
        contrib("QLinearMul", *x, *other, *y),
        contrib("QLinearSigmoid", *x, *y),
        contrib("QLinearLeakyRelu", *x, *y, alpha=0.3),
        contrib("QLinearWhere", normal(2, 3, 4, 5) > 0, *x, *other, *y),
        contrib("QLinearConcat", *y, *x, *other, axis=-2),
        contrib("QLinearGlobalAveragePool", *x, *y, channels_last=1),
        contrib("QLinearAveragePool", *x, *y, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    ):
        assert_agrees(*case)
    softmax, inputs = contrib("QLinearSoftmax", x[0], *fixed, axis=1)
    softmax.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    assert_agrees(softmax, inputs)


def fake_quantized(op_type, lens, filter_lens, axis, dtype=np.uint8, **attributes):
    inputs, count = {"x": normal(*lens)}, filter_lens[axis]
    constants = {"s": scales(), "z": dtype(9), "w": normal(*filter_lens), "ws": scales(count)}
    nodes = [*round_trip("x", "s", "z"), *round_trip("w", "ws", "wz", axis=axis)]
    nodes.append(helper.make_node(op_type, ["x_real", "w_real"], ["y"], **attributes))
    return graph_of(nodes, inputs, ["y"], constants | {"wz": codes(np.int8, count) // 16}, 21), inputs


@pytest.mark.parametrize(
    ("case", "product"),
    [
        (fake_quantized("MatMul", (2, 3, 8), (8, 5), 1), "quant_dot"),
        (fake_quantized("MatMul", (2, 3, 8), (2, 8, 5), 0, np.int8), "quant_dot"),
        (fake_quantized("Gemm", (3, 8), (5, 8), 0, transB=1), "quant_dot"),
        (fake_quantized("Conv", (2, 16, 5, 5), (24, 8, 3, 3), 0, group=2, pads=[1, 0, 1, 2]), "quant_convolution"),
    ],
)
def test_a_product_of_dequantized_bytes_is_an_int8_product(case, product):
    assert set(products(case[0])) == {(product, ElementType.I8, ElementType.I8)}
    assert_agrees(*case, "cpu", 1e-4)


@pytest.mark.parametrize(
    "case", [fake_quantized("MatMul", (3, 8), (8, 5), 0), fake_quantized("Conv", (1, 4, 3, 3), (6, 4, 1, 1), 1)]
)
def test_a_scale_that_varies_along_the_sum_keeps_the_product_in_floats(case):
    assert {found[1] for found in products(case[0])} == {ElementType.F32}
    assert_agrees(*case, "cpu", 1e-4)


@pytest.mark.parametrize("scale_type", [np.float32, ml_dtypes.float8_e8m0fnu])
def test_dynamic_scales_and_packed_fp4_weights_make_an_mx_product(scale_type):
    blocks, fp4 = {"axis": 1, "block_size": 32}, TensorProto.FLOAT4E2M1
    choices = {"group_dim": -1, "group_size": 32, "output_dtype": fp4, "scale_selection_method": "floor"}
    nodes = [
        helper.make_node("DynamicScale", ["x"], ["s"], **choices),
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=fp4, **blocks),
        helper.make_node("DequantizeLinear", ["q", "s"], ["a"], **blocks),
        helper.make_node("DequantizeLinear", ["w", "ws", "wz"], ["b"], output_dtype=TensorProto.FLOAT, **blocks),
        helper.make_node("Gemm", ["a", "b"], ["y"], transB=1),
    ]
    x, w, ws = normal(3, 64), (normal(5, 64) * 2).astype(ml_dtypes.float4_e2m1fn), 2.0 ** (codes(np.int8, 5, 2) // 40)
    constants = {"w": w, "ws": ws.astype(scale_type), "wz": np.zeros((5, 2), w.dtype)}
    model = graph_of(nodes, {"x": x}, ["y"], constants, 24)
    assert products(model) == [("quant_dot", *[ElementType.E4M3FN] * 2, *[ElementType.E8M0] * 2)]

    xs = (2 ** np.floor(np.log2(np.abs(x).reshape(3, 2, 32).max(2))) / 4).repeat(32, 1)
    rounded = (x / xs).clip(-6, 6).astype(w.dtype).astype(float) * xs
    for target in ("ref", "cpu"):
        np.testing.assert_allclose(*run(model, {"x": x}, target), rounded @ (w.astype(float) * ws.repeat(32, 1)).T)


def n_bits(bits, zero_points, k=40, n=6, groups=None):
    blocks = -(-k // 16)
    zeros = {"packed": codes(np.uint8, n, -(-blocks * bits // 8)), "float": np.abs(normal(n, blocks))}.get(zero_points)
    constants = codes(np.uint8, n, blocks, 2 * bits), scales(n, blocks), zeros, groups, normal(n)
    operands = (None if x is None else Fixed(x) for x in constants)
    return contrib("MatMulNBits", normal(2, 3, k), *operands, K=k, N=n, bits=bits, block_size=16)


@pytest.mark.parametrize("target", ["ref", "cpu"])
@pytest.mark.parametrize(("bits", "zero_points"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None)])
def test_matmul_n_bits(bits, zero_points, target):
    assert_agrees(*n_bits(bits, zero_points), target, 1e-4)


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_matmul_n_bits_rounds_its_rows_to_int8_only_at_accuracy_level_4(target):
    """The weights are the identity, so the result shows the rows as they were multiplied."""
    x = normal(5, 128) * np.float32([[1], [0], [1e-20], [1e20], [-1]])
    ones = np.eye(128, dtype=np.uint8) + 8
    weights = Fixed((ones[:, ::2] | ones[:, 1::2] << 4).reshape(128, 2, 32)), Fixed(np.ones(256, np.float32))
    exact, rounded = (
        run(*contrib("MatMulNBits", x, *weights, K=128, N=128, block_size=64, accuracy_level=level), target)[0]
        for level in (3, 4)
    )
    steps = np.abs(x).reshape(5, 2, 64).max(-1).repeat(64, 1) / np.float32(127)
    np.testing.assert_array_equal(exact, x)
    np.testing.assert_allclose(rounded, np.rint(x / np.where(steps, steps, 1)) * steps, rtol=1e-6)


def test_matmul_n_bits_in_float16():
    operands = normal(3, 32).astype(np.float16), Fixed(codes(np.uint8, 4, 2, 8)), Fixed(scales(8).astype(np.float16))
    assert_agrees(*contrib("MatMulNBits", *operands, K=32, N=4, block_size=16), "cpu", 2e-3)


def test_matmul_n_bits_with_reordered_blocks():
    """ONNX Runtime ignores packed zero points when it is given `g_idx`, so it is no oracle for those."""
    places = np.arange(48, dtype=np.int32)
    assert_agrees(*n_bits(4, "float", k=48, groups=places % 3), tolerance=1e-4)
    np.testing.assert_array_equal(*(run(*n_bits(4, "packed", k=48, groups=x)) for x in (places // 16, None)))


def test_four_bit_weights_stay_packed_and_are_decoded_in_the_product():
    module = fused(n_bits(4, "packed", k=256, n=64)[0])
    stored = sum(value.op.data.nbytes for value in module.values if isinstance(value.op, ops.Literal))
    assert len(kernels(module)) == 1
    assert stored < 256 * 64 * (4 + 2.5) / 8  # Four bits, and a block's share of an f32 scale and a zero point.


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bitsandbytes(quant_type):
    operands = normal(3, 23), Fixed(codes(np.uint8, 58)), Fixed(scales(8) * 50)
    assert_agrees(*contrib("MatMulBnb4", *operands, K=23, N=5, block_size=16, quant_type=quant_type))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("QuantizeLinear", normal(2, 71), scales(2, 3)), "block_size is needed to cut 71 elements into 3"),
        (node("QuantizeLinear", normal(2, 8), scales(2, 3), block_size=4), "does not cut 8 elements into 3"),
        (node("DequantizeLinear", codes(np.int8, 2), scales(), np.uint8(0)), "zero point of uint8_type does not go"),
        (node("MatMulInteger", codes(np.int8, 2, 3), codes(np.int8, 3, 2), codes(np.int8, 3)), "for each row"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(nibble.Error, match=message):
        compiled(case[0])
