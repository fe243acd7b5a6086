"""`nibble explain`."""

from argparse import Namespace
from pathlib import Path

from nibble import Error
from nibble.compilation.compiler import Options
from nibble_tools import output
from nibble_tools.commands import AddCommand
from nibble_tools.failures import Status
from nibble_tools.options.program import add_file_options, add_target_options, choose_target, file_name, load


def register(add_command: AddCommand) -> None:
    parser = add_command("explain", "write an HTML page of the fused graph, and of each kernel's plan and stages")
    add_file_options(parser)
    add_target_options(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="default: FILE's stem.html")
    parser.set_defaults(command=explain)


def explain(arguments: Namespace) -> Status:
    from nibble.devtools.explanation.page import render
    from nibble.devtools.explanation.report import report_on

    document, file = load(arguments), Path(file_name(arguments))
    destination = f"{file.stem.strip('<>')}.html" if arguments.output is None else arguments.output
    if Path(destination).resolve() == file.resolve():
        raise Error(f"the page would overwrite {destination}; name another file with -o")
    graph, target = document.source.graph(), choose_target(arguments, document)
    output.write(render(report_on(graph, target, Options(fast_math=arguments.fast_math)), file.name), destination)
    if arguments.output is None:
        output.note(f"explained for {target.name} in {destination}")
    return Status.SUCCESS
