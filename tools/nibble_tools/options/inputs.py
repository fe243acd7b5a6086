"""The options that give a program its inputs."""

import argparse

from nibble.devtools.verification.inputs import complete_inputs
from nibble.graph import Array
from nibble.programs.documents import Document
from nibble_tools import output
from nibble_tools.options.edits import edited
from nibble_tools.options.input_files import GivenInputs
from nibble_tools.options.program import load_as_written, prepared
from nibble_tools.options.word_lists import at_least, named_file


def add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    summary = ".npy, .npz, ONNX .pb, or raw bytes, as in x=x.bin:float32:1024x1536"
    group.add_argument("--input", action="append", default=[], metavar="NAME=FILE[:DTYPE:SHAPE]...", help=summary)
    summary = "an argument that MIGraphX saved"
    group.add_argument("--load-arg", type=named_file, action="append", default=[], metavar="@NAME FILE", help=summary)
    for option, contents in [("--fill0", "zeros"), ("--fill1", "ones")]:
        group.add_argument(option, nargs="+", action="extend", default=[], metavar="NAME", help=f"fill with {contents}")
    group.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="for the inputs that are made up (0)")


def load_with_inputs(arguments: argparse.Namespace, make_up: bool = True) -> tuple[Document, dict[str, Array]]:
    """Loads the program, with its open lengths taken from the files given, and one array for each of its inputs."""
    document, given = load_as_written(arguments), GivenInputs(arguments)
    lens = {name: array.shape for name, array in given.read_files_for(document.shapes()).items()}
    document = edited(arguments, document.fitted(lens))
    source, arrays = document.source, given.read_all(document.shapes(lens))
    inputs = complete_inputs(source, arrays, arguments.seed, document.values) if make_up else source.checked(arrays)
    for name in inputs:
        output.detail(f"input {name!r} is {'given' if name in arrays else 'made up'}")
    return prepared(arguments, document, arrays), inputs
