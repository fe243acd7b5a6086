"""The pass `llvm-add-debug-info`: line tables in which each node of the model is a file.

So a node's name stands beside its instructions in the assembly, and in whatever reads DWARF. What has no node, but
was read from MLIR text, keeps its file and line.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from nibble.lowering.module_attributes import target_of
from nibble_dialects.diagnostics import SourceLocation
from nibble_dialects.traversal import blocks, walk
from nibble_runtime.executable import Platform

DEBUG_INFO = "llvm-add-debug-info"


def add_debug_info(module: ir.Module) -> None:
    platform = target_of(module).platform
    for function in walk(module.operation):
        if isinstance(function.opview, llvm.LLVMFuncOp) and function.opview.body.blocks and not _has_scope(function):
            _describe(function, platform)


def _has_scope(function: ir.Operation) -> bool:
    return "#llvm.di_subprogram" in str(function.location)


def _describe(function: ir.Operation, platform: Platform) -> None:
    symbol = function.attributes["sym_name"].value
    lines = {op: _line(SourceLocation.of(op.location), symbol) for op in walk(function)}
    files = list(dict.fromkeys(file for file, _, _ in lines.values()))
    subprogram, *scopes = _scopes(symbol, files, platform)
    scope_of = dict(zip(files, scopes, strict=True))
    for op, (file, line, column) in lines.items():
        location = ir.Location.file(file, line, column)
        op.location = ir.Location.fused([location], subprogram if op == function else scope_of[file])
        for block in blocks(op):
            for argument in block.arguments:
                argument.set_location(ir.Location.unknown())


def _line(place: SourceLocation, symbol: str) -> tuple[str, int, int]:
    if place.node:
        return place.node, 1, 0
    return (place.filename, place.line, place.column) if place.filename else (symbol, 0, 0)


def _scopes(symbol: str, files: Sequence[str], platform: Platform) -> list[ir.Attribute]:
    """Builds the function's scope, then one for each file. Only if parsed together can they share an identity."""

    def file(name: str) -> str:
        return f'<{ir.StringAttr.get(_legible(name, platform))} in "">'

    kind = "DebugDirectivesOnly" if platform is Platform.NVIDIA else "LineTablesOnly"  # Or CUDA would not optimise.
    unit = (
        f"<id = distinct[0]<>, sourceLanguage = DW_LANG_C, file = {file(symbol)}, isOptimized = true,"
        f" emissionKind = {kind}>"
    )
    subprogram = (
        f"#llvm.di_subprogram<id = distinct[1]<>, compileUnit = {unit}, name = {ir.StringAttr.get(symbol)},"
        f' file = {file(files[0])}, line = 1, scopeLine = 1, subprogramFlags = "Definition|Optimized", type = <>>'
    )
    scopes = [f"#llvm.di_lexical_block_file<scope = {subprogram}, file = {file(x)}, discriminator = 0>" for x in files]
    return list(ir.Attribute.parse(f"[{', '.join([subprogram, *scopes])}]"))


def _legible(name: str, platform: Platform) -> str:
    """Escapes a file's name as in a URL. LLVM copies it into comments as it is, and PTX takes only plain ASCII."""

    def is_plain(character: str) -> bool:
        fits = platform is not Platform.NVIDIA or (character.isascii() and character not in '"\\')
        return fits and character.isprintable()

    return "".join(c if is_plain(c) else "".join(f"%{byte:02X}" for byte in c.encode()) for c in name)
