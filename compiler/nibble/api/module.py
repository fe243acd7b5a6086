"""`nibble.instruction_ref` and `nibble.module`: a graph built one instruction at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from nibble import text
from nibble.api import operators, shapes
from nibble.api.arguments import argument
from nibble.frontends.migraphx.blocks import RETURN, InstructionBlock, MigraphxInstruction
from nibble.frontends.migraphx.operators import SOURCES, Composite, tensors_of
from nibble.graph import Value, ops
from nibble.graph.shape import laid_out
from nibble_runtime.errors import Error

Symbols = Iterable[str]


class instruction_ref:
    """One instruction of a module, as the module's `add_` methods return it."""

    def __init__(self, blocks: Sequence[InstructionBlock], instruction: MigraphxInstruction) -> None:
        self._blocks, self._instruction = blocks, instruction

    def name(self) -> str:
        return self._instruction.op.name

    def inputs(self) -> list[instruction_ref]:
        return [instruction_ref(self._blocks, x) for x in self._instruction.inputs]

    def outputs(self) -> list[instruction_ref]:
        """The instructions, in any module, that take this one as an input."""
        users = (x for block in self._blocks for x in block if self._instruction in x.inputs)
        return [instruction_ref(self._blocks, x) for x in users]

    def get_literal(self) -> argument:
        if not isinstance(literal := self._instruction.op, ops.Literal):
            raise Error(f"{self.name()} is not a literal")
        return argument._of(laid_out(literal.data, tensors_of(self._instruction.result)[0].shape), literal.type)

    def get_debug_symbols(self) -> set[str]:
        return set(self._instruction.symbols)

    def shape(self) -> shapes.shape:
        result = self._instruction.known_result()
        if isinstance(result, Value):
            return shapes.shape._of(result.shape)
        return shapes.TupleShape(x.shape for x in result or ())

    def op(self) -> operators.op:
        """The instruction's operator. One that the graph has natively comes with its axes counted from the front."""
        given, result = self._instruction.op, self._instruction.result
        is_own = isinstance(result, Value) and type(result.op) is type(given) and not isinstance(given, SOURCES)
        return operators.op._of(tensors_of(result)[0].op if is_own else given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, instruction_ref) and self._instruction is other._instruction

    def __hash__(self) -> int:
        return hash(self._instruction)

    def __repr__(self) -> str:
        return f"<{self.name()} -> {'?' if self._instruction.is_unknown else self.shape()}>"


