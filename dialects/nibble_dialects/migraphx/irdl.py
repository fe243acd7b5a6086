"""Writes the table of operators as an IRDL dialect."""

from collections.abc import Iterator
from textwrap import indent

from nibble_dialects.migraphx.operators import OPERATORS, SEGMENT_SIZES, Operator

_TYPE = """\
irdl.type @shaped {
  %tensor = irdl.base "!builtin.tensor"
  %strides = irdl.base "#builtin.strided_layout"
  irdl.parameters(tensor: %tensor, strides: %strides)
}"""

_CONSTRAINTS: dict[type, str] = {
    int: 'irdl.base "#builtin.integer"',
    float: 'irdl.base "#builtin.float"',
    tuple: 'irdl.base "#builtin.array"',
    object: "irdl.any",
}


def definition(standalone: bool) -> str:
    """Writes the dialect's IRDL. With `standalone` it refuses a lone scale; else our verifier does, more clearly."""
    operations = [_block(f"irdl.operation @{name}", *_body(op, standalone)) for name, op in OPERATORS.items()]
    return _block("irdl.dialect @migraphx", _TYPE, *operations) + "\n"


def _block(header: str, *lines: str) -> str:
    return "\n".join([f"{header} {{", *(indent(line, "  ") for line in lines), "}"])


def _body(operator: Operator, standalone: bool) -> Iterator[str]:
    # A constraint binds to the first type that it meets, so each operand needs its own.
    for name in (*operator.operands, *operator.optional, "output"):
        yield f"%{name} = irdl.base @migraphx::@shaped"
    attributes = {name: _CONSTRAINTS[kind] for name, kind in operator.attributes.items()}
    if standalone and operator.is_scaled:
        yield "%unscaled = irdl.is array<i32: 1, 1, 0, 0>"
        yield "%scaled = irdl.is array<i32: 1, 1, 1, 1>"
        attributes[SEGMENT_SIZES] = "irdl.any_of(%unscaled, %scaled)"
    yield from (f"%{name} = {constraint}" for name, constraint in attributes.items())
    if attributes:
        yield "irdl.attributes {" + ", ".join(f'"{name}" = %{name}' for name in attributes) + "}"
    required = [f"{name}: %{name}" for name in operator.operands]
    optional = [f"{name}: optional %{name}" for name in operator.optional]
    yield f"irdl.operands({', '.join(required + optional)})"
    yield "irdl.results(output: %output)"
