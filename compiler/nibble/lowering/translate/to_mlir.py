"""Translates a graph into a function of the `migraphx` dialect."""

from collections.abc import Collection, Sequence
from enum import Enum

import numpy as np
from mlir import ir
from mlir.dialects.func import FuncOp, ReturnOp

from nibble.graph import Array, ElementType, Module, Op, Shape, Value, ops
from nibble.lowering.translate.element_types import TYPE_MARK, shaped
from nibble.lowering.translate.function_attributes import CONSTANT, mark_kernel
from nibble.lowering.translate.lengths import marks_for
from nibble.lowering.translate.literals import to_dense
from nibble.lowering.translate.nibbles import carriers
from nibble.lowering.translate.realize_fp4 import realize_function
from nibble.plan.storage import Storage
from nibble_dialects import records, register
from nibble_dialects.attributes import to_attribute
from nibble_dialects.migraphx import OPERATORS, Role, Shaped, build, operator_of
from nibble_dialects.migraphx.shaped import OPEN
from nibble_runtime.errors import Error

__all__ = ["add_function"]

_CONDITION_TYPES = (ElementType.BOOL, ElementType.I8, ElementType.U8)
_SCALE_TYPES = (ElementType.E8M0, ElementType.F32, ElementType.E4M3FN)


def add_function(
    mlir_module: ir.Module, graph: Module, *, arch: str, constants: Collection[int] = (), native_fp4: bool = False
) -> FuncOp:
    """Appends `graph` as a kernel function, whose arguments are its parameters in order.

    The arguments listed in `constants` are marked as such. `fp4x2` becomes `f8E4M3FN` bytes, or with `native_fp4`
    becomes `f4E2M1FN` wherever that type can describe the same memory.
    """
    register(mlir_module.context)
    with mlir_module.context, ir.Location.unknown():
        inputs = [shaped(parameter.shape).type for parameter in graph.parameters]
        results = [shaped(_result_shape(output)).type for output in graph.outputs]
        where = _location(_main_value(graph))
        function = FuncOp(graph.name, (inputs, results), loc=where, ip=ir.InsertionPoint(mlir_module.body))
        mark_kernel(function, arch)
        records.declare_symbols(function, graph.symbols)
        if any(marks := [marks_for(_result_shape(output), is_argument=False) for output in graph.outputs]):
            function.result_attrs = ir.ArrayAttr.get([ir.DictAttr.get(mark) for mark in marks])
        block = function.add_entry_block([_location(parameter) for parameter in graph.parameters])
        with ir.InsertionPoint(block):
            translated = _translate_body(graph, block.arguments)
        _mark_sources(function, graph, translated, constants)
        if native_fp4:
            realize_function(function)
    return function


def _main_value(graph: Module) -> Value:
    """Finds the value that the kernel's loops are for, whose location the function takes."""
    anchors = [value for kind in (ops.Reduce, ops.Product) for value in graph.values if isinstance(value.op, kind)]
    return [*graph.outputs, *anchors][-1]


def _location(value: Value) -> ir.Location:
    return ir.Location.name(value.origin) if value.origin else ir.Location.unknown()


def _result_shape(output: Value) -> Shape:
    """Gives the output's own strides, unless no memory could have them, as with overlapping windows."""
    can_store = isinstance(output.op, ops.Restride) or Storage.of(output.lens, output.shape.strides)
    return output.shape if can_store else output.shape.standard()


def _translate_body(graph: Module, arguments: Sequence[ir.Value]) -> dict[Value, ir.Value]:
    translated = dict(zip(graph.parameters, arguments, strict=True))
    for value in graph.values[len(graph.parameters) :]:
        with _location(value):
            translated[value] = _translate(value, [translated[operand] for operand in value.inputs])
    returned: list[ir.Value] = []
    for output in graph.outputs:
        with _location(output):
            returned.append(_as_result(translated[output], shaped(_result_shape(output)), returned))
    ReturnOp(returned)
    return translated


