"""How the graph's element types are spelt in MLIR."""

from nibble.graph import ElementType, Shape
from nibble_dialects.migraphx import Shaped
from nibble_dialects.migraphx.shaped import CARRIER, FP4, INT4

TYPE_MARK = "nibble.type"
"""On an argument or a literal, the graph's name for a type that its spelling and its uses would not reveal."""

_OWN_SPELLINGS = {
    ElementType.F16: "f16",
    ElementType.BF16: "bf16",
    ElementType.F32: "f32",
    ElementType.F64: "f64",
    ElementType.I8: "si8",
    ElementType.I16: "si16",
    ElementType.I32: "si32",
    ElementType.I64: "si64",
    ElementType.U8: "ui8",
    ElementType.U16: "ui16",
    ElementType.U32: "ui32",
    ElementType.U64: "ui64",
    ElementType.E4M3FN: "f8E4M3FN",
    ElementType.E4M3FNUZ: "f8E4M3FNUZ",
    ElementType.E5M2: "f8E5M2",
    ElementType.E5M2FNUZ: "f8E5M2FNUZ",
    ElementType.E8M0: "f8E8M0FNU",
}

SPELLINGS = _OWN_SPELLINGS | {ElementType.BOOL: "si8", ElementType.FP4X2: CARRIER}

NIBBLES = (FP4, *INT4)

HOLDERS = {
    **{spelling: type for type, spelling in _OWN_SPELLINGS.items()},
    **{spelling[1:]: type for type, spelling in _OWN_SPELLINGS.items() if spelling.startswith("si")},
    **{FP4: ElementType.E4M3FN, "i4": ElementType.I8, "si4": ElementType.I8, "ui4": ElementType.U8},
}
"""The type that holds the numbers of each MLIR type. Signless integers are signed, and a nibble takes a byte."""


def shaped(shape: Shape) -> Shaped:
    return Shaped(SPELLINGS[shape.type], shape.lens, shape.strides)


def named_by(label: object, element: str) -> ElementType:
    """Finds the type that a mark or a `target_type` names, if it is spelt `element`; else `element`'s holder."""
    for type in (ElementType.BOOL, ElementType.FP4X2):
        if label in (type.value, type.spelling) and SPELLINGS[type] == element:
            return type
    return HOLDERS[element]
