"""Creates operations of the dialect."""

from collections.abc import Mapping, Sequence

from mlir import ir

from nibble_dialects.attributes import to_attribute
from nibble_dialects.migraphx.operators import OPERATORS, SEGMENT_SIZES
from nibble_dialects.migraphx.shaped import Shaped


def build(
    name: str, operands: Sequence[ir.Value], result: Shaped, attributes: Mapping[str, object] | None = None
) -> ir.Value:
    """Creates `migraphx.<name>` at the current insertion point and location. Attributes are Python's or MLIR's."""
    operator = OPERATORS[name]
    converted = {key: to_attribute(value) for key, value in (attributes or {}).items()}
    if operator.is_scaled:
        slots = len(operator.operands) + len(operator.optional)
        converted[SEGMENT_SIZES] = ir.DenseI32ArrayAttr.get([int(slot < len(operands)) for slot in range(slots)])
    return ir.Operation.create(f"migraphx.{name}", [result.type], list(operands), converted).result
