"""The options that print or save a program in one of MIGraphX's formats."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nibble import text
from nibble.frontends import migraphx
from nibble.graph import Module, ops
from nibble.plan.fusing import fused_stage
from nibble.programs.documents import Document, saved_graph
from nibble.programs.sources import Fixed, Precompiled
from nibble.targets import REFERENCE
from nibble.text.graphviz import to_graphviz
from nibble_runtime.saved import SavedProgram
from nibble_tools import output
from nibble_tools.options import deploy
from nibble_tools.options.program import choose_target, choose_targets

_BY_SUFFIX = {".nib": "binary", ".mxr": "binary", ".json": "json", ".py": "py"}


def add_format_options(parser: ArgumentParser, compiled: bool = True) -> None:
    """Adds the formats. `-g` is short for `--graphviz` unless the command has a use of its own for it."""
    graphviz = ["--graphviz"] if parser.get_default("debug") is not None else ["-g", "--graphviz"]
    formats = [
        (["--text"], "its launches" if compiled else "graph text"),
        (["--binary"], "a saved program" if compiled else "MIGraphX's .mxr, or a saved program if OUT ends in .nib"),
        (["--json"], "its graph, as MIGraphX's JSON"),
        (["--python", "--py"], "a script that builds its graph"),
        (graphviz, "its graph, in Graphviz's language"),
    ]
    group = parser.add_argument_group(f"writing the {'compiled ' * compiled}program")
    choice = group.add_mutually_exclusive_group()
    for flags, summary in formats:
        choice.add_argument(*flags, dest="format", action="store_const", const=flags[-1][2:], help=summary)
    group.add_argument("--brief", action="store_true", help="draw only the operators' names")


def add_copy_options(parser: ArgumentParser, *flags: str, compiled: bool = True) -> None:
    """Adds the options of a command that writes its program only if asked to."""
    add_format_options(parser, compiled)
    parser.add_argument(*flags, dest="copy", metavar="OUT", help=f"also save the {'compiled ' * compiled}program")
    parser.set_defaults(write=write_compiled if compiled else write_uncompiled)
    parser.set_defaults(debug=False, batch_sizes=None, max_dynamic_batch=None)  # As `compile` has them.


def write_copy(document: Document, arguments: Namespace) -> None:
    if arguments.format is not None or arguments.copy is not None:
        arguments.write(document, arguments, arguments.copy)


def write_uncompiled(document: Document, arguments: Namespace, destination: str | None) -> None:
    suffix = Path(destination or "").suffix
    format = arguments.format or _BY_SUFFIX.get(suffix, "text")
    if isinstance(document.source, Precompiled) and format == "text":
        _write_launches(SavedProgram(document.source.executables), destination)
        return
    module = document.source.graph()
    if format == "text":
        output.write_listing(text.Listing(module, _stage(module), document.target), destination)
    elif format == "graphviz":
        output.write(to_graphviz(module, arguments.brief), destination)
    elif format == "binary" and destination and suffix == ".nib":
        output.write_saved(saved_graph(module), destination)
    elif format == "binary":
        output.write(migraphx.to_msgpack(module), destination)
    else:
        output.write((migraphx.to_json if format == "json" else migraphx.to_python)(module), destination)


def write_compiled(document: Document, arguments: Namespace, destination: str | None) -> None:
    if arguments.format in ("json", "py", "graphviz"):  # These cannot hold machine code.
        module, target = document.source.graph(), choose_target(arguments, document)
        fused = module if target is REFERENCE else fused_stage(module, target, arguments.fast_math)
        write_uncompiled(Document(Fixed(fused)), arguments, destination)
        return
    program = deploy.saved_program(document.source, choose_targets(arguments, document), arguments)
    if arguments.format != "text":
        output.write_saved(program, "-" if destination is None else destination)
    elif program.executables:
        _write_launches(program, destination)
    else:
        write_uncompiled(document, arguments, destination)


def _write_launches(program: SavedProgram, destination: str | None) -> None:
    output.write("\n".join(map(text.show_executable, program.executables)), destination)


def _stage(module: Module) -> str:
    return "fused" if any(isinstance(value.op, ops.KernelCall) for value in module.values) else "program"
