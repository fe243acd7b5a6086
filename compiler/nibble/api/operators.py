"""`nibble.op` and `nibble.macro`: operators and groups of instructions, by name and attributes."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Self

from nibble.api.shapes import shape, unwrap_shape
from nibble.frontends.migraphx.operators import Operator, RnnDirection, create_macro, create_operator, plain_attributes
from nibble.frontends.migraphx.tensors import shape_tree
from nibble.graph import ops


class op:
    """An operator with its attributes: `op("transpose", permutation=[1, 0])`."""

    pooling_mode: type[IntEnum] = ops.PoolingMode
    rnn_direction: type[IntEnum] = RnnDirection

    def __init__(self, name: str, **attributes: object) -> None:
        self._op = create_operator(name, {key: _tree(value) for key, value in attributes.items()})

    @classmethod
    def _of(cls, inner: Operator) -> Self:
        made = object.__new__(cls)
        made._op = inner
        return made

    def name(self) -> str:
        return self._op.name

    def values(self) -> dict[str, Any]:
        """The attributes as JSON would hold them: lists, and enums by number."""
        return plain_attributes(self._op)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, op) and self._op == other._op

    def __hash__(self) -> int:
        return hash(self._op)

    def __repr__(self) -> str:
        return _call("op", self.name(), self.values())


class macro:
    """A recipe for several instructions, which `module.add_macro` adds: `macro("gemm", transB=True)`."""

    def __init__(self, name: str, **options: object) -> None:
        self._macro, self._given = create_macro(name, options), list(options)

    def name(self) -> str:
        return self._macro.name

    def options(self) -> dict[str, Any]:
        """The options that the macro was given, without the defaults."""
        return {key: value for key, value in plain_attributes(self._macro).items() if key in self._given}

    def __repr__(self) -> str:
        return _call("macro", self.name(), self.options())


def _tree(attribute: object) -> object:
    """Encodes an attribute for MIGraphX's forms, in which a nested shape or operator is a map."""
    match attribute:
        case shape():
            return shape_tree(unwrap_shape(attribute))
        case op():
            return {"name": attribute.name(), "operator": attribute.values()}
        case list() | tuple() if any(isinstance(item, op) for item in attribute):
            return list(map(_tree, attribute))
    return attribute


def _call(function: str, name: str, keywords: Mapping[str, object]) -> str:
    return f"{function}({', '.join([repr(name), *(f'{key}={value!r}' for key, value in keywords.items())])})"
