"""Readers that turn ONNX models, MIGraphX's programs and ATen graphs into Nibble's graph."""

import pkgutil
from functools import cache
from importlib import import_module


@cache
def import_families(package: str) -> None:
    """Imports each module of `package`, which registers its operators. Waiting keeps them out of `import nibble`."""
    for family in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{family.name}")
