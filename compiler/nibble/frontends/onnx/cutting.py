"""Cuts a model where its shapes start to depend on computed data.

The head, which is most of a detection model, is then compiled once, and only the tail is built again for new data.
"""

from dataclasses import replace

from onnx import helper

from nibble.frontends.onnx.main_graph import MainGraph
from nibble.frontends.onnx.schedule import names_read
from nibble.frontends.onnx.source import ModelFile
from nibble.frontends.onnx.types import data_type
from nibble.graph import Module, Value


def cut(graph: MainGraph) -> tuple[Module, ModelFile] | None:
    """What `graph` could build, and the waiting nodes as a model that takes its outputs.

    None if no computed tensor crosses the cut, or something that could not be an input does.
    """
    file, folder = graph.file, graph.importer.folder
    read = [*(name for node in graph.waiting for name in names_read(node)), *file.outputs]
    constants = dict(file.constants)
    crossing: dict[str, Value] = {}
    for name in read:
        if name not in graph.blocked:
            if not isinstance(item := graph.scope.items.get(name), Value) or not isinstance(name, str):
                return None
            (constants if folder.is_constant(item) else crossing)[name] = item
    if not any(x.inputs for x in crossing.values()):
        return None
    head = Module(tuple(graph.parameters.values()), tuple(crossing.values()), output_names=tuple(crossing))
    inputs = [helper.make_tensor_value_info(name, data_type(x), x.lens) for name, x in crossing.items()]
    return head, replace(file, inputs=inputs, nodes=graph.waiting, constants=constants)
