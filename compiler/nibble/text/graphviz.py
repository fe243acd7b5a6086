"""Prints a graph in Graphviz's language."""

from nibble.graph import Module, Value, ops
from nibble.text.printer import operator_text
from nibble.text.scanner import quote


def to_graphviz(module: Module, brief: bool = False) -> str:
    """A node for each line of the main module's text. If `brief`, it shows just the operator's name."""
    places = {value: place for place, value in enumerate(module.values)}
    nodes = [(_label(value, brief), value.inputs) for value in module.values] + [(["@return"], module.outputs)]
    lines = ["digraph {", "  node [shape=box];"]
    for place, (label, inputs) in enumerate(nodes):
        lines.append(f'  "@{place}" [label={_string(label)}];')
        lines += [f'  "@{places[operand]}" -> "@{place}";' for operand in inputs]
    return "\n".join([*lines, "}\n"])


def _label(value: Value, brief: bool) -> list[str]:
    match value.op:
        case ops.Parameter(name):
            title = quote(name)
        case ops.KernelCall(module, result):
            title = quote(module.name) + f"[result={result}]" * (len(module.outputs) > 1)
        case op:
            title = op.name if brief or isinstance(op, ops.Literal) else operator_text(op)
    return [title] if brief else [title, str(value.shape), *([quote(value.origin)] if value.origin else [])]


def _string(lines: list[str]) -> str:
    """Graphviz reads both backslash escapes and HTML's entities in a label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
