"""Makes the tree that MIGraphX saves, from modules that hold only its own operators."""

from collections.abc import Iterator

from nibble.frontends.migraphx.blocks import MAIN, InstructionBlock, MigraphxInstruction
from nibble.frontends.migraphx.encodings import Tree
from nibble.frontends.migraphx.operators import plain_attributes
from nibble.frontends.migraphx.reading import VERSION
from nibble.frontends.migraphx.tensors import shape_tree, tensor_tree
from nibble.graph import Shape, Value, ops

MIGRAPHX_VERSION = "2.16.0"
"""The release whose source this follows."""


def program_tree(main: InstructionBlock) -> Tree:
    names = instruction_names(main)
    modules = {
        block.name: {"name": block.name, "nodes": [_node(x, names) for x in block]} for block in main.with_modules()
    }
    return {"version": VERSION, "migraphx_version": MIGRAPHX_VERSION, "targets": [], "contexts": [], "modules": modules}


def instruction_names(main: InstructionBlock) -> dict[MigraphxInstruction, str]:
    """Each instruction's name, as in the text form. A name that a parameter has taken gets a prime."""
    names: dict[MigraphxInstruction, str] = {}
    taken: set[str] = set()
    for instruction, name in (pair for block in main.with_modules() for pair in _wanted_names(block)):
        while name in taken:
            name += "'"
        taken.add(name)
        names[instruction] = name
    return names


def _wanted_names(block: InstructionBlock) -> Iterator[tuple[MigraphxInstruction, str]]:
    prefix = "" if block.name == MAIN else f"{block.name}:"
    for position, x in enumerate(block):
        yield x, prefix + (x.op.parameter if isinstance(x.op, ops.Parameter) else f"@{position}")


def _result_shape(instruction: MigraphxInstruction) -> Shape | tuple[Shape, ...] | None:
    result = instruction.result
    return result.shape if isinstance(result, Value) else None if result is None else tuple(x.shape for x in result)


def _node(instruction: MigraphxInstruction, names: dict[MigraphxInstruction, str]) -> Tree:
    node = {
        "output": names[instruction],
        "name": instruction.op.name,
        "shape": shape_tree(_result_shape(instruction)),
        "normalized": False,
        "operator": plain_attributes(instruction.op),
        "inputs": [names[x] for x in instruction.inputs],
    }
    if isinstance(instruction.op, ops.Literal) and isinstance(instruction.result, Value):
        node["literal"] = tensor_tree(instruction.result)
    if instruction.modules:
        node["module_inputs"] = [module.name for module in instruction.modules]
    if instruction.symbols:
        node["debug_symbols"] = list(instruction.symbols)
    return node
