"""A model file as read: its nodes in order, its constants and its declared inputs."""

from collections import Counter
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, defs

from nibble.builders.limits import check_steps
from nibble.frontends.onnx.functions import FunctionKey, function_key, inlined_size, opset_versions
from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.report import ImportProblem, ImportReport, Refusal, quoted
from nibble.frontends.onnx.schedule import schedule
from nibble.frontends.onnx.tensors import TensorReader
from nibble.frontends.onnx.types import UnsupportedType, element_type
from nibble.graph import Shape, Value
from nibble_runtime.errors import Error

Origin = str | PathLike[str] | bytes | ModelProto

MAX_FILE_BYTES = (1 << 31) - 1
"""Protobuf's own limit. Larger models keep their weights in external data."""


@dataclass(frozen=True)
class ModelFile:
    name: str
    proto: ModelProto
    inputs: list[ValueInfoProto]
    outputs: list[str]
    nodes: list[NodeProto]
    functions: dict[FunctionKey, FunctionProto]
    tensors: TensorReader
    constants: dict[str, Value] = field(default_factory=dict)
    """The initializers read so far, which every specialisation of the model shares."""


def true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that are not initializers. Older exporters list those among the inputs too; they stay constants."""
    constants = {tensor.name for tensor in (*graph.initializer, *(t.values for t in graph.sparse_initializer))}
    return [value for value in graph.input if value.name not in constants]


def read(origin: Origin, options: ImportOptions, lean: bool = False) -> ModelFile:
    """Reads a model file. If `lean`, the weights are in memory only once, but the proto needs its `TensorReader`."""
    path = None if isinstance(origin, bytes | ModelProto) else Path(origin)
    name = str(path or "<model>")
    folder = Path(options.external_data_path) if options.external_data_path else path and path.parent
    tensors = TensorReader(folder and folder.absolute(), path and path.resolve().parent)
    try:
        proto = origin if isinstance(origin, ModelProto) else _decode(origin)
        if lean and proto is not origin:
            proto = without_weights(proto, tensors)
        _check_header(proto)
        outputs = [output.name for output in proto.graph.output]
        nodes = schedule(proto.graph.node, outputs)
        functions = {function_key(function): function for function in proto.functions}
        check_steps(inlined_size(nodes, functions))
    except Error as error:
        raise Refusal(ImportReport(name, (ImportProblem("file", "", str(error)),))) from None
    return ModelFile(name, proto, true_inputs(proto.graph), outputs, nodes, functions, tensors)


def declared_lens(value: ValueInfoProto) -> tuple[int | str, ...] | None:
    """A number for each fixed axis, and the name, possibly empty, of each other one. None if even the rank is open."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in dims)


def is_assumed(value: ValueInfoProto, options: ImportOptions) -> bool:
    """Whether nothing fixes one of the input's lengths."""
    lens = declared_lens(value)
    if value.name in options.map_input_dims or options.default_dim_value:
        return False
    return lens is None or any(isinstance(n, str) and n not in options.dim_params for n in lens)


def input_shape(value: ValueInfoProto, options: ImportOptions) -> Shape:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedType(kind.removesuffix("_type") if kind else "UNDEFINED")
    type = element_type(value.type.tensor_type.elem_type)
    if value.name in options.map_input_dims:
        return Shape(type, options.map_input_dims[value.name])
    default, declared = options.default_dim_value or 1, declared_lens(value) or ()
    return Shape(type, [options.dim_params.get(n, default) if isinstance(n, str) else n for n in declared])


def _read_file(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise Error(f"the file has {size} bytes, but an ONNX model is under 2 GiB, with the rest in external data")
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read the file: {error.strerror}") from None


def _decode(origin: str | PathLike[str] | bytes) -> ModelProto:
    data = origin if isinstance(origin, bytes) else _read_file(Path(origin))
    if data.startswith(b"version https://git-lfs"):
        raise Error("this is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise Error(f"not an ONNX model, or a truncated one: its {len(data)} bytes do not decode") from None


def without_weights(proto: ModelProto, tensors: TensorReader) -> ModelProto:
    """Moves the weights into `tensors`. Protobuf hands out only copies, and frees nothing until the message goes."""
    for tensor in proto.graph.initializer:
        tensors.hold(tensor)
    (copy := ModelProto()).CopyFrom(proto)
    return copy


def _check_header(proto: ModelProto) -> None:
    if not proto.graph.output:
        raise Error("the graph has no outputs" if proto.HasField("graph") else "not an ONNX model: it has no graph")
    if (opset := opset_versions(proto.opset_import).get("", 1)) > defs.onnx_opset_version():
        raise Error(f"opset {opset} is newer than {defs.onnx_opset_version()}, the last that is supported")
    for name, count in Counter(value.name for value in proto.graph.input).items():
        if count > 1:
            raise Error(f"{count} inputs are named {quoted(name)}")
