"""The plan as the module attribute `nibble.plan`, and the side file that `nibble.data` names.

A module that was made from several MLIR functions has a list of plans, one for each.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from mlir import ir

from nibble.graph import ElementType, Shape
from nibble.lowering.translate.element_types import HOLDERS, NIBBLES
from nibble.plan.checks import BUFFER_LISTS, check_plan, within
from nibble.plan.ir import Constant, DeclaredType, Plan, PlanBuffer, Port, Step, Temporary
from nibble.plan.memory import plan_arena
from nibble.plan.packing import Packing
from nibble.plan.side_file import SideFile
from nibble.text.literals import format_elements, parse_elements
from nibble_dialects import records
from nibble_dialects.attributes import from_attribute, to_attribute
from nibble_runtime.errors import Error
from nibble_runtime.saved_fields import Field

T = TypeVar("T")

PLAN = "nibble.plan"
DATA = "nibble.data"

_BUFFER_KEYS = ("name", "type", "lens")
KEYS = {
    "inputs": (*_BUFFER_KEYS, "strides", "label", "index_limit", "declared"),
    "outputs": (*_BUFFER_KEYS, "strides", "label", "declared"),
    "constants": (*_BUFFER_KEYS, "offset", "packing", "values"),
    "temporaries": (*_BUFFER_KEYS, "strides", "offset"),
    "steps": ("kernel", "reads", "writes", "nodes"),
}
"""The keys that an entry of each list may have, in the order in which they are printed."""

PLAN_KEYS = ("name", "inputs", "outputs", "constants", "arena", "temporaries", "steps")


def set_plans(module: ir.Module, plans: Sequence[Plan]) -> None:
    described = list(map(_describe, plans))
    module.operation.attributes[PLAN] = _attribute(described[0] if len(plans) == 1 else described)


def plans_of(module: ir.Module) -> tuple[Plan, ...]:
    """Reads and checks the module's plans. Raises `PlanError`, with a path that starts at the module."""
    if PLAN not in module.operation.attributes:
        return ()
    described = json_value(module.operation.attributes[PLAN])
    plans = []
    for position, entry in enumerate(described if isinstance(described, list) else [described]):
        with within(*path_to_plan(module, position)):
            plans.append(_plan(Field(entry, PLAN)))
    return tuple(plans)


def path_to_plan(module: ir.Module, position: int) -> tuple[str | int, ...]:
    return (PLAN, position) if isinstance(module.operation.attributes[PLAN], ir.ArrayAttr) else (PLAN,)


def set_side_file(module: ir.Module, side: SideFile) -> None:
    module.operation.attributes[DATA] = records.write(side)


def side_file_of(module: ir.Module) -> SideFile | None:
    if DATA not in module.operation.attributes:
        return None
    with within(DATA):
        return records.read(module.operation.attributes[DATA], SideFile, DATA, least=0)


def _attribute(value: object) -> ir.Attribute:
    """Converts dictionaries and lists to an attribute, leaving out the keys whose value is None."""
    if isinstance(value, dict):
        return ir.DictAttr.get({key: _attribute(item) for key, item in value.items() if item is not None})
    if isinstance(value, list | tuple):
        return ir.ArrayAttr.get(list(map(_attribute, value)))
    return to_attribute(value.encode(errors="replace").decode() if isinstance(value, str) else value)


def json_value(attribute: ir.Attribute) -> Any:
    """Converts an attribute to the dictionaries, lists, strings and numbers that a `Field` reads."""
    if isinstance(attribute, ir.DictAttr):
        return {key: json_value(item) for key, item in records.entries(attribute).items()}
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(json_value, attribute))
    return attribute.value if isinstance(attribute, ir.FlatSymbolRefAttr) else from_attribute(attribute)


