"""ONNX Runtime's tensors, types and attributes, to and from NumPy's and ONNX's."""

from collections.abc import Sized
from ctypes import byref, c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p, string_at
from enum import IntEnum

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nibble.frontends.onnx.types import CARRIERS, numpy_type
from nibble.graph import Array
from nibble.provider import abi
from nibble.provider.abi import Handle
from nibble_runtime.errors import Error

_TENSOR = 1
"""The `ONNXType` of a tensor. Other kinds of value include sequences and maps."""


class OrtElementType(IntEnum):
    """`ONNXTensorElementDataType` of the C API. Each member has the name of ONNX's type."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    UINT2 = 24  # ONNX has FLOAT8E8M0 here, and then the two 2-bit types.
    INT2 = 25
    FLOAT8E8M0 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28


_DATA_TYPES = {type.value: TensorProto.DataType.Value(type.name) for type in OrtElementType}


def onnx_data_type(ort_type: int) -> int:
    """ONNX's code for a type of the C API. One that is newer than the table is `UNDEFINED`."""
    return _DATA_TYPES.get(ort_type, TensorProto.UNDEFINED)


class AttributeType(IntEnum):
    INT = 1
    INTS = 2
    FLOAT = 3
    FLOATS = 4
    STRING = 5
    STRINGS = 6
    TENSOR = 8


def _type_and_lens(info: Handle) -> tuple[int, list[int]]:
    code = abi.get("GetTensorElementType", info, of=c_int)
    lens = (c_int64 * abi.get("GetDimensionsCount", info, of=c_size_t))()
    abi.call("GetDimensions", info, lens, len(lens))
    return onnx_data_type(code), list(lens)


def _contents(value: Handle) -> tuple[int, list[int], Array]:
    """A tensor's type, its lengths, and its bytes where they lie."""
    with abi.owned("TensorTypeAndShapeInfo", abi.get("GetTensorTypeAndShape", value)) as info:
        code, lens = _type_and_lens(info)
    size = abi.get("GetTensorSizeInBytes", value, of=c_size_t)
    memory = (c_char * size).from_address(abi.get("GetTensorData", value)) if size else bytearray()
    return code, lens, np.frombuffer(memory, np.uint8)


def array(value: Handle) -> Array:
    """A view of the tensor's memory, or for elements narrower than a byte, a copy with one in each byte."""
    code, lens, data = _contents(value)
    if code in CARRIERS:
        return numpy_helper.to_array(tensor(value)).astype(CARRIERS[code].dtype)
    return data.view(numpy_type(code)).reshape(lens)


def fill(value: Handle, result: Array) -> None:
    """Copies `result` into the tensor, packing elements that are narrower than a byte."""
    code, _, data = _contents(value)
    if code in CARRIERS:
        data[:] = np.frombuffer(numpy_helper.from_array(result.astype(numpy_type(code))).raw_data, np.uint8)
    else:
        np.copyto(data.view(numpy_type(code)).reshape(result.shape), result, "no")


def tensor(value: Handle, name: str = "") -> TensorProto:
    code, lens, data = _contents(value)
    return TensorProto(name=name, data_type=code, dims=lens, raw_data=data.tobytes())


def declaration(value_info: Handle) -> ValueInfoProto:
    """Converts a value's declaration to ONNX. It has no type unless the value is known to be a tensor."""
    name = abi.text("GetValueInfoName", value_info)
    try:
        type_info = abi.get("GetValueInfoTypeInfo", value_info)
    except Error:
        type_info = None
    if not type_info or abi.get("GetOnnxTypeFromTypeInfo", type_info, of=c_int) != _TENSOR:
        return ValueInfoProto(name=name)
    code, lens = _type_and_lens(info := abi.get("CastTypeInfoToTensorInfo", type_info))
    if not abi.invoke("TensorTypeAndShape_HasShape", info, returns=c_bool):
        return helper.make_tensor_value_info(name, code, None)
    abi.call("GetSymbolicDimensions", info, symbols := (c_char_p * len(lens))(), len(lens))
    dims = [n if n >= 0 else symbol.decode(errors="replace") or None for n, symbol in zip(lens, symbols, strict=True)]
    return helper.make_tensor_value_info(name, code, dims)


def attribute(handle: Handle) -> AttributeProto:
    name, type = abi.text("OpAttr_GetName", handle), abi.get("OpAttr_GetType", handle, of=c_int)
    match type:
        case AttributeType.INT | AttributeType.FLOAT:
            [value] = np.frombuffer(_read(handle, type), np.int64 if type == AttributeType.INT else np.float32).tolist()
        case AttributeType.INTS | AttributeType.FLOATS:
            value = np.frombuffer(_read(handle, type), np.int64 if type == AttributeType.INTS else np.float32).tolist()
        case AttributeType.STRING:
            value = _read(handle, type)
        case AttributeType.STRINGS:
            value = _read(handle, type).split(b"\0")[:-1]
        case AttributeType.TENSOR:
            with abi.owned("Value", abi.get("OpAttr_GetTensorAttributeAsOrtValue", handle)) as held:
                value = tensor(held)
        case _:
            raise Error(f"attribute {name!r} is of a kind that stays with ONNX Runtime")
    return helper.make_attribute(name, value, attr_type=getattr(AttributeProto, AttributeType(type).name))


def _read(handle: Handle, type: int) -> bytes:
    """Reads an attribute's bytes. The first call gives no buffer, and so fails with the size that is needed."""
    if status := abi.invoke("ReadOpAttr", handle, type, None, 0, byref(size := c_size_t())):
        abi.invoke("ReleaseStatus", status, returns=None)
    if size.value:
        abi.call("ReadOpAttr", handle, type, data := (c_char * size.value)(), size.value, byref(size))
    return string_at(data, size.value) if size.value else b""


def new_node(node: NodeProto) -> Handle:
    """Creates a node for ONNX Runtime to own. Its attributes must be integers or strings."""
    lists: list[Sized] = [
        (c_char_p * len(node.input))(*map(str.encode, node.input)),
        (c_char_p * len(node.output))(*map(str.encode, node.output)),
        (c_void_p * len(node.attribute))(*map(_new_attribute, node.attribute)),
    ]
    names = map(str.encode, (node.op_type, node.domain, node.name))
    return int(abi.get("CreateNode", *names, *(word for listed in lists for word in (listed, len(listed)))))


def _new_attribute(given: AttributeProto) -> Handle:
    if given.type == AttributeProto.INT:
        return int(abi.get("CreateOpAttr", given.name.encode(), byref(c_int64(given.i)), 1, AttributeType.INT))
    return int(abi.get("CreateOpAttr", given.name.encode(), data := given.s, len(data), AttributeType.STRING))
