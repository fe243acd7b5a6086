"""Reads and prints modules, in rocMLIR's syntax or the generic one."""

from dataclasses import replace

from mlir import ir

from nibble_dialects import migraphx
from nibble_dialects.diagnostics import Diagnostic, Message
from nibble_dialects.kernel import upgrade
from nibble_dialects.limits import check_limits
from nibble_dialects.registry import load_dialect, register, verify
from nibble_dialects.source import Rewritten, SourceText
from nibble_dialects.traversal import blocks, walk

_UNNAMED = "-"
"""What MLIR calls the text that `Module.parse` is given."""


def parse(text: str, filename: str = "<stdin>") -> ir.Module:
    """Parses and verifies a module in the current context, with locations in `filename`. Raises `Diagnostic`."""
    register(ir.Context.current)
    source = SourceText(text.removeprefix("\ufeff"), filename.encode(errors="replace").decode())
    check_limits(source)
    generic = migraphx.to_generic(source)
    readable = upgrade.renamed(generic.result.text)
    if is_old := readable != generic.result.text:
        load_dialect(ir.Context.current, upgrade.LEGACY_DEFINITION)
    try:
        module = ir.Module.parse(readable)
        _relocate(module, generic)
        if is_old:
            upgrade.upgrade(module)
        verify(module)
        upgrade.publish_scalar_functions(module)
    except ir.MLIRError as error:
        messages = Diagnostic.of(error).messages
        raise Diagnostic.joining([_as_written(message, generic) for message in messages]) from None
    except Diagnostic as diagnostic:
        raise diagnostic.in_file(source.filename) from None
    return module


def to_text(module: ir.Module | ir.Operation, generic: bool = False, debug: bool = False) -> str:
    """Prints a module: if `generic`, as stock MLIR reads it with our IRDL file; if `debug`, with locations."""
    text: str = module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=debug)
    return (text if generic else migraphx.to_custom(text)).rstrip("\n") + "\n"


def _as_written(message: Message, generic: Rewritten) -> Message:
    """Restates MLIR's message about the generic text with the source's position and its spelling of types."""
    place = message.place
    if place.filename == _UNNAMED:
        place = generic.original(place.line, place.column)
    place = replace(place, filename=place.filename or generic.source.filename)
    return replace(message, place=place, text=migraphx.to_custom(message.text))


def _relocate(module: ir.Module, generic: Rewritten) -> None:
    """Makes the locations that MLIR took from the generic text point into the source."""

    def moved(location: ir.Location) -> ir.Location:
        if not location.is_a_file() or location.filename != _UNNAMED:
            return location
        place = generic.original(location.start_line, location.start_col)
        return ir.Location.file(place.filename, place.line, place.column)

    for op in walk(module.operation):
        op.location = moved(op.location)
        for block in blocks(op):
            for argument in block.arguments:
                argument.set_location(moved(argument.location))
