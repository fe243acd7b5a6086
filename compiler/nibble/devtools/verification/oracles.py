"""Where the right outputs come from: the reference, the reference in f64, or ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nibble.graph import Array, ElementType, Module, ShapeError, Value, ops, reference
from nibble.passes.qdq import simplify_qdq
from nibble_runtime.errors import Error

_WIDENED = (ElementType.F16, ElementType.BF16, ElementType.F32)


def bind(module: Module, inputs: Mapping[str, Array]) -> dict[Value, Array]:
    return {value: inputs[name] for name, value in module.named_parameters.items()}


def reference_outputs(module: Module, inputs: Mapping[str, Array]) -> tuple[list[Array], Value | None]:
    """The outputs, and the first value that holds a NaN."""
    outputs = dict.fromkeys(module.outputs, np.empty(0))
    first_nan = None
    for value, array in reference.trace(module.outputs, bind(module, inputs)):
        if value in outputs:
            outputs[value] = array
        if first_nan is None and value.type.is_float and np.isnan(array).any():
            first_nan = value
    return [outputs[value] for value in module.outputs], first_nan


def in_double(module: Module) -> Module:
    """The same inputs, but computed in f64, and with fake quantisation taken out."""
    module = simplify_qdq(module, remove_qdq_only=True)
    copies: dict[Value, Value] = {}
    for value in module.values:
        copy = _on_wide_inputs(value, [copies[operand] for operand in value.inputs]) if value.inputs else value
        copies[value] = copy.convert(ElementType.F64) if copy.type in _WIDENED else copy
    return module.returning(copies[value] for value in module.outputs)


def _on_wide_inputs(value: Value, inputs: list[Value]) -> Value:
    if isinstance(value.op, ops.Convert) and value.type in _WIDENED:
        return inputs[0].convert(ElementType.F64)
    try:
        return value.op(*inputs)
    except ShapeError:  # A few operators, such as `bit_cast`, exist only for their own types.
        return value.op(*(wide.convert(narrow.type) for wide, narrow in zip(inputs, value.inputs, strict=True)))


def onnxruntime_outputs(model: Path | bytes, inputs: Mapping[str, Array]) -> list[Array]:
    try:
        import onnxruntime  # type: ignore[import-untyped]
    except ImportError:
        raise Error("comparing with ONNX Runtime needs it installed: pip install onnxruntime") from None

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors arrive as exceptions too.
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return list(map(np.asarray, session.run(None, dict(inputs))))
    except Exception as error:  # Its exceptions have no common base.
        raise Error(f"ONNX Runtime cannot run this model: {' '.join(str(error).split())}") from None
