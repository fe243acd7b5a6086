"""Matrix products, convolutions, Einsum and determinants."""

from nibble.builders import products
from nibble.builders.arguments import require
from nibble.builders.basic import at_least_f32, equal, full, less, positions, where
from nibble.builders.convolution import conv
from nibble.builders.einsum import einsum
from nibble.builders.indexing import gather_elements
from nibble.builders.limits import check_steps
from nibble.builders.products import matmul
from nibble.builders.transposed_convolution import conv_transpose
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import Value, ops

parses("Conv")(conv)
parses("ConvTranspose")(conv_transpose)
parses("Einsum")(einsum)
parses("MatMul")(matmul)


@parses("Gemm")
def gemm(a: Value, b: Value, c: Value | None = None, *, node: Node, given: products.GemmAttributes) -> Value:
    if node.opset < 29 or b.rank != 2:
        products.require_matrices(a, b)
    return products.gemm(a, b, c, given)


@parses("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting. Taking out a pivot row of odd index flips the sign."""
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
