"""Lists the ONNX operators that can be imported."""

from onnx import defs

from nibble.frontends.onnx.functions import has_body
from nibble.frontends.onnx.parser import registered


def supported_operators() -> list[str]:
    """The names of the operators that have a parser, or a function body in the standard."""
    return sorted({parser.op_type for parser in registered()} | {schema.name for schema in built_from_definitions()})


def built_from_definitions() -> list[defs.OpSchema]:
    """The standard's operators that have no parser, but a function body to expand."""
    parsed = {(parser.domain, parser.op_type) for parser in registered()}
    return [s for s in defs.get_all_schemas() if has_body(s) and (s.domain, s.name) not in parsed]
