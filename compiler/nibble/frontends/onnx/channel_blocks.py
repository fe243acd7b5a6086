"""Finds the block size of a model in ONNX Runtime's NCHWc layout.

The size is that of the machine that saved the model, and the file does not record it. Filters are stored in an order
that depends on it, so a wrong guess gives wrong values and no error.
"""

from onnx import ModelProto

from nibble.frontends.onnx.report import HOW_TO_SAVE, NotPortable
from nibble.frontends.onnx.schedule import nested_nodes
from nibble_runtime import processor
from nibble_runtime.devices.choice import announce_fallback

NCHWC_DOMAIN = "com.microsoft.nchwc"

METADATA_KEY = "nchwc_block_size"


def block_size(model: ModelProto) -> int:
    """The block size that the model's metadata states, or the only one that its padding allows, or else this CPU's.

    The last is what ONNX Runtime assumes too; here it is said on standard error. Raises `NotPortable`.
    """
    possible = _possible_sizes(model)
    stated = next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)
    if stated is not None and stated not in map(str, possible):
        allowed = " or ".join(map(str, possible))
        raise NotPortable(f"the metadata {METADATA_KEY} is {stated!r}, but this model's channels need {allowed}")
    if stated is not None or len(possible) == 1:
        return int(stated or possible[0])
    size = 16 if processor.features() & {"avx512f", "aarch64"} else 8
    announce_fallback(
        f"the model's NCHWc filters are read in blocks of {size} channels, as ONNX Runtime reads them on this CPU",
        f"if it was saved on a CPU with other blocks, its results are wrong: {HOW_TO_SAVE}, or set its metadata "
        f"{METADATA_KEY} to 16 if that CPU had AVX-512 or was an Arm, and otherwise to 8",
    )
    return size


def _possible_sizes(model: ModelProto) -> tuple[int, ...]:
    """The block sizes that fit the model: output channels are padded to whole blocks, and by less than one block."""
    nodes = [node for node in nested_nodes(model.graph.node) if node.domain == NCHWC_DOMAIN and node.input]
    filter_counts = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    padded = {
        output: filter_counts[node.input[1]]
        for node in nodes
        if node.op_type == "Conv" and len(node.input) > 1 and node.input[1] in filter_counts
        for output in node.output
    }
    if any(channels % 16 for channels in padded.values()):
        return (8,)
    paddings = (
        padded[node.input[0]] - attribute.i
        for node in nodes
        if node.op_type == "ReorderOutput" and node.input[0] in padded
        for attribute in node.attribute
        if attribute.name == "channels"
    )
    return (16,) if max(paddings, default=0) >= 8 else (8, 16)
