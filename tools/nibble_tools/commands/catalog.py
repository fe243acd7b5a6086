"""`nibble op` and `nibble onnx`: what Nibble knows."""

import json
from argparse import Namespace

import nibble
from nibble.frontends.migraphx import operator_names
from nibble_tools import output
from nibble_tools.commands import AddCommand
from nibble_tools.failures import Status


def register(add_command: AddCommand) -> None:
    parser = add_command("op", "list the graph's operators, or print one's default attributes")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("name", nargs="?", metavar="NAME", help="the operator to print")
    choice.add_argument("-l", "--list", action="store_true", help="list them all (the default)")
    parser.set_defaults(command=op)

    parser = add_command("onnx", "list the ONNX operators that can be read")
    parser.add_argument("-l", "--list", action="store_true", help="list them all (the default)")
    parser.set_defaults(command=onnx)


def op(arguments: Namespace) -> Status:
    if arguments.name is None:
        output.say("\n".join(operator_names()))
    else:
        output.say(json.dumps(nibble.op(arguments.name).values()))
    return Status.SUCCESS


def onnx(arguments: Namespace) -> Status:
    output.say("\n".join(nibble.get_onnx_operators()))
    return Status.SUCCESS
