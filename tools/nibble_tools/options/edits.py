"""The options that change a program once it is read."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial, reduce

from nibble.graph import excerpts
from nibble.passes.migraphx_names import optimize
from nibble.passes.precision import narrow_floats
from nibble.passes.rewriting import Pass
from nibble.passes.tracing import run_graph_pass
from nibble.programs.documents import Document
from nibble.programs.sources import Fixed
from nibble_tools.options.named_passes import named_pass
from nibble_tools.options.word_lists import at_least


def add_editing_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("changing the program", "in this order")
    add_count = partial(group.add_argument, type=at_least(0), default=0, metavar="N")
    add_count("-t", "--trim", help="cut N instructions off the end, @return among them")
    add_count("-s", "--trim-size", help="keep only the last N, and make inputs of what they read")
    group.add_argument("--replace-literals", action="store_true", help="make an input of each literal")
    group.add_argument("-O", "--optimize", action="store_true", help="simplify, and fold constants")
    summary = "run a graph pass, as in 'simplify_qdq{use_mx_quant=true}'; repeatable"
    group.add_argument(
        "-p", "--apply-pass", type=named_pass, action="append", default=[], metavar="NAME[{OPTIONS}]", help=summary
    )


def edited(arguments: Namespace, document: Document) -> Document:
    if arguments.trim or arguments.trim_size or arguments.replace_literals:
        document = _excerpt(arguments, document)
    return reduce(transformed, _changes(arguments), document)


def transformed(document: Document, change: Pass) -> Document:
    source = document.source.transformed(partial(run_graph_pass, change))
    return replace(document, source=source, named_target=document.target)


def _excerpt(arguments: Namespace, document: Document) -> Document:
    """Cuts out an excerpt of a program. It has other inputs or outputs, so it is no longer the model that was read."""
    module = excerpts.trim(document.source.graph(), arguments.trim, arguments.trim_size)
    if arguments.replace_literals:
        module = excerpts.replace_literals(module)
    return Document(Fixed(module), document.stage, document.target)


def _changes(arguments: Namespace) -> list[Pass]:
    narrowing = [partial(narrow_floats, type=arguments.narrow_type)] if arguments.narrow_type else []
    optimizing = [partial(optimize, fast_math=getattr(arguments, "fast_math", True))] if arguments.optimize else []
    return [*narrowing, *optimizing, *arguments.apply_pass]
