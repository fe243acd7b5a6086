"""Symbolic indices to and from MLIR's affine maps."""

from collections.abc import Sequence

from mlir import ir

from nibble.graph.index import Clamp, Index, Quotient, Remainder, Variable
from nibble_runtime.errors import Error


def to_affine_map(index: Index) -> tuple[ir.AffineMap, list[Variable | Clamp]]:
    """A map of one result, and what its dimensions stand for: the atoms that are not affine themselves."""
    dimensions: dict[Variable | Clamp, int] = {}

    def expression(index: Index) -> ir.AffineExpr:
        result = ir.AffineExpr.get_constant(0)
        for atom, k in sorted(index.terms, key=lambda term: -abs(term[1])):
            if isinstance(atom, Quotient):
                term = ir.AffineExpr.get_floor_div(expression(atom.operand), atom.divisor)
            elif isinstance(atom, Remainder):
                term = expression(atom.operand) % atom.divisor
            else:
                term = ir.AffineExpr.get_dim(dimensions.setdefault(atom, len(dimensions)))
            result = result + term * k
        return result + index.constant

    result = expression(index)
    return ir.AffineMap.get(len(dimensions), 0, [result]), list(dimensions)


def from_affine(expression: ir.AffineExpr, dimensions: Sequence[Index]) -> Index:
    match expression:
        case ir.AffineConstantExpr():
            return Index.of(expression.value)
        case ir.AffineDimExpr():
            return dimensions[expression.position]
        case ir.AffineAddExpr():
            return from_affine(expression.lhs, dimensions) + from_affine(expression.rhs, dimensions)
        case ir.AffineMulExpr(rhs=ir.AffineConstantExpr(value=factor)):
            return from_affine(expression.lhs, dimensions) * factor
        case ir.AffineFloorDivExpr(rhs=ir.AffineConstantExpr(value=divisor)) if divisor > 0:
            return from_affine(expression.lhs, dimensions) // divisor
        case ir.AffineModExpr(rhs=ir.AffineConstantExpr(value=divisor)) if divisor > 0:
            return from_affine(expression.lhs, dimensions) % divisor
    raise Error(f"{expression} is not made of sums, and of products, floordiv and mod by positive constants")
