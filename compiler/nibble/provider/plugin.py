"""The provider's callbacks, which ONNX Runtime reaches through `shim.c`."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from inspect import signature
from traceback import format_exc
from typing import Any

from nibble.provider import abi, claiming, shim, values
from nibble.provider.abi import Handle
from nibble.provider.compiling import FusedNode, Provider
from nibble.provider.graphs import OrtGraph, OrtNode
from nibble.provider.shim import API_VERSION
from nibble_runtime.errors import Error

_FAIL = 1
_CPU = 0

_providers: dict[Handle, Provider] = {}
_partitions: dict[Handle, FusedNode] = {}


class _FusionOptions(ctypes.Structure):
    _fields_ = (("ort_version_supported", c_uint32), ("drop_constant_initializers", c_bool))


def _callback(function: Callable[..., None]) -> Any:
    """Wraps a function as a C callback whose arguments are machine words, and whose exceptions become a status."""

    def guarded(*arguments: Handle) -> Handle | None:
        try:
            function(*arguments)
        except BaseException as error:  # Nothing can be raised through ONNX Runtime.
            message = f"Nibble: {error}" if isinstance(error, Error) else f"Nibble: internal error\n{format_exc()}"
            return int(abi.invoke("CreateStatus", _FAIL, message.encode(errors="backslashreplace")))
        return None

    return ctypes.CFUNCTYPE(c_void_p, *[c_size_t] * len(signature(function).parameters))(guarded)


def _words(address: Handle) -> Any:
    return ctypes.cast(address, POINTER(c_size_t))


def _supported_devices(factory: Handle, devices: Handle, count: int, offered: Handle, room: int, used: Handle) -> None:
    """Offers the CPU as the provider's device: whatever the target, tensors come and go in host memory."""
    cpus = [x for x in _words(devices)[:count] if abi.invoke("HardwareDevice_Type", x, returns=c_int) == _CPU]
    _words(used)[0] = min(len(cpus), room, 1)
    if cpus and room:
        _words(offered)[0] = abi.get("CreateEpDevice", factory, cpus[0], None, None)


def _create_provider(
    factory: Handle, devices: Handle, metadata: Handle, count: int, options: Handle, logger: Handle, made: Handle
) -> None:
    keys, texts, size = POINTER(c_char_p)(), POINTER(c_char_p)(), c_size_t()
    with abi.owned("KeyValuePairs", abi.get("GetSessionOptionsConfigEntries", options)) as entries:
        abi.invoke("GetKeyValuePairs", entries, byref(keys), byref(texts), byref(size), returns=None)
        configuration = {os.fsdecode(keys[i]): os.fsdecode(texts[i]) for i in range(size.value)}
    _words(made)[0] = address = shim.new("provider")
    _providers[address] = Provider(configuration)


def _claim(address: Handle, handle: Handle, support: Handle) -> None:
    provider, graph = _providers[address], OrtGraph(handle)
    if graph.is_subgraph:
        return
    provider.model_inputs, provider.model_outputs = graph.inputs, graph.outputs
    for nodes in claiming.partitions(graph):
        handles = (c_void_p * len(nodes))(*(node.handle for node in nodes))
        options = _FusionOptions(API_VERSION, drop_constant_initializers=True)
        abi.call("EpGraphSupportInfo_AddNodesToFuse", support, handles, len(nodes), byref(options))


def _compile(address: Handle, graphs: Handle, fused: Handle, count: int, made: Handle, contexts: Handle) -> None:
    parts, fused_nodes = map(OrtGraph, _words(graphs)[:count]), map(OrtNode, _words(fused)[:count])
    partitions, nodes = _providers[address].compile(list(parts), list(fused_nodes))
    for position, partition in enumerate(partitions):
        _words(made)[position] = computation = shim.new("computation")
        _partitions[computation] = partition
    for position, node in enumerate(nodes):
        _words(contexts)[position] = values.new_node(node)


def _compute(address: Handle, state: Handle, context: Handle) -> None:
    partition = _partitions[address]
    inputs = [values.array(abi.get("KernelContext_GetInput", context, i)) for i in range(len(partition.inputs))]
    for position, result in enumerate(partition.run(inputs)):
        lens = (c_int64 * result.ndim)(*result.shape)
        values.fill(abi.get("KernelContext_GetOutput", context, position, lens, len(lens)), result)


def _forget(address: Handle) -> None:
    _providers.pop(address, None)
    _partitions.pop(address, None)


CALLBACKS = (
    _callback(abi.connect),
    _callback(_supported_devices),
    _callback(_create_provider),
    _callback(_claim),
    _callback(_compile),
    _callback(_compute),
    _callback(_forget),
)
"""The callbacks, in the order of the library's `struct Callbacks`."""
