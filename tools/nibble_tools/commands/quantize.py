"""`nibble quantize`."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from nibble import Error
from nibble.devtools.quantization.recipe import Activations, Method, Recipe
from nibble.programs import documents
from nibble.targets import default_target, get_target
from nibble_tools import output, tensors
from nibble_tools.commands import AddCommand
from nibble_tools.failures import Status
from nibble_tools.options.program import add_reading_options, file_name, import_options


def register(add_command: AddCommand) -> None:
    parser = add_command("quantize", "write an ONNX model with MXFP4 weights, and report what that costs")
    add_reading_options(parser)
    parser.add_argument("-o", dest="output", type=Path, required=True, metavar="OUT", help="the ONNX file to write")
    parser.add_argument("--target", metavar="T", help="for which to report the products that use native fp4")
    group = parser.add_argument_group("quantising")
    default = "gptq with --calibration, and otherwise floor"
    group.add_argument("--method", choices=list(map(str, Method)), help=f"how weights are rounded ({default})")
    group.add_argument("--activations", choices=list(map(str, Activations)), help="quantise activations too, to this")
    add_list = partial(group.add_argument, nargs="+", action="extend", default=[])
    add_list("--include", metavar="PATTERN", help="only layers with this in the name of their node or weights")
    add_list("--exclude", metavar="PATTERN", help="no such layers; * and ? are wildcards")
    add_list("--calibration", metavar="FILE", help="typical inputs: each .npz holds an array for every input")
    parser.set_defaults(command=quantize)


def quantize(arguments: Namespace) -> Status:
    from rich.console import Console
    from rich.progress import track

    from nibble.devtools.quantization import workflow
    from nibble.frontends.onnx.model import Model
    from nibble.frontends.onnx.source import read

    calibrated = bool(arguments.calibration)
    recipe = Recipe.of(arguments.method, arguments.activations, arguments.include, arguments.exclude, calibrated)
    target = default_target() if arguments.target is None else get_target(arguments.target)
    if arguments.output == Path("-") or not arguments.output.absolute().parent.is_dir():
        raise Error(f"-o must name a file in a folder that exists, not {str(arguments.output)!r}")
    content, options = documents.fetch(arguments.file), import_options(arguments)
    if not documents.is_onnx(content, file_name(arguments)):
        raise Error("only an ONNX model can be quantised, and this is not one")

    source = read(content, options)
    batches = [tensors.read_inputs(file, Model(source, options).inputs) for file in arguments.calibration]
    console = Console(stderr=True)
    progress = partial(track, description="rounding", console=console, transient=True, disable=not console.is_terminal)
    result = workflow.quantize(source, recipe, batches, target, options, progress)
    result.save(arguments.output)
    output.table(result.report.table())
    output.say("\n".join(["", *result.report.summary()]))
    return Status.SUCCESS
