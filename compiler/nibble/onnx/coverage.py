"""The page of supported operators: `python -m nibble.onnx.coverage > docs/reference/onnx-operators.md`."""

from collections import defaultdict
from collections.abc import Iterable
from textwrap import fill

from onnx import defs

from nibble.frontends.onnx.binding import attribute_names
from nibble.frontends.onnx.parser import built_from_definitions, registered, supported_operators

__all__ = ["operators_page", "supported_operators"]

INTRODUCTION = """\
# Supported ONNX operators

This page is written by `python -m nibble.onnx.coverage`. Each operator runs on every target, and the standard's at
every opset from 7 to {newest}. A node with an attribute that is not listed here is refused.
[onnx.md](../guide/onnx.md) has the types and limits."""


def operators_page() -> str:
    attributes: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)
    for parser in registered():
        attributes[parser.domain].setdefault(parser.op_type, set()).update(attribute_names(parser))
    supported = supported_operators()
    missing = [schema for schema in defs.get_all_schemas() if not schema.domain and schema.name not in supported]
    sections = [
        INTRODUCTION.format(newest=defs.onnx_opset_version()),
        *(_table(domain, attributes[domain]) for domain in sorted(attributes)),
        _list("Built from their definitions in the standard", built_from_definitions()),
        _list("Standard operators that are not supported", missing),
    ]
    return "\n\n".join(sections)


def _table(domain: str, attributes: dict[str, set[str]]) -> str:
    rows = [f"| {name} | {', '.join(sorted(attributes[name]))} |" for name in sorted(attributes)]
    title = f"`{domain}`" if domain else "The default domain"
    return "\n".join([f"## {title}", "", "| Operator | Attributes |", "|---|---|", *rows])


def _list(title: str, schemas: Iterable[defs.OpSchema]) -> str:
    names = sorted(f"{schema.domain}::{schema.name}" if schema.domain else schema.name for schema in schemas)
    return f"## {title}\n\n{fill(', '.join(names), 120)}"


if __name__ == "__main__":
    print(operators_page())
