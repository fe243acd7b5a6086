"""`nibble read` and `nibble params`."""

from argparse import Namespace

from nibble import text
from nibble.api.programs import parameter_shapes
from nibble_tools import output
from nibble_tools.commands import AddCommand
from nibble_tools.failures import Status
from nibble_tools.options import formats
from nibble_tools.options.program import add_file_options, load


def register(add_command: AddCommand) -> None:
    parser = add_command("read", "print or save a program, after any passes")
    add_file_options(parser)
    formats.add_format_options(parser, compiled=False)
    summary = "where to write: text, unless it ends in .nib, .mxr, .json or .py"
    parser.add_argument("-o", "--output", metavar="OUT", help=summary)
    parser.set_defaults(command=read)

    parser = add_command("params", "print each input's name and shape")
    add_file_options(parser)
    parser.set_defaults(command=params)


def read(arguments: Namespace) -> Status:
    formats.write_uncompiled(load(arguments), arguments, arguments.output)
    return Status.SUCCESS


def params(arguments: Namespace) -> Status:
    for name, shape in parameter_shapes(load(arguments).source).items():
        output.say(f"{text.quote(name)}: {shape}")
    return Status.SUCCESS
