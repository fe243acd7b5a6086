"""Converts symbolic indices to and from MLIR's affine maps."""

from collections.abc import Sequence
from functools import partial

from mlir import ir

from nibble.graph.index import Clamp, Index, Quotient, Remainder, Variable
from nibble_runtime.errors import Error


def to_affine_map(index: Index) -> tuple[ir.AffineMap, list[Variable | Clamp]]:
    """Builds a map of one result, and lists what its dimensions stand for: the atoms that are not affine themselves."""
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


def from_affine(expression: ir.AffineExpr, dimensions: Sequence[Index], symbols: Sequence[Index]) -> Index:
    """Evaluates an affine expression. `--canonicalize` turns dimensions into symbols, so both are read."""
    evaluate = partial(from_affine, dimensions=dimensions, symbols=symbols)
    match expression:
        case ir.AffineConstantExpr():
            return Index.of(expression.value)
        case ir.AffineDimExpr():
            return dimensions[expression.position]
        case ir.AffineSymbolExpr():
            return symbols[expression.position]
        case ir.AffineAddExpr():
            return evaluate(expression.lhs) + evaluate(expression.rhs)
        case ir.AffineMulExpr(rhs=ir.AffineConstantExpr(value=factor)):
            return evaluate(expression.lhs) * factor
        case ir.AffineFloorDivExpr(rhs=ir.AffineConstantExpr(value=divisor)) if divisor > 0:
            return evaluate(expression.lhs) // divisor
        case ir.AffineModExpr(rhs=ir.AffineConstantExpr(value=divisor)) if divisor > 0:
            return evaluate(expression.lhs) % divisor
    raise Error(f"{expression} is not made of sums, and of products, floordiv and mod by positive constants")