def _translate(value: Value, operands: list[ir.Value]) -> ir.Value:
    result = shaped(value.shape)
    match value.op:
        case ops.Parameter(name):
            raise Error(f"the module uses {name!r}, which is not among its parameters")
        case ops.Literal(data):
            return _literal(data, value.shape)
        case _ if not value.shape.elements and value.shape.is_fixed:  # The dialect has no empty slice.
            return _literal(np.empty(value.lens, value.type.dtype), value.shape)
        case ops.Identity() | ops.Contiguous() | ops.Layout() | ops.Restride():
            return operands[0]
        case ops.Reshaping():
            return build("reshape", operands, result, {"dims": value.lens})
        case ops.Unpack(axis):
            return build("unpack", operands, result, {"axis": axis})
        case ops.Concat(axis):
            return _concat(operands, axis)
        case ops.Where() if value.inputs[0].type not in _CONDITION_TYPES:
            operands[0] = _convert(operands[0], value.inputs[0], ElementType.BOOL)
        case ops.QuantDot() if len(operands) == 4:
            for index, x in enumerate(value.inputs):
                if not (x.type.is_float if index < 2 else x.type in _SCALE_TYPES):
                    operands[index] = _convert(operands[index], x, ElementType.F32)
    if value.op.name not in OPERATORS:
        raise Error(f"{value.op.name} has no counterpart in the migraphx dialect")
    return build(value.op.name, operands, result, _attributes(value.op))


def _attributes(op: Op) -> dict[str, object]:
    """Lists every field that is set, with enums as their numbers."""
    fields = Op.create(op.name, op.attributes()).attributes()  # Gives each field its declared type: 0 may be 0.0.
    return {name: x.value if isinstance(x, Enum) else x for name, x in fields.items() if x is not None}


def _literal(data: Array, shape: Shape) -> ir.Value:
    result = shaped(shape.standard())
    return build("literal", [], result, {"value": to_dense(data, result.element)})


def _convert(operand: ir.Value, x: Value, type: ElementType) -> ir.Value:
    return build("convert", [operand], shaped(x.shape.standard(type)), {"target_type": type.value})


def _concat(operands: Sequence[ir.Value], axis: int) -> ir.Value:
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    halves = [_concat(operands[:middle], axis), _concat(operands[middle:], axis)]
    left, right = map(Shaped.of, halves)
    length = OPEN if OPEN in (left.lens[axis], right.lens[axis]) else left.lens[axis] + right.lens[axis]
    lens = (*left.lens[:axis], length, *left.lens[axis + 1 :])
    return build("concat", halves, Shaped.standard(left.element, lens), {"axis": axis})


def _as_result(value: ir.Value, type: Shaped, returned: list[ir.Value]) -> ir.Value:
    """Gives `value` the strides of `type`, which take a `reshape` only if its producer cannot have them."""
    if _is_unpacked(value):  # Or else realising fp4 would shrink the result to nibbles.
        return build("convert", [value], type, {"target_type": ElementType.E4M3FN.value})
    if value.type != type.type:
        producer = operator_of(value.owner)
        if not producer or producer.name == "literal" or value in returned:
            return build("reshape", [value], type, {"dims": type.lens})
        value.set_type(type.type)
    return value


def _is_unpacked(value: ir.Value) -> bool:
    while (producer := operator_of(value.owner)) and producer.role is Role.SELECTS:
        value = value.owner.operands[0]
    return producer is not None and producer.name == "unpack"


def _mark_sources(
    function: FuncOp, graph: Module, translated: dict[Value, ir.Value], constants: Collection[int]
) -> None:
    """Marks the constant arguments, and the arguments and literals whose type could not be told otherwise."""
    evident = carriers(function.entry_block)
    marks = [marks_for(parameter.shape, is_argument=True) for parameter in graph.parameters]
    for index in constants:
        marks[index][CONSTANT] = ir.UnitAttr.get()
    for value, result in translated.items():
        if value.type is ElementType.BOOL or (value.type is ElementType.FP4X2 and result not in evident):
            if isinstance(value.op, ops.Parameter):
                marks[graph.parameters.index(value)][TYPE_MARK] = to_attribute(value.type.spelling)
            elif (producer := operator_of(result.owner)) and producer.name == "literal":
                result.owner.attributes[TYPE_MARK] = to_attribute(value.type.spelling)
    if any(marks):
        function.arg_attrs = [ir.DictAttr.get(mark) for mark in marks]
