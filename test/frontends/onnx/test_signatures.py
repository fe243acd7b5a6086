"""Each parser's signature against the standard's schemas, at every opset."""

from inspect import Parameter
from pathlib import Path

import pytest
from onnx import defs

from nibble.frontends.onnx.binding import attribute_names, plain_value
from nibble.frontends.onnx.parser import find_parser, registered
from nibble.onnx.coverage import operators_page

FIRST_OPSET = 7

PARSED = sorted({parser.op_type for parser in registered() if not parser.domain and defs.has(parser.op_type)})


def versions(op_type):
    opsets = [opset for opset in range(FIRST_OPSET, defs.onnx_opset_version() + 1) if defs.has(op_type, opset)]
    return [(defs.get_schema(op_type, opset), find_parser("", op_type, opset)) for opset in opsets]


@pytest.mark.parametrize("op_type", PARSED)
def test_every_attribute_is_taken_with_its_default(op_type):
    for schema, parser in versions(op_type):
        if "ignored" not in parser.parameters:
            assert set(schema.attributes) <= set(attribute_names(parser)), schema.since_version
        for name, attribute in schema.attributes.items():
            default = parser.parameters[name].default if name in parser.parameters else None
            if attribute.default_value.type and default is not None:
                assert default == pytest.approx(plain_value(attribute.default_value)), (name, schema.since_version)


@pytest.mark.parametrize("op_type", PARSED)
def test_every_input_is_taken(op_type):
    for schema, parser in versions(op_type):
        kinds = [parameter.kind for parameter in parser.parameters.values()]
        assert Parameter.VAR_POSITIONAL in kinds or kinds.count(Parameter.POSITIONAL_OR_KEYWORD) >= len(schema.inputs)


def test_the_page_of_operators_is_current():
    page = Path(__file__).parents[3] / "docs/reference/onnx-operators.md"
    assert page.read_text() == operators_page() + "\n", f"run python -m nibble.onnx.coverage > {page}"
