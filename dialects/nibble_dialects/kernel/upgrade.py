"""Upgrades the first release's `kernel` text, whose forms had no operands and named no schedule.

MLIR verifies as it parses, so the old ops are first renamed into a dialect that keeps their old definition.
"""

import re

from mlir import ir
from mlir.dialects import affine

from nibble_dialects import records
from nibble_dialects.diagnostics import Diagnostic
from nibble_dialects.kernel import forms, operations
from nibble_dialects.traversal import walk

IMPLIED = "implied"
"""The schedule of an old contraction. Which one its attributes imply depends on the target, so the lowering says."""

LEGACY_DEFINITION = """
irdl.dialect @legacy {
  irdl.operation @map
  irdl.operation @row
  irdl.operation @contraction
  irdl.operation @attention
  irdl.operation @serial
  irdl.operation @store_mxfp4 {
    %number = irdl.is f32
    %buffer = irdl.base "!builtin.memref"
    %position = irdl.is index
    irdl.operands(number: %number, buffer: %buffer, position: %position)
  }
}"""

_SCHEDULES = {"map": "map", "row": "row", "serial": "serial", "attention": "gpu.attention", "contraction": IMPLIED}
_OLD_OP = re.compile(
    rf'"kernel(?=\.(?:(?:{"|".join(_SCHEDULES)})"\s*\(\s*\)|store_mxfp4"\s*\((?:[^,()]+,){{2}}[^,()]+\)))'
)


def renamed(text: str) -> str:
    """Moves the old ops into the dialect `legacy`. Its name is as long as `kernel`, so locations stay right."""
    return _OLD_OP.sub('"legacy', text)


def upgrade(module: ir.Module) -> None:
    for op in list(walk(module.operation)):
        dialect, _, name = op.name.partition(".")
        if dialect == "legacy":
            with ir.InsertionPoint(op), op.location:
                _split_store(*op.operands) if name == "store_mxfp4" else _add_operands(op, name)
            op.erase()
        elif op.name == "arith.index_castui" and "below" in op.attributes:
            op.attributes[operations.BELOW] = op.attributes["below"]
            del op.attributes["below"]


def _add_operands(op: ir.Operation, name: str) -> None:
    """Rebuilds a form. Its function's last argument was its one result."""
    if "schedule" in op.attributes:
        raise Diagnostic(op.location, f"'kernel.{name}' op needs the buffers of its function as operands")
    attributes = {key: _with_load(x) for key, x in records.entries(op.attributes).items()}
    attributes["schedule"] = records.write(_SCHEDULES[name])
    form = operations.read_form(f"kernel.{name}", attributes, op.location)
    buffers = list(op.block.arguments)
    if not buffers or not all(isinstance(x.type, ir.MemRefType) for x in buffers):
        raise Diagnostic(op.location, f"'kernel.{name}' op must stand in a function that takes buffers")
    operations.create(form, buffers[:-1], buffers[-1:])


def _with_load(attribute: ir.Attribute) -> ir.Attribute:
    """Replaces an operand's `staged` by `load`."""
    if not isinstance(attribute, ir.DictAttr) or "staged" not in attribute:
        return attribute
    operand = records.entries(attribute)
    if not isinstance(staged := operand.pop("staged"), ir.BoolAttr):
        return attribute
    load = forms.Load.STAGED if staged.value else forms.Load.IN_PLACE
    return ir.DictAttr.get(operand | {"load": records.write(load)})


def _split_store(number: ir.Value, buffer: ir.Value, position: ir.Value) -> None:
    """Rebuilds `store_mxfp4`, whose one buffer held 16 bytes of elements for each block, and then the scales."""
    if buffer.type.rank != 1 or not buffer.type.has_static_shape or buffer.type.shape[0] % 17:
        message = f"'{operations.STORE_MXFP4}' op needs one buffer of 17 bytes for each block, not {buffer.type}"
        raise Diagnostic(ir.Location.current, message)
    offset = ir.AffineExpr.get_floor_div(ir.AffineExpr.get_dim(0), 32) + buffer.type.shape[0] // 17 * 16
    block = affine.apply(ir.AffineMap.get(1, 0, [offset]), [position])
    ir.Operation.create(operations.STORE_MXFP4, [], [number, buffer, position, buffer, block])


def publish_scalar_functions(module: ir.Module) -> None:
    """Makes the scalar functions of a verified module public, which the old ones were not.

    Upstream passes take every user of a private function for a call, and `--remove-dead-values` aborts on a form.
    """
    for op in operations.form_ops(module):
        for function in operations.scalar_functions(op, operations.form_of(op)).values():
            if "sym_visibility" in function.attributes:
                del function.attributes["sym_visibility"]
