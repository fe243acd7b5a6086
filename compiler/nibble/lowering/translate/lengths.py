"""Symbolic lengths in the `migraphx` dialect, whose types say only `?`.

The function declares its symbols. An argument states its lengths as expressions, and so does an attribute such as
`dims`. The lengths of every other value follow by the graph's shape rules.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble.graph import Shape, ShapeError
from nibble.graph.shape import braces, row_major
from nibble_dialects import records
from nibble_dialects.attributes import to_attribute
from nibble_dialects.migraphx import Application, Shaped
from nibble_dialects.migraphx.rules import LENGTHS
from nibble_dialects.migraphx.shaped import OPEN
from nibble_runtime.sizes import Length, Symbol, is_fixed, parse_length

LENS = "nibble.lens"
"""On an argument with a `?` among its lengths, all of them. Without it, a `?` on axis `i` is the symbol `d<i>`."""

STRIDES = "nibble.strides"
"""On an argument or a result with a `?` among its strides, all of them, unless they are row-major."""


def marks_for(shape: Shape, is_argument: bool) -> dict[str, ir.Attribute]:
    """The attributes that an argument or a result of this shape needs beside its type."""
    marks = {LENS: to_attribute(shape.lens)} if is_argument and not is_fixed(*shape.lens) else {}
    is_evident = is_fixed(*shape.strides) or shape.strides == row_major(shape.lens)
    return marks if is_evident else marks | {STRIDES: to_attribute(shape.strides)}


def check_lens(lens: Sequence[int], declared: Shaped) -> None:
    if len(lens) != declared.rank or any(m not in (OPEN, n) for n, m in zip(lens, declared.lens, strict=True)):
        stated = braces("?" if n == OPEN else n for n in declared.lens)
        raise ShapeError(f"gives lengths {braces(lens)}, but its result has {stated}")


class Lengths:
    """Replaces the `?`s and the expressions of one function by symbolic lengths."""

    def __init__(self, function: FuncOp) -> None:
        self.function, self.symbols = function, records.declared_symbols(function)

    def argument(self, number: int, declared: Shaped) -> Shaped:
        if not declared.is_open:
            return declared
        if (lens := self._stated("arg_attrs", number, LENS)) is None:
            lens = tuple(self._unnamed(axis) if n == OPEN else n for axis, n in enumerate(declared.lens))
        return self._with_strides(declared, lens, self._stated("arg_attrs", number, STRIDES))

    def result(self, number: int, declared: Shaped, lens: tuple[int, ...]) -> Shaped:
        if not declared.is_open:
            return declared
        return self._with_strides(declared, lens, self._stated("res_attrs", number, STRIDES))

    def application(self, op: Application) -> Application:
        """Parses the attributes. The result takes the lengths that they state, if they do."""
        if not op.is_symbolic:
            return op
        attributes = op.attributes | {name: self._parsed(op[name]) for name in LENGTHS if name in op.attributes}
        lens = attributes.get("dims", attributes.get("out_lens", op.result.lens))
        return Application(op.operands, replace(op.result, lens=lens), attributes)

    def _unnamed(self, axis: int) -> int:
        if not any(symbol.name == f"d{axis}" for symbol in self.symbols):
            self.symbols += (Symbol(f"d{axis}"),)
        return parse_length(f"d{axis}", self.symbols)

    def _parsed(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._parsed, value))
        return parse_length(value, self.symbols) if isinstance(value, str) else value

    def _stated(self, kind: str, number: int, name: str) -> tuple[int, ...] | None:
        if kind not in self.function.attributes or name not in (marks := self.function.attributes[kind][number]):
            return None
        return records.read(marks[name], tuple[Length, ...], name, least=0, symbols=self.symbols)

    def _with_strides(self, declared: Shaped, lens: tuple[int, ...], strides: tuple[int, ...] | None) -> Shaped:
        check_lens(lens, declared)
        if strides is None:
            strides = tuple(n if m == OPEN else m for n, m in zip(row_major(lens), declared.strides, strict=True))
        return Shaped(declared.element, lens, strides)
