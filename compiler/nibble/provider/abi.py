"""Calls ONNX Runtime's C API, which is tables of functions. Every argument that is used here is one machine word."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_size_t, c_void_p, cast
from typing import Any

from nibble.provider.shim import API_VERSION
from nibble_runtime.errors import Error

Handle = int

POSITIONS = {
    "OrtApi": {
        "CreateStatus": 0,
        "GetErrorMessage": 2,
        "CastTypeInfoToTensorInfo": 55,
        "GetOnnxTypeFromTypeInfo": 56,
        "GetTensorElementType": 60,
        "GetDimensionsCount": 61,
        "GetDimensions": 62,
        "GetSymbolicDimensions": 63,
        "GetTensorTypeAndShape": 65,
        "KernelContext_GetInput": 90,
        "KernelContext_GetOutput": 91,
        "ReleaseStatus": 93,
        "ReleaseValue": 96,
        "ReleaseTensorTypeAndShapeInfo": 99,
        "CreateOpAttr": 211,
        "ReadOpAttr": 272,
        "GetValueInfoName": 289,
        "GetValueInfoTypeInfo": 290,
        "GetModelEditorApi": 291,
        "GetKeyValuePairs": 298,
        "ReleaseKeyValuePairs": 300,
        "HardwareDevice_Type": 307,
        "GetEpApi": 317,
        "GetTensorSizeInBytes": 318,
        "ValueInfo_GetInitializerValue": 326,
        "ValueInfo_IsConstantInitializer": 331,
        "Graph_GetModelPath": 334,
        "Graph_GetNumOperatorSets": 336,
        "Graph_GetOperatorSets": 337,
        "Graph_GetNumInputs": 338,
        "Graph_GetInputs": 339,
        "Graph_GetNumOutputs": 340,
        "Graph_GetOutputs": 341,
        "Graph_GetNumInitializers": 342,
        "Graph_GetInitializers": 343,
        "Graph_GetNumNodes": 344,
        "Graph_GetNodes": 345,
        "Graph_GetParentNode": 346,
        "Node_GetName": 349,
        "Node_GetOperatorType": 350,
        "Node_GetDomain": 351,
        "Node_GetNumInputs": 353,
        "Node_GetInputs": 354,
        "Node_GetNumOutputs": 355,
        "Node_GetOutputs": 356,
        "Node_GetNumImplicitInputs": 357,
        "Node_GetImplicitInputs": 358,
        "Node_GetNumAttributes": 359,
        "Node_GetAttributes": 360,
        "OpAttr_GetTensorAttributeAsOrtValue": 362,
        "OpAttr_GetType": 363,
        "OpAttr_GetName": 364,
        "Node_GetNumSubgraphs": 365,
        "Node_GetSubgraphs": 366,
        "Node_GetEpName": 368,
        "GetTensorData": 378,
        "GetSessionOptionsConfigEntries": 379,
        "TensorTypeAndShape_HasShape": 390,
    },
    "OrtEpApi": {"CreateEpDevice": 0, "EpGraphSupportInfo_AddNodesToFuse": 2},
    "OrtModelEditorApi": {"CreateNode": 6},
}
"""The position of each function in its table of the C API."""

_addresses: dict[str, int] = {}


def connect(api_base: Handle) -> None:
    _read_table("OrtApi", CFUNCTYPE(c_void_p, c_size_t)(cast(api_base, POINTER(c_void_p))[0])(API_VERSION))
    _read_table("OrtEpApi", invoke("GetEpApi"))
    _read_table("OrtModelEditorApi", invoke("GetModelEditorApi"))


def _read_table(name: str, address: Handle) -> None:
    table = cast(address, POINTER(c_void_p))
    _addresses.update({function: table[position] for function, position in POSITIONS[name].items()})


def invoke(name: str, *arguments: object, returns: Any = c_void_p) -> Any:
    return CFUNCTYPE(returns, *[c_void_p] * len(arguments))(_addresses[name])(*arguments)


def call(name: str, *arguments: object) -> None:
    """Calls an API function that returns a status, and raises `Error` if it fails."""
    if status := invoke(name, *arguments):
        message = invoke("GetErrorMessage", status, returns=c_char_p).decode(errors="replace")
        invoke("ReleaseStatus", status, returns=None)
        raise Error(f"ONNX Runtime's {name} failed: {message}")


def get(name: str, *arguments: object, of: Any = c_void_p) -> Any:
    """Calls an API function whose last argument points to its result, and returns that result."""
    call(name, *arguments, byref(result := of()))
    return result.value


def text(name: str, handle: Handle) -> str:
    return str((get(name, handle, of=c_char_p) or b"").decode(errors="backslashreplace"))


def items(name: str, handle: Handle) -> list[Handle]:
    """Fetches a list through a pair of functions such as `Graph_GetNumNodes` and `Graph_GetNodes`. A gap is None."""
    if not (count := get(name.replace("_Get", "_GetNum"), handle, of=c_size_t)):
        return []
    call(name, handle, found := (c_void_p * count)(), count)
    return list(found)


@contextmanager
def owned(kind: str, handle: Handle) -> Iterator[Handle]:
    try:
        yield handle
    finally:
        invoke(f"Release{kind}", handle, returns=None)
