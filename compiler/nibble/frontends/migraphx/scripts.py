"""Prints a program as the Python that builds it, in the manner of MIGraphX's `to_py`."""

import json
import math
import re
from collections.abc import Iterator

from nibble.frontends.migraphx.blocks import MAIN, RETURN, InstructionBlock, MigraphxInstruction
from nibble.frontends.migraphx.operators import Operator, create_operator, plain_attributes
from nibble.frontends.migraphx.tensors import scalar_shape
from nibble.frontends.migraphx.trees import instruction_names
from nibble.graph import Array, ElementType, Shape, Value, ops

LARGE_LITERAL = 1024
"""The number of elements from which weights are replaced by random ones, as in MIGraphX."""

_TABLE_TYPES = (ElementType.BOOL, ElementType.I32, ElementType.I64)
"""The types of indices and masks, which are kept at any size, as random ones would not even run."""


def script(main: InstructionBlock) -> str:
    """The script for modules that hold only MIGraphX's operators. It lacks the line that imports `migraphx`."""
    return "\n".join(["p = migraphx.program()", *_ScriptPrinter(main).module(main)]) + "\n"


class _ScriptPrinter:
    def __init__(self, main: InstructionBlock) -> None:
        self.names = instruction_names(main)
        self.variables: dict[MigraphxInstruction | InstructionBlock, str] = {}
        self.taken: set[str] = set()

    def declare(self, owner: MigraphxInstruction | InstructionBlock, wanted: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted)
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        self.variables[owner] = name
        return name

    def module(self, block: InstructionBlock) -> Iterator[str]:
        """The lines that build `block`. A module that an instruction uses comes just before that instruction."""
        m = self.declare(block, "m" if block.name == MAIN else f"m_{block.name}")
        yield f"{m} = p.get_main_module()" if block.name == MAIN else f"{m} = p.create_module({_python(block.name)})"
        for x in block:
            for module in x.modules:
                if module not in self.variables:
                    yield from self.module(module)
            if x.op is RETURN:
                yield f"{m}.add_return({self.listed(x.inputs)})"
            else:
                prefix = "p_" if isinstance(x.op, ops.Parameter) else "x_"
                yield f"{self.declare(x, prefix + self.names[x])} = {m}.{self.call(x)}"

    def call(self, x: MigraphxInstruction) -> str:
        match x.op:
            case ops.Parameter(name, shape):
                return f"add_parameter({_python(name)}, {_shape(shape)})"
            case ops.Literal(data) if isinstance(x.result, Value):
                return _literal(data, x.result.shape, len(self.variables))
        modules = f", {self.listed(x.modules)}" if x.modules else ""
        comment = f" # {_shape(x.result.shape)}" if isinstance(x.result, Value) else ""
        return f"add_instruction({_operator(x.op)}, {self.listed(x.inputs)}{modules}){comment}"

    def listed(self, owners: tuple[MigraphxInstruction | InstructionBlock, ...]) -> str:
        return f"[{', '.join(self.variables[owner] for owner in owners)}]"


def _literal(data: Array, shape: Shape, seed: int) -> str:
    if data.size >= LARGE_LITERAL and shape.type not in _TABLE_TYPES:
        return f"add_literal(migraphx.generate_argument({_shape(shape)}, {seed})) # random, in place of the real values"
    numbers = (data.astype(float) if shape.type.is_float else data).ravel().tolist()
    return f"add_literal(migraphx.create_argument({_shape(shape)}, {_python(numbers)}))"


def _operator(op: Operator) -> str:
    defaults = plain_attributes(create_operator(op.name, {}))
    changed = {key: _python(value) for key, value in plain_attributes(op).items()}
    given = [f"{key}={value}" for key, value in changed.items() if value != _python(defaults[key])]
    return f"migraphx.op({', '.join([_python(op.name), *given])})"


def _shape(shape: Shape) -> str:
    needs_strides = not shape.is_standard or shape == scalar_shape(shape.type)
    strides = f", strides={list(shape.strides)}" if needs_strides else ""
    return f'migraphx.shape(type="{shape.type}", lens={list(shape.lens)}{strides})'


def _python(item: object) -> str:
    match item:
        case list():
            return f"[{', '.join(map(_python, item))}]"
        case dict():
            return "{" + ", ".join(f"{_python(key)}: {_python(value)}" for key, value in item.items()) + "}"
        case float() if not math.isfinite(item):
            return f'float("{item}")'
        case str() if item.isascii():
            return json.dumps(item)
    return ascii(item)
