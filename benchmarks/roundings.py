"""Makes a dynamically quantised model comparable between two runtimes.

In such a model one flipped rounding flips more in each later layer, so two correct runtimes end far apart. Once every
rounding reads the same numbers in both, they must agree closely on everything that is computed between roundings.
"""

from pathlib import Path

import onnx
from onnx import TensorProto, helper

from nibble.devtools.verification.oracles import onnxruntime_outputs
from recipes import Inputs


def cut_at_roundings(path: Path, inputs: Inputs) -> tuple[bytes, Inputs]:
    """What each rounding read becomes an output. It reads a new input instead, which holds ONNX Runtime's value."""
    model = onnx.load(path)
    graph = model.graph
    roundings = [node for node in graph.node if node.op_type == "DynamicQuantizeLinear"]
    names = list(dict.fromkeys(node.input[0] for node in roundings))
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    values = onnxruntime_outputs(model.SerializeToString(), inputs)[-len(names) :]

    given = {f"{name} as given": value for name, value in zip(names, values, strict=True)}
    graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in given.items())
    for node in roundings:
        node.input[0] += " as given"
    return model.SerializeToString(), inputs | given