class module:
    """A list of instructions. Without `add_return`, its result is the last one added."""

    def __init__(self) -> None:
        self._block = InstructionBlock()
        self._blocks = [self._block]  # Those of the whole program.

    @classmethod
    def _of(cls, block: InstructionBlock, blocks: list[InstructionBlock] | None = None) -> Self:
        made = object.__new__(cls)
        made._block, made._blocks = block, blocks or block.with_modules()
        return made

    def _sibling(self, name: str) -> module:
        if not isinstance(name, str) or any(block.name == name for block in self._blocks):
            raise Error(f"a module's name must be a string that no other module has, not {name!r}")
        self._blocks.append(InstructionBlock(name, self._block.context))
        return module._of(self._blocks[-1], self._blocks)

    def name(self) -> str:
        return self._block.name

    def add_parameter(self, name: str, shape: shapes.shape, debug_symbols: Symbols = ()) -> instruction_ref:
        if not isinstance(name, str):
            raise Error(f"a parameter's name must be a string, not {name!r}")
        parameter = ops.Parameter(name, shapes.unwrap_shape(shape, name))
        return self._ref(self._block.add(parameter, symbols=_symbols(debug_symbols)))

    def add_literal(self, data: ArrayLike, debug_symbols: Symbols = ()) -> instruction_ref:
        """Adds a constant that holds a copy of `data`, which is an argument or an array."""
        contents = argument(data)
        copy, is_scalar = np.array(contents, order="C"), (contents.shape, contents.strides) == ((1,), (0,))
        literal = ops.Literal(np.broadcast_to(copy[0], 1) if is_scalar else copy, contents._type)
        return self._ref(self._block.add(literal, symbols=_symbols(debug_symbols)))

    def add_instruction(
        self,
        op: operators.op,
        args: Sequence[instruction_ref],
        mod_args: Sequence[module] = (),
        debug_symbols: Symbols = (),
    ) -> instruction_ref:
        if not isinstance(op, operators.op) or isinstance(op._op, SOURCES) or op._op is RETURN:
            raise Error(f"expected an operator made with nibble.op, not {op!r}")
        if not isinstance(mod_args, list | tuple) or not all(map(self._is_sibling, mod_args)):
            raise Error("mod_args must be a list of modules that this program's create_module made")
        blocks = [given._block for given in mod_args]
        return self._ref(self._block.add(op._op, self._own(args), blocks, _symbols(debug_symbols)))

    def add_macro(
        self,
        macro: operators.macro,
        args: Sequence[instruction_ref],
        mod_args: Sequence[module] = (),
        debug_symbols: Symbols = (),
    ) -> list[instruction_ref]:
        """Adds the instructions that `macro` stands for, and gives one for each of its results."""
        added = self._block.expand(_composite(macro, mod_args), self._own(args), None, _symbols(debug_symbols))
        return list(map(self._ref, added))

    def insert_macro(
        self,
        ins: instruction_ref,
        macro: operators.macro,
        args: Sequence[instruction_ref],
        mod_args: Sequence[module] = (),
        debug_symbols: Symbols = (),
    ) -> list[instruction_ref]:
        """Inserts the instructions that `macro` stands for before `ins`, and gives one for each of its results."""
        if ins not in list(self):
            raise Error(f"{ins!r} is not an instruction of this module")
        composite = _composite(macro, mod_args)
        added = self._block.expand(composite, self._own(args), ins._instruction, _symbols(debug_symbols))
        return list(map(self._ref, added))

    def add_return(self, args: Sequence[instruction_ref], debug_symbols: Symbols = ()) -> instruction_ref:
        if self._block.returned:
            raise Error("the module already returns; use replace_return")
        return self.replace_return(args, debug_symbols)

    def replace_return(self, args: Sequence[instruction_ref], debug_symbols: Symbols = ()) -> instruction_ref:
        return self._ref(self._block.set_return(self._own(args), _symbols(debug_symbols)))

    def print(self) -> None:
        print(self, end="")

    def __repr__(self) -> str:
        if waited := self._block.waits_for:
            return f"<module: its graph depends on the values of input {', '.join(map(repr, sorted(waited)))}>\n"
        return text.show(text.Listing(self._block.graph()))

    def __iter__(self) -> Iterator[instruction_ref]:
        return map(self._ref, self._block)

    def _ref(self, instruction: MigraphxInstruction) -> instruction_ref:
        return instruction_ref(self._blocks, instruction)

    def _is_sibling(self, other: object) -> bool:
        return isinstance(other, module) and other._blocks is self._blocks

    def _own(self, args: Sequence[instruction_ref]) -> list[MigraphxInstruction]:
        if not isinstance(args, list | tuple):
            raise Error(f"args must be a list of instructions, not {args!r}")
        for arg in args:
            if not isinstance(arg, instruction_ref) or arg._blocks is not self._blocks:
                raise Error(f"{arg!r} is not an instruction of this module")
        return [arg._instruction for arg in args]


def _composite(macro: operators.macro, mod_args: Sequence[module]) -> Composite:
    if not isinstance(macro, operators.macro):
        raise Error(f"expected a macro made with nibble.macro, not {macro!r}")
    if mod_args:
        raise Error(f"{macro.name()} takes no modules, but was given {len(mod_args)}")
    return macro._macro


def _symbols(given: Symbols) -> list[str]:
    if not isinstance(given, list | tuple | set) or not all(isinstance(symbol, str) for symbol in given):
        raise Error(f"debug_symbols must be a list of strings, not {given!r}")
    return sorted(given)