def _describe(plan: Plan) -> dict[str, object]:
    buffers = {key: list(map(_describe_buffer, getattr(plan, key))) or None for key in BUFFER_LISTS}
    steps = [asdict(step) | {"nodes": step.nodes or None, "bindings": None} for step in plan.steps]
    return {"name": plan.name, **buffers, "arena": plan.arena or None, "steps": steps}


def _describe_buffer(buffer: PlanBuffer) -> dict[str, object]:
    shape = buffer.shape
    described: dict[str, object] = {"name": buffer.name, "type": str(shape.type).removesuffix("_type")}
    described |= {"lens": shape.lens, "strides": None if shape == shape.standard() else shape.strides}
    match buffer:
        case Port(label=label, index_limit=limit, declared=declared):
            described |= {"label": None if label == buffer.name else label, "index_limit": limit}
            described["declared"] = declared and asdict(declared)
        case Constant(data=data, offset=offset, packing=packing):
            described |= {"offset": offset, "packing": packing and asdict(packing)}
            described["values"] = None if data is None else ", ".join(format_elements(data, shape.type))
        case Temporary(offset=offset):
            described["offset"] = offset
    return described


def _plan(field: Field) -> Plan:
    _check_keys(field, PLAN_KEYS)

    def listed(key: str, read: Callable[[Field], T]) -> tuple[T, ...]:
        with within(key):
            entries = field[key].optional(lambda entries: entries.each(lambda entry: entry)) or ()
        found = []
        for position, entry in enumerate(entries):
            with within(key, position):
                _check_keys(entry, KEYS[key])
                found.append(read(entry))
        return tuple(found)

    plan = Plan(
        field["name"].optional(Field.text) or "main",
        listed("inputs", _port),
        listed("outputs", _port),
        listed("constants", _constant),
        listed("temporaries", _temporary),
        listed("steps", _step),
        field["arena"].optional(Field.count) or 0,
    )
    check_plan(plan)
    return plan_arena(plan)


def _check_keys(field: Field, known: Sequence[str]) -> None:
    if not isinstance(field.value, Mapping):
        raise field.error("a dictionary")
    if unknown := [key for key in field.value if key not in known]:
        raise Error(f"{field.path} has the unknown key {unknown[0]!r}; its keys are {', '.join(known)}")


def _counts(field: Field) -> tuple[int, ...]:
    return field.each(Field.count)


def _names(field: Field) -> tuple[str, ...]:
    return field.optional(lambda names: names.each(Field.text)) or ()


def _shape(field: Field) -> Shape:
    """The type may be spelt as in the graph or as in MLIR."""
    name = field["type"].text()
    type = HOLDERS[name] if name in HOLDERS and name not in NIBBLES else ElementType.parse(name)
    return Shape(type, _counts(field["lens"]), field["strides"].optional(_counts))


def declared_type(field: Field) -> DeclaredType:
    return DeclaredType(field["element"].text(), _counts(field["lens"]), _counts(field["strides"]))


def _port(field: Field) -> Port:
    name, label = field["name"].text(), field["label"].optional(Field.text)
    limit, declared = field["index_limit"].optional(Field.count), field["declared"].optional(declared_type)
    return Port(name, _shape(field), name if label is None else label, limit, declared)


def _constant(field: Field) -> Constant:
    shape, offset, values = _shape(field), field["offset"].optional(Field.count), field["values"].optional(Field.text)
    if (offset is None) == (values is None):
        raise Error(f"{field.path} needs either its values or their offset in the side file")
    data = None if values is None else parse_elements(values.replace(",", " ").split(), shape)
    packing = field["packing"].optional(lambda packing: Packing(_counts(packing["tiles"]), _counts(packing["order"])))
    return Constant(field["name"].text(), shape, data, offset, packing)


def _temporary(field: Field) -> Temporary:
    return Temporary(field["name"].text(), _shape(field), field["offset"].optional(Field.count))


def _step(field: Field) -> Step:
    return Step(field["kernel"].text(), _names(field["reads"]), _names(field["writes"]), _names(field["nodes"]))
