"""Public entry points for ONNX: the standard backend, the model checker and custom operators."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """The submodules need no import of their own. They are loaded on first use, as the `onnx` package is slow."""
    if name in ("backend", "check", "coverage", "parser"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
