"""Matrix products."""

from dataclasses import dataclass

from nibble.builders.arguments import AttributeGroup, require
from nibble.builders.basic import as_wide_float, squeeze, unsqueeze
from nibble.builders.quantization import product_operand
from nibble.graph import Value, ops
from nibble.graph.value import common_lens


def matmul(a: Value, b: Value) -> Value:
    """The matrix product by NumPy's rules: leading axes broadcast, and a vector is a row on the left or a column."""
    a, b = product_operand(a), product_operand(b)
    require(a.rank and b.rank, "a scalar cannot be an operand")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    batch = common_lens(a.lens[:-2], b.lens[:-2])
    return ops.Dot()(a.broadcast_to(batch + a.lens[-2:]), b.broadcast_to(batch + b.lens[-2:]))


def require_matrices(a: Value, b: Value) -> None:
    require(a.rank == b.rank == 2, f"both operands must be matrices, not of lengths {list(a.lens)} and {list(b.lens)}")


@dataclass(frozen=True, kw_only=True)
class GemmAttributes(AttributeGroup):
    alpha: float = 1.0
    beta: float = 1.0
    transA: bool = False
    transB: bool = False


def gemm(a: Value, b: Value, c: Value | None, given: GemmAttributes) -> Value:
    """`alpha * a @ b + beta * c`, for a matrix `b`."""
    a, b = a.swapped if given.transA and a.rank > 1 else a, b.swapped if given.transB else b
    product = _scaled(matmul(a, b), given.alpha)
    return product + _scaled(c, given.beta).broadcast_to(product.lens) if c and given.beta else product


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else (as_wide_float(x) * factor).convert(x.type)
