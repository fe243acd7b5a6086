"""Programs as MIGraphX has them: its operators and modules, its saved forms, and its scripts.

`blocks` builds the graph from MIGraphX's instructions, and `export` goes the other way.
"""

from nibble.frontends.migraphx import encodings, scripts, trees
from nibble.frontends.migraphx.export import exported
from nibble.frontends.migraphx.operators import operator_names
from nibble.frontends.migraphx.tensors import read_argument
from nibble.graph import Module

__all__ = ["operator_names", "read_argument", "to_json", "to_msgpack", "to_python"]


def to_json(module: Module) -> str:
    return encodings.to_json(trees.program_tree(exported(module)))


def to_msgpack(module: Module) -> bytes:
    return encodings.to_msgpack(trees.program_tree(exported(module)))


def to_python(module: Module) -> str:
    return scripts.script(exported(module))
