"""Prints a module with a line for each buffer and each step of its plan, and finds the line of a mistake in it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from nibble.lowering.plan_attribute import PLAN, PLAN_KEYS, STEP_LISTS, keys_of
from nibble.plan.checks import PlanError
from nibble_dialects import Diagnostic, records, to_text
from nibble_dialects.diagnostics import SourceLocation
from nibble_dialects.source import COMMENT, STRING, SourceText, punctuation
from nibble_runtime.saved_fields import ACTION_KEYS

_ITEM = re.compile(rf'(?:\s|{COMMENT})*+(?:"?(?P<key>\w+)"?\s*=\s*)?')


def show(module: ir.Module, generic: bool = False, debug: bool = False) -> str:
    """The module's text. MLIR itself prints the whole plan on one line, with its keys in alphabetical order."""
    text = to_text(module, generic, debug)
    if PLAN not in module.operation.attributes:
        return text
    plan = module.operation.attributes[PLAN]
    laid_out = f"[{', '.join(map(_plan, plan))}]" if isinstance(plan, ir.ArrayAttr) else _plan(plan)
    return text.replace(f"{PLAN} = {plan}", f"{PLAN} = {laid_out}", 1)


def _plan(plan: ir.Attribute) -> str:
    if not (keys := _keys(plan, PLAN_KEYS)):
        return str(plan)
    return "{\n" + ",\n".join(f"  {key} = {_lines(plan[key], key, '  ')}" for key in keys) + "\n}"


def _lines(entries: ir.Attribute, key: str, indent: str) -> str:
    """The list under `key`, with a line for each entry. The steps inside a loop or a branch are indented further."""
    if not isinstance(entries, ir.ArrayAttr) or not len(entries):
        return _line(entries)

    def line(entry: ir.Attribute) -> str:
        is_step = key in STEP_LISTS and isinstance(entry, ir.DictAttr)
        if not (keys := _keys(entry, keys_of(key, next((x for x in ACTION_KEYS if is_step and x in entry), None)))):
            return _line(entry)
        parts = (_lines(entry[x], x, f"{indent}  ") if x in STEP_LISTS else _line(entry[x]) for x in keys)
        return "{" + ", ".join(map("{} = {}".format, keys, parts)) + "}"

    return "[\n" + ",\n".join(f"{indent}  {line(entry)}" for entry in entries) + f"\n{indent}]"


def _line(value: ir.Attribute) -> str:
    if keys := _keys(value, ("element", "lens", "strides", "tiles", "order", "of", "index")):
        return "{" + ", ".join(f"{key} = {_line(value[key])}" for key in keys) + "}"
    if isinstance(value, ir.DictAttr) and all(
        name.isidentifier() and name.isascii() for name in records.entries(value)
    ):
        return "{" + ", ".join(f"{name} = {_line(x)}" for name, x in records.entries(value).items()) + "}"
    if isinstance(value, ir.ArrayAttr):
        return f"[{', '.join(map(_line, value))}]"
    if isinstance(value, ir.StringAttr):
        return str(value).replace("@", "\\40")  # A node named `@param:x` must not make this pass for graph text.
    return str(value).removesuffix(" : i64")


def _keys(value: ir.Attribute, order: Sequence[str]) -> list[str]:
    """The keys of a dictionary in `order`; none if it has others, or is no dictionary."""
    keys = [key for key in order if key in value] if isinstance(value, ir.DictAttr) else []
    return keys if keys and len(keys) == len(value) else []


def place_of(source: SourceText, path: Sequence[str | int]) -> SourceLocation:
    """Where the part of a module's attribute that `path` leads to is written, or else the nearest part around it."""
    starts = re.finditer(rf'{COMMENT}|(?P<key>"?{re.escape(str(path[0]))}"?\s*=\s*)|{STRING}', source.text)
    if not (found := next((match for match in starts if match["key"]), None)):
        return SourceLocation(source.filename)
    offset = found.end()
    for step in path[1:]:
        items = _items(source.text, offset)
        if not (item := next((x for position, x in enumerate(items) if step in (position, x["key"])), None)):
            break
        offset = item.end()
    return source.place(offset)


def _items(text: str, start: int) -> Iterator[re.Match[str]]:
    """For each item of the list or dictionary at `start`, all that comes before its value."""
    for mark, depth in punctuation(text, start) if text.startswith(("[", "{"), start) else ():
        if not depth:
            return
        is_before_item = mark.start() == start or (depth == 1 and mark.lastgroup == "comma")
        if is_before_item and (item := _ITEM.match(text, mark.end())):
            yield item


@contextmanager
def locating(text: str, filename: str) -> Iterator[None]:
    """A `PlanError` in the block becomes a `Diagnostic` at its place in `text`."""
    try:
        yield
    except PlanError as error:
        raise Diagnostic(place_of(SourceText(text, filename), error.path), str(error)) from None
