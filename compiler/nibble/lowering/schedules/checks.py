"""The rules that several schedules of products set for a form. Each raises `Error`."""

from collections.abc import Collection, Mapping

from nibble.lowering.schedules.schedule import Functions, require
from nibble_dialects.kernel import forms
from nibble_dialects.kernel.forms import Load


def require_fields(form: forms.Form, **wanted: int) -> None:
    """Checks the attributes for which a schedule allows just one value."""
    for name, value in wanted.items():
        found = getattr(form, name)
        require(found == value, f"{name} = {value}".lower(), str(found).lower())


def require_loads(
    operands: Mapping[str, forms.Operand], loads: Collection[Load], scaled: bool = False, zero_points: bool = False
) -> None:
    """Checks that each of the operands is loaded in one of these ways, and has scales and zero points just as said."""
    for name, operand in operands.items():
        require(operand.load in loads, f"{name}.load to be {' or '.join(loads)}", operand.load)
        require(bool(operand.scales) == scaled, f"{int(scaled)} functions in {name}.scales", len(operand.scales))
        found = len(operand.zero_points)
        require(bool(found) == zero_points, f"{int(zero_points)} functions in {name}.zero_points", found)


def require_plain_loads(name: str, operand: forms.Operand, functions: Functions) -> None:
    """Checks that an operand can be fetched from an address, with nothing to compute."""
    for function in (operand.element, *operand.scales):
        rule = f"{name}, whose load is {operand.load}, to be only loaded"
        require(functions(function).only_loads, rule, f"computed by @{function}")
