"""The pass `migraphx-realize-fp4`: what was unpacked from fp8 carriers gets its true type, `f4E2M1FN`."""

from math import prod

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble_dialects.migraphx import Application, Role, Shaped, build, operator_of
from nibble_dialects.migraphx.shaped import CARRIER, FP4
from nibble_dialects.traversal import walk

__all__ = ["realize_fp4", "realize_function"]


def realize_fp4(mlir_module: ir.Module) -> None:
    ops = list(walk(mlir_module.operation))
    called = {op.attributes["callee"].value for op in ops if op.name == "func.call"}
    with mlir_module.context:
        for function in [op.opview for op in ops if op.name == "func.func"]:
            realize_function(function, keep_signature=function.name.value in called)


def realize_function(function: FuncOp, keep_signature: bool = False) -> None:
    unpacks = [op for op in walk(function.operation) if _unpacks_carrier(op)]
    keep_signature = keep_signature or len(function.body.blocks) > 1
    for unpack in unpacks:
        _retype(unpack.result, keep_signature)
        while hoisted := _hoist(unpack):
            unpack = hoisted
        if not keep_signature:
            _absorb(unpack, function)
    if unpacks and not keep_signature:
        block = function.entry_block
        last = block.operations[len(block.operations) - 1]
        results = [x.type for x in last.operands] if last.name == "func.return" else function.type.results
        function.function_type = ir.TypeAttr.get(ir.FunctionType.get([x.type for x in block.arguments], results))


def _unpacks_carrier(op: ir.Operation) -> bool:
    return op.name == "migraphx.unpack" and Shaped.of(op.operands[0]).element == CARRIER


def _retype(unpacked: ir.Value, keep_signature: bool) -> None:
    """Makes `unpacked` and its views fp4. Users that compute in fp8 get the numbers converted back."""
    pending = [unpacked] if Shaped.of(unpacked).element == CARRIER else []
    while pending:
        value = pending.pop()
        fp8 = Shaped.of(value)
        value.set_type(fp8.with_element(FP4).type)
        for user, index in [(use.owner.operation, use.operand_number) for use in value.uses]:
            operator = operator_of(user)
            if operator and operator.role is Role.SELECTS and index == 0:
                pending.append(user.result)
            elif not _takes_fp4(user, index, keep_signature):
                with ir.InsertionPoint(user), user.location:
                    user.operands[index] = build("convert", [value], fp8)


def _takes_fp4(user: ir.Operation, index: int, keep_signature: bool) -> bool:
    match user.name:
        case "migraphx.convert":
            return True
        case "migraphx.quant_dot":
            return len(user.operands) == 4 and index < 2
        case "migraphx.dequantizelinear":
            return len(user.operands) == 2 and index == 0
    return user.name == "func.return" and not keep_signature


def _doubled(packed: Shaped, axis: int) -> Shaped:
    """Gives the fp4 type of `packed` once unpacked: in place if the pairs lie along `axis`, else row-major."""
    lens = tuple(2 * length if other == axis else length for other, length in enumerate(packed.lens))
    if packed.strides[axis] != 1:
        return Shaped.standard(FP4, lens)
    return Shaped(FP4, lens, tuple(1 if other == axis else 2 * n for other, n in enumerate(packed.strides)))


def _axis_before(name: str, view: Application, axis: int) -> int | None:
    """Finds the axis of the view's operand on which unpacking does what it does on `axis` of the result."""
    source, lens = view.operands[0], view.result.lens
    match name:
        case "transpose":
            return int(view["permutation"][axis])
        case "reshape":
            fitting = [i for i in range(source.rank) if prod(source.lens[i + 1 :]) == prod(lens[axis + 1 :])]
            return min(fitting, key=lambda i: source.strides[i] != 1, default=None)
        case "multibroadcast":
            before = axis - (len(lens) - source.rank)
            return before if before >= 0 and source.lens[before] == lens[axis] else None
    return None


def _hoist(unpack: ir.Operation) -> ir.Operation | None:
    """Swaps `unpack` with the view that feeds it, if it can be done, and gives the new `unpack`."""
    producer, axis = unpack.operands[0].owner, unpack.attributes["axis"].value
    if not (operator := operator_of(producer)) or operator.role is not Role.SELECTS:
        return None
    view = Application.of(producer.operation)
    if view.is_symbolic or (before := _axis_before(operator.name, view, axis)) is None:
        return None
    result = _doubled(view.result, axis)
    attributes = view.attributes | {name: result.lens for name in ("dims", "out_lens") if name in operator.attributes}
    with ir.InsertionPoint(unpack):
        with unpack.location:
            unpacked = build("unpack", [producer.operands[0]], _doubled(view.operands[0], before), {"axis": before})
        with producer.location:
            unpack.result.replace_all_uses_with(build(operator.name, [unpacked], result, attributes))
    unpack.erase()
    if not list(producer.result.uses):
        producer.operation.erase()
    return unpacked.owner.operation


def _absorb(unpack: ir.Operation, function: FuncOp) -> None:
    """Makes fp4 of an argument that is only unpacked, and along the axis on which its bytes are adjacent."""
    packed, axis = unpack.operands[0], unpack.attributes["axis"].value
    is_alone, type = packed in list(function.arguments) and len(list(packed.uses)) == 1, Shaped.of(packed)
    if is_alone and type.strides[axis] == 1 and not type.is_open:
        packed.set_type(_doubled(type, axis).type)
        unpack.result.replace_all_uses_with(packed)
        unpack.erase()
