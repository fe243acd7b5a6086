"""Converts between Python's values and MLIR's attributes."""

from typing import Any

from mlir import ir

from nibble_runtime.sizes import Size


def to_attribute(value: object) -> ir.Attribute:
    """Converts a Python value to an attribute. Integers become i64 and floats f64, as in MIGraphX's output.

    A symbolic length becomes its expression, as a string.
    """
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case Size():
            return ir.StringAttr.get(str(value))
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
        case float():
            return ir.FloatAttr.get_f64(value)
        case str():
            return ir.StringAttr.get(value)
        case tuple() | list():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
    raise TypeError(f"no attribute holds {value!r}")


def from_attribute(attribute: ir.Attribute) -> Any:
    """Converts an attribute to a number, a string or a tuple of them. Any other attribute is returned as it is."""
    if isinstance(attribute, ir.IntegerAttr) and getattr(attribute.type, "width", 64) > 64:
        return int(str(attribute).partition(" ")[0])  # The bindings abort on a value past 64 bits.
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
        return tuple(map(from_attribute, attribute))
    return attribute


def attributes_of(op: ir.Operation) -> dict[str, Any]:
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {entry.name: from_attribute(entry.attr) for entry in named}
