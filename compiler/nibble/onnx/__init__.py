"""Public entry points for ONNX: the standard backend, the model checker and custom operators."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """`nibble.onnx.backend` needs no import of its own. It is loaded late because it is built on the whole API."""
    if name == "backend":
        return importlib.import_module(f"{__name__}.backend")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
