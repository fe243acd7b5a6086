"""EPContext models: ONNX files in which one node stands for a saved program, and holds it or names its file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from nibble.frontends.onnx.report import quoted, text_of
from nibble.frontends.onnx.source import MAX_FILE_BYTES, ModelFile
from nibble_runtime import __version__, saved
from nibble_runtime.atomic import write_atomically
from nibble_runtime.errors import Error
from nibble_runtime.executable import Executable, Tensor
from nibble_runtime.sizes import is_fixed

PROVIDER = "NibbleExecutionProvider"
DOMAIN = "com.microsoft"
OPERATOR = "EPContext"

_IR_VERSION = 10
_MOST_EMBEDDED = MAX_FILE_BYTES - (1 << 20)
"""The most bytes in an embedded program, leaving room for the rest of the model."""


def context_node(executables: Sequence[Executable], name: str, beside: Path | None) -> NodeProto:
    """A node that embeds the program, or else names a file that this saves in the folder of the model `beside`.

    The file is named after its contents, so a context that is being replaced never points at its successor's.
    """
    program = saved.dumps(saved.SavedProgram(tuple(executables)))
    if beside:
        path = beside.with_name(f"{beside.stem[:50]}.{sha256(program).hexdigest()[:16]}.nib")
        write_atomically(path, program)
    elif len(program) > _MOST_EMBEDDED:
        raise Error(f"the program takes {len(program)} bytes, which is too much to embed: an ONNX file is under 2 GiB")
    return helper.make_node(
        OPERATOR,
        *_ports(executables[0]),
        name,
        domain=DOMAIN,
        embed_mode=int(not beside),
        ep_cache_context=os.fsencode(path.name) if beside else program,
        ep_sdk_version=__version__,
        hardware_architecture=",".join(dict.fromkeys(executable.target for executable in executables)),
        main_context=1,
        partition_name=name,
        source=PROVIDER,
    )


def _ports(executable: Executable) -> tuple[list[str], list[str]]:
    """The node's inputs and outputs. ONNX lets a model, but not a node, give a tensor twice or give back an input."""
    inputs = [tensor.name for tensor in executable.inputs]
    return inputs, list(dict.fromkeys(tensor.name for tensor in executable.outputs if tensor.name not in inputs))


def context_model(executables: Sequence[Executable], beside: Path | None) -> bytes:
    inputs = map(_declaration, zip(*(executable.inputs for executable in executables), strict=True))
    outputs = map(_declaration, zip(*(executable.outputs for executable in executables), strict=True))
    graph = helper.make_graph([context_node(executables, "nibble", beside)], "context", list(inputs), list(outputs))
    _open_padded_axes(graph.input, graph.output, executables)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    header = {"ir_version": _IR_VERSION, "producer_name": "nibble", "producer_version": __version__}
    model: ModelProto = helper.make_model(graph, opset_imports=opsets, **header)
    return model.SerializeToString(deterministic=True)


def _declaration(versions: Sequence[Tensor]) -> ValueInfoProto:
    """Declares a tensor, given its shape in each executable. An axis on which they differ is open."""
    first = versions[0]
    axes = zip(*(tensor.lens for tensor in versions), strict=False)
    lens = [None if len(set(each)) > 1 else each[0] if is_fixed(each[0]) else str(each[0]) for each in axes]
    one_rank = all(len(tensor.lens) == len(first.lens) for tensor in versions)
    type = helper.np_dtype_to_tensor_dtype(first.type.dtype)
    return helper.make_tensor_value_info(first.name, type, lens if one_rank else None)


def _open_padded_axes(
    inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto], executables: Sequence[Executable]
) -> None:
    """Declares the batch axes open, since even a single executable takes several sizes if it pads."""
    for batch in (executable.batch for executable in executables if executable.batch):
        for values, axes, name in [(outputs, batch.output_axes, ""), (inputs, batch.input_axes, "batch")]:
            for value, axis in zip(values, axes, strict=True):
                if axis is not None and (dims := value.type.tensor_type.shape.dim):
                    dims[axis].dim_param = name


def is_context(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, OPERATOR)


def maker(node: NodeProto) -> str:
    """The provider that a context node is for."""
    return text_of(_text(node, "source"))


def _text(node: NodeProto, name: str) -> bytes:
    return next((attribute.s for attribute in node.attribute if attribute.name == name), b"")


def load_model(file: ModelFile) -> tuple[Executable, ...]:
    """Loads the executables of a model that consists of one context node."""
    contexts = list(filter(is_context, file.nodes))
    for node in contexts:
        if (provider := maker(node)) != PROVIDER:
            made_by = f"the provider {quoted(provider)}" if provider else "a provider that it does not name"
            raise Error(f"this context was made by {made_by}, not by Nibble; compile the original model instead")
    if len(file.nodes) == 1:
        executables = load_node(contexts[0], file.tensors.folder)
        if [tensor.name for tensor in executables[0].outputs] == file.outputs:
            return executables
    raise Error(f"only a part of this model is compiled; run it in ONNX Runtime, with {PROVIDER}")


def load_node(node: NodeProto, folder: Path | None) -> tuple[Executable, ...]:
    """Loads a context node's executables, whose tensors take the node's names. `folder` holds the model."""
    label, context = f"node {quoted(node.name)}", _text(node, "ep_cache_context")
    if next((attribute.i for attribute in node.attribute if attribute.name == "embed_mode"), 1):
        program = saved.loads(context, f"the program in {label}")
    else:
        program = saved.load(_locate(os.fsdecode(context), folder, label))
    if not program.executables:
        raise Error(f"{label}: its program is not compiled")
    return tuple(_renamed(executable, node, label) for executable in program.executables)


def _locate(name: str, folder: Path | None, label: str) -> Path:
    if folder is None:
        raise Error(f"{label}: its program is in the file {name!r}, and a model given as bytes has no folder")
    if "\0" not in name and not Path(name).is_absolute() and ".." not in Path(name).parts:
        path = Path(os.path.realpath(folder / name))
        if path.is_relative_to(os.path.realpath(folder)):
            if not os.path.isfile(path):  # noqa: PTH113 - Unlike Path's, it takes a name that is too long.
                raise Error(f"{label}: its program, {name!r}, is not in {folder}; the two files must stay together")
            return path
    raise Error(f"{label}: the path of its program, {name!r}, leaves the model's folder")


def _renamed(executable: Executable, node: NodeProto, label: str) -> Executable:
    """Gives an executable its node's tensor names. A graph optimiser may have changed them, but keeps their order."""
    inputs, outputs = _ports(executable)
    if (len(inputs), len(outputs)) != (len(node.input), len(node.output)):
        counts = f"{len(node.input)} inputs and {len(node.output)} outputs"
        raise Error(f"{label} has {counts}, but its program has {len(inputs)} and {len(outputs)}")
    names = dict(zip([*inputs, *outputs], map(text_of, [*node.input, *node.output]), strict=True))
    return replace(
        executable,
        inputs=tuple(replace(tensor, name=names[tensor.name]) for tensor in executable.inputs),
        outputs=tuple(replace(tensor, name=names[tensor.name]) for tensor in executable.outputs),
    )
