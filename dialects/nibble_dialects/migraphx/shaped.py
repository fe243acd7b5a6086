"""The type `!migraphx.shaped`.

rocMLIR writes `<3x7xf16, 7x1>`. An IRDL type can hold only types and attributes, so inside MLIR, and in the generic
form, the same type is `<tensor<3x7xf16>, strided<[7, 1]>>`. A length or a stride that is symbolic is `?`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from math import prod

from mlir import ir

from nibble_runtime.sizes import is_fixed

PREFIX = "!migraphx.shaped"
GENERIC = re.compile(rf"{re.escape(PREFIX)}<tensor<((?:(?:\d+|\?)x)*)(\w+)>, strided<\[((?:(?:\d+|\?)(?:, )?)*+)\]>>")

OPEN = -1
"""What a `?` is read as."""

MAX_DIGITS = 18
"""The most digits in a length or a stride, such that any fits in 64 bits."""

FP4 = "f4E2M1FN"
CARRIER = "f8E4M3FN"
"""The type that, besides being real fp8, carries pairs of fp4 numbers to `migraphx.unpack`."""

FP8 = (CARRIER, "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ")
INT8 = ("i8", "si8", "ui8")
INT4 = ("i4", "si4", "ui4")


def numbers(text: str) -> tuple[int, ...]:
    return tuple(OPEN if word == "?" else int(word) for word in re.findall(r"\d+|\?", text))


def _words(lengths: tuple[int, ...]) -> list[str]:
    return ["?" if n == OPEN or not is_fixed(n) else str(n) for n in lengths]


@dataclass(frozen=True)
class Shaped:
    """A shaped type. `element` is MLIR's name; strides count elements, which are nibbles for the 4-bit types."""

    element: str
    lens: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def standard(element: str, lens: tuple[int, ...]) -> Shaped:
        inner = (lens[axis + 1 :] for axis in range(len(lens)))
        return Shaped(element, lens, tuple(OPEN if OPEN in rest else prod(n or 1 for n in rest) for rest in inner))

    @staticmethod
    def from_generic(text: str) -> Shaped | None:
        """Parses the generic form. None unless `text` is a shaped type with one stride for each length."""
        if match := GENERIC.fullmatch(text):
            shaped = Shaped(match[2], numbers(match[1]), numbers(match[3]))
            return shaped if len(shaped.strides) == shaped.rank else None
        return None

    @staticmethod
    def of(value: ir.Value) -> Shaped:
        """The type of an operand or a result of a verified operation of the dialect."""
        shaped = Shaped.from_generic(str(value.type))
        assert shaped, f"{value.type} is not a shaped type"
        return shaped

    @property
    def rank(self) -> int:
        return len(self.lens)

    @property
    def is_open(self) -> bool:
        """Whether it has a `?`."""
        return OPEN in self.lens or OPEN in self.strides

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("f", "bf", "tf"))

    @property
    def tensor(self) -> str:
        return f"tensor<{self._dimensions}>"

    @property
    def generic(self) -> str:
        return f"{PREFIX}<{self.tensor}, strided<[{', '.join(_words(self.strides))}]>>"

    @property
    def type(self) -> ir.Type:
        """The MLIR type, in the current context."""
        return ir.Type.parse(self.generic)

    def with_element(self, element: str) -> Shaped:
        return replace(self, element=element)

    def __str__(self) -> str:
        """The type in rocMLIR's short spelling."""
        return f"<{self._dimensions}, {'x'.join(_words(self.strides))}>" if self.lens else f"<{self.element}>"

    @property
    def _dimensions(self) -> str:
        return "x".join([*_words(self.lens), self.element])
