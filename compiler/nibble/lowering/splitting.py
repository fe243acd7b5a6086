"""Splits a module into one module for each kernel, so that kernels compile side by side and are cached apart."""

import re
from collections.abc import Iterable, Iterator

from mlir import ir

from nibble.lowering.plan_attribute import DATA, PLAN
from nibble.lowering.signatures import symbols
from nibble_dialects.source import STRING

_REFERENCE = re.compile(rf"{STRING}|(@(?:{STRING}|[\w$.]+))")


def split(module: ir.Module, kernels: Iterable[str]) -> Iterator[ir.Operation]:
    """For each of `kernels`, a module of it and the functions and tables that it needs. This empties `module`."""
    defined = symbols(module)
    names = {str(ir.FlatSymbolRefAttr.get(name)): name for name in defined}
    uses = {name: {names[x] for x in _references(op) if x in names} for name, op in defined.items()}
    on_gpu = {name for name, op in defined.items() if op.operation.parent.name == "gpu.module"}
    store = ir.Module.create()
    for op in defined.values():
        store.body.append(op)
    for name in (PLAN, DATA):
        if name in module.operation.attributes:
            del module.operation.attributes[name]
    for kernel in kernels:
        needed, part = _reached(kernel, uses), module.operation.clone(ip=False)
        host = part.regions[0].blocks[0]
        device = next((op.regions[0].blocks[0] for op in host if op.operation.name == "gpu.module"), host)
        for name in filter(needed.__contains__, defined):
            defined[name].operation.clone(ip=ir.InsertionPoint(device if name in on_gpu else host))
        yield part


def _references(op: ir.OpView) -> list[str]:
    return _REFERENCE.findall(op.operation.get_asm(use_local_scope=True, assume_verified=True))


def _reached(start: str, uses: dict[str, set[str]]) -> set[str]:
    reached, waiting = set(), [start]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += uses[name]
    return reached
