"""Plants the fault that NIBBLE_TEST_FAULT names in each Python process that has this folder on its path."""

import os

from nibble.lowering.llvm import to_llvm
from nibble.lowering.tiled import conversion


def _raise(*_):
    raise KeyError("planted")


match os.environ["NIBBLE_TEST_FAULT"]:
    case "python":
        conversion._write = _raise
    case "native":
        to_llvm._pipeline = lambda _: "gpu.module(convert-gpu-to-rocdl{chipset=planted})"
    case "abort":
        conversion._write = lambda *_: os.abort()
