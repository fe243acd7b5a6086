"""Matrix products and determinants."""

from nibble.builders.basic import at_least_f32, equal, full, less, move_axis, positions, squeeze, unsqueeze, where
from nibble.builders.limits import check_steps
from nibble.frontends.onnx.parser import Node, parses, require
from nibble.frontends.onnx.parsers.indexing import gather_elements
from nibble.frontends.onnx.parsers.microscaling import product_operand
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import common_lens


@parses("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return multiply(ops.Dot(), product_operand(a), product_operand(b))


def multiply(product: ops.Product, a: Value, b: Value) -> Value:
    """`product` by NumPy's rules: leading axes broadcast, and a vector is a row on the left or a column."""
    require(a.rank and b.rank, "a scalar cannot be an operand")
    if b.rank == 1:
        return squeeze(multiply(product, a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(multiply(product, unsqueeze(a, 0), b), -2)
    batch = common_lens(a.lens[:-2], b.lens[:-2])
    return product(a.broadcast_to(batch + a.lens[-2:]), b.broadcast_to(batch + b.lens[-2:]))


@parses("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    node: Node,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    fits = b.rank == 2 and (a.rank == 2 or node.opset >= 29)
    require(fits, f"both operands must be matrices, not of lengths {list(a.lens)} and {list(b.lens)}")
    left, right = move_axis(a, -1, -2) if transA and a.rank > 1 else a, b.transpose((1, 0)) if transB else b
    product = _scaled(matmul(left, right), alpha)
    return product + _scaled(c, beta).broadcast_to(product.lens) if c and beta else product


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return ((at_least_f32(x) if x.type.is_float else x.convert(ElementType.F64)) * factor).convert(x.type)


@parses("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination. Each step takes out the row with the largest first element, which flips the sign if odd."""
    require(x.rank >= 2 and x.lens[-1] == x.lens[-2], f"the last two axes of {list(x.lens)} must be equally long")
    check_steps(x.lens[-1])
    matrix = at_least_f32(x)
    result = full((*x.lens[:-2], 1, 1), 1, matrix.type)
    for size in range(x.lens[-1], 0, -1):
        chosen = ops.Argmax(-2)(ops.Abs()(matrix.slice(-1, 0, 1)))
        row = gather_elements(matrix, chosen.broadcast_to((*x.lens[:-2], 1, size)), axis=-2)
        pivot = row.slice(-1, 0, 1)
        result *= where(ops.Mod()(chosen, chosen.filled(2)), -pivot, pivot)
        lens = (*x.lens[:-2], size - 1, size)
        others = positions(lens, -2)
        rest = gather_elements(matrix, where(less(others, chosen), others, others + 1).broadcast_to(lens), axis=-2)
        matrix = (rest - rest.slice(-1, 0, 1) / where(equal(pivot, 0), 1, pivot) * row).slice(-1, 1, size)
    return result.reshape(x.lens[:-2]).convert(x.type)
