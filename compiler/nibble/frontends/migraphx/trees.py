"""Reads and writes the tree in which MIGraphX saves a program."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from nibble.builders.limits import MAX_NESTING
from nibble.frontends.migraphx.blocks import MAIN, InstructionBlock, MigraphxInstruction
from nibble.frontends.migraphx.encodings import Tree, field, is_blank, items
from nibble.frontends.migraphx.operators import BuildContext, Operator, create_operator, plain_attributes
from nibble.frontends.migraphx.tensors import read_shape, read_tensor, shape_tree, tensor_tree
from nibble.graph import Shape, Value, ops
from nibble.text.scanner import abridged
from nibble_runtime.errors import Error

VERSION = 8
MIGRAPHX_VERSION = "2.16.0"
"""The release whose source this follows."""

Names = ChainMap[str, MigraphxInstruction]


def read_program(tree: Tree) -> InstructionBlock:
    if "modules" not in tree:
        raise Error("not a program of MIGraphX's: it has no 'modules'")
    if not is_blank(tree.get("targets")) or not is_blank(tree.get("contexts")):
        raise Error(
            "the program was compiled by MIGraphX, whose kernels cannot be read; give its ONNX model, "
            "or save it before compiling, as `migraphx-driver read MODEL --binary -o FILE` does"
        )
    if (version := field(tree, "version", int)) != VERSION:
        raise Error(f"the file is of version {version}, and only {VERSION} can be read; give its ONNX model instead")
    return _ProgramReader(field(tree, "modules", dict)).module(MAIN, ChainMap())


class _NodeError(Error):
    """An error whose message already starts with the module and the node."""


class _ProgramReader:
    def __init__(self, modules: Tree) -> None:
        self.modules, self.context = modules, BuildContext()
        self.finished: dict[str, InstructionBlock] = {}
        self.open: list[str] = []

    def module(self, name: str, outer: Names) -> InstructionBlock:
        """Reads a module where it is first used, so that it sees the names that are defined there."""
        if name in self.open:
            raise Error(f"module {abridged(name)} uses itself")
        if len(self.open) > MAX_NESTING:
            raise Error(f"modules nest deeper than the limit of {MAX_NESTING}")
        if name not in self.finished:
            self.open.append(name)
            self.finished[name] = self.block(name, outer.new_child())
            self.open.pop()
        return self.finished[name]

    def block(self, name: str, names: Names) -> InstructionBlock:
        if not (nodes := items(field(self.modules, name, dict), "nodes", dict)):
            raise Error(f"module {abridged(name)} is missing, or has no nodes")
        block = InstructionBlock(name, self.context)
        for position, node in enumerate(nodes):
            try:
                names[field(node, "output", str)] = self.instruction(node, block, names)
            except _NodeError:
                raise
            except Error as error:
                raise _NodeError(f"module {abridged(name)}, node {position}: {error}") from None
        return block

    def instruction(self, node: Tree, block: InstructionBlock, names: Names) -> MigraphxInstruction:
        if block.returned:
            raise Error("no instruction may follow @return")
        if missing := [name for name in items(node, "inputs", str) if name not in names]:
            raise Error(f"its input {abridged(missing[0])} is not defined before it")
        inputs, symbols = [names[name] for name in items(node, "inputs", str)], items(node, "debug_symbols", str)
        if field(node, "name", str) == "@return":
            return block.set_return(inputs, symbols)
        operator = _operator(node)
        modules = [self.module(name, names) for name in items(node, "module_inputs", str)]
        return block.add(operator, inputs, modules, symbols)


def _operator(node: Tree) -> Operator:
    attributes = field(node, "operator", dict)
    match field(node, "name", str):
        case "@param":
            return ops.Parameter(field(attributes, "parameter", str), read_shape(field(node, "shape", dict)))
        case "@literal" if not field(field(field(node, "literal", dict), "shape", dict), "lens", list):
            return create_operator("undefined", {})
        case "@literal":
            return ops.Literal(*read_tensor(node["literal"]))
        case name:
            return create_operator(name, _filled(attributes, create_operator(name, {}).attributes()))


def _filled(attributes: Tree, defaults: dict[str, Any]) -> Tree:
    """`attributes`, with each blank field as an empty list or as unset, whichever the attribute can be."""
    blanks = {key: () if isinstance(defaults.get(key), tuple) else None for key in attributes}
    return {key: blanks[key] if is_blank(value) else value for key, value in attributes.items()}


def program_tree(main: InstructionBlock) -> Tree:
    """The tree for modules that hold only MIGraphX's own operators."""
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
