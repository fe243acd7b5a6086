"""Products and convolutions of quantised tensors. They are summed in i32 and scaled afterwards."""

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import at_least_f32, full, move_axis, squeeze, unsqueeze
from nibble.builders.convolution import ConvWindow, add_bias
from nibble.builders.integer import checked_codes, conv_integer, integer_dot, per_filter, per_tensor
from nibble.builders.products import matmul, require_matrices
from nibble.frontends.onnx.parser import parses, parses_contrib
from nibble.frontends.onnx.parsers.quantization import dynamic_quantize, quantize
from nibble.graph import ElementType, Value

parses("ConvInteger")(conv_integer)


def _per_row(parameter: Value, a: Value) -> Value:
    """A scale or zero point of the left factor `a`, ready to broadcast over it and over the product."""
    if parameter.shape.elements == 1:
        return parameter.reshape(())
    require_lens("a scale or zero point for each row", parameter, (*a.lens[:-1], 1), a.lens[-2:-1])
    return unsqueeze(parameter, 1) if parameter.rank == 1 else parameter


def _per_column(parameter: Value, b: Value) -> Value:
    if parameter.shape.elements == 1 or b.rank == 1:
        return per_tensor(parameter)
    require_lens("a scale or zero point for each column", parameter, (*b.lens[:-2], 1, b.lens[-1]), b.lens[-1:])
    return parameter


def _scales(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """The scale of the integer product of `a` and `b`."""
    rows = _per_row(a_scale, a) if b.rank > 1 else per_tensor(a_scale)
    return at_least_f32(rows) * at_least_f32(_per_column(b_scale, b))


def _requantized(total: Value, unit: Value, scale: Value, zero_point: Value) -> Value:
    """Requantises an i32 sum. The scales are combined first, as in integer hardware, which settles how ties round."""
    steps = total.convert(unit.type) * (unit / at_least_f32(per_tensor(scale)))
    return quantize(steps, full((), 1, steps.type), per_tensor(zero_point))


@parses("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    require(a.rank and b.rank, "a scalar cannot be an operand")
    if b.rank == 1:
        return squeeze(matmul_integer(a, unsqueeze(b, 1), a_zero_point, b_zero_point), -1)
    if a.rank == 1:
        return squeeze(matmul_integer(unsqueeze(a, 0), b, a_zero_point, b_zero_point), -2)
    left, right = a_zero_point and _per_row(a_zero_point, a), b_zero_point and _per_column(b_zero_point, b)
    return integer_dot(checked_codes(a, left), checked_codes(b, right))


@parses_contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """An integer matrix product times the two scales, which broadcast over it."""
    require_lens("the bias", bias, b.lens[-1:])
    unit, total = at_least_f32(a_scale) * at_least_f32(b_scale), matmul_integer(a, b, a_zero_point, b_zero_point)
    y = total.convert(unit.type) * (unit.reshape(()) if unit.shape.elements == 1 else unit).broadcast_to(total.lens)
    return (y + at_least_f32(bias) if bias else y).convert(a_scale.type)


@parses_contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero_point = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@parses("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    if a.type.is_float or b.type.is_float:
        left = a.convert(ElementType.F32) - _per_row(a_zero_point, a).convert(ElementType.F32)
        total = matmul(left, b.convert(ElementType.F32) - _per_column(b_zero_point, b).convert(ElementType.F32))
    else:
        total = matmul_integer(a, b, a_zero_point, b_zero_point)
    return _requantized(total, _scales(a, a_scale, b, b_scale), y_scale, y_zero_point)


@parses_contrib("QGemm")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    require_matrices(a, b)
    require((y_scale is None) == (y_zero_point is None), "y_scale and y_zero_point must come together")
    a, b = a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b
    total = matmul_integer(a, b, a_zero_point, b_zero_point)
    total = total + c.broadcast_to(total.lens) if c else total
    unit = _scales(a, a_scale * alpha, b, b_scale)
    if y_scale and y_zero_point:
        return _requantized(total, unit, y_scale, y_zero_point)
    return total.convert(unit.type) * unit


@parses("QLinearConv")
@parses_contrib("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    filters: Value,
    filter_scale: Value,
    filter_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    bias: Value | None = None,
    *,
    window: ConvWindow,
    channels_last: bool = False,
) -> Value:
    axis = -1 if channels_last else 1
    total = conv_integer(move_axis(x, axis, 1), filters, x_zero_point, filter_zero_point, window=window)
    require_lens("the filters' scale", filter_scale, (), (1,), filters.lens[:1])
    unit = at_least_f32(per_tensor(x_scale)) * at_least_f32(per_filter(filter_scale, total))
    return move_axis(_requantized(add_bias(total, bias), unit, y_scale, y_zero_point), 1, axis)
