"""ONNX's types in the graph's terms.

The graph has no element narrower than a byte, so ONNX's 2-bit and 4-bit numbers are held in a carrier: the byte-wide
type that has all their values. `data_type` remembers what such a value really is.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from nibble.graph import ElementType, Value, ops
from nibble_runtime.errors import Error

ELEMENT_TYPES: dict[int, ElementType] = {
    helper.np_dtype_to_tensor_dtype(type.dtype): type for type in ElementType if type is not ElementType.FP4X2
}

CARRIERS: dict[int, ElementType] = {
    TensorProto.UINT2: ElementType.U8,
    TensorProto.INT2: ElementType.I8,
    TensorProto.UINT4: ElementType.U8,
    TensorProto.INT4: ElementType.I8,
    TensorProto.FLOAT4E2M1: ElementType.E4M3FN,
}

_DATA_TYPES = {type: code for code, type in ELEMENT_TYPES.items()}


@dataclass(frozen=True, eq=False, repr=False)
class _Carried(Value):
    """A value in a carrier type, with ONNX's code for the narrow type that it stands for."""

    code: int = field(kw_only=True)


@dataclass(frozen=True)
class TensorSequence:
    """An ONNX sequence. Its length is fixed at import, so it never reaches the graph."""

    tensors: tuple[Value, ...]


Item = Value | TensorSequence | None
"""What a name in a model stands for. An optional is its contents, or None."""


class UnsupportedType(Error):
    def __init__(self, name: str) -> None:
        super().__init__(f"the type {name} is not supported")
        self.name = name


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"number {code}"


def element_type(code: int) -> ElementType:
    """The type that holds ONNX's type `code`."""
    if found := ELEMENT_TYPES.get(code) or CARRIERS.get(code):
        return found
    raise UnsupportedType(type_name(code))


def data_type(x: Value) -> int:
    """ONNX's code for the type of `x`."""
    return x.code if isinstance(x, _Carried) else _DATA_TYPES[x.type]


def as_data_type(x: Value, code: int) -> Value:
    """`x`, which already holds only numbers of ONNX's type `code`, marked as having that type."""
    assert x.type is element_type(code)
    if data_type(x) == code:
        return x
    x = ops.Identity()(x)
    return _Carried(x.op, x.inputs, x.shape, code=code) if code in CARRIERS else x


def numpy_type(code: int) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(code)


def bit_width(code: int) -> int:
    if code not in CARRIERS:
        return 8 * element_type(code).size
    return (ml_dtypes.finfo if CARRIERS[code].is_float else ml_dtypes.iinfo)(numpy_type(code)).bits


def limits(code: int) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if code not in CARRIERS:
        return element_type(code).limits
    info = (ml_dtypes.finfo if CARRIERS[code].is_float else ml_dtypes.iinfo)(numpy_type(code))
    return float(info.min), float(info.max)
