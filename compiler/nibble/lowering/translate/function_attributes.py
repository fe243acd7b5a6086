"""What a kernel function says about itself, in rocMLIR's current and earlier spellings."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble_dialects.attributes import attributes_of, from_attribute, to_attribute

CONSTANT = "nibble.constant"
"""A unit attribute on an argument whose contents are known when the program is compiled."""


def mark_kernel(function: FuncOp, arch: str) -> None:
    """Marks a function as a kernel. The counts are 0, as in MIGraphX's output when it has no device to ask."""
    attributes = {"rock.arch": arch, "rock.kernel": "mixr", "rock.num_chiplets": 0, "rock.num_cu": 0}
    for name, value in attributes.items():
        function.attributes[name] = to_attribute(value)


def is_kernel(function: FuncOp) -> bool:
    return "rock.kernel" in function.attributes or "kernel" in function.attributes


def chip_of(function: FuncOp) -> str | None:
    """Reads the chip that the function or a module around it names: `gfx942` for `amdgcn-amd-amdhsa:gfx942:xnack-`."""
    for arch in _named_archs(function.operation):
        if chip := arch.removeprefix("amdgcn-amd-amdhsa").strip(":-").partition(":")[0]:
            return chip
    return None


def _named_archs(op: ir.Operation | None) -> Iterator[str]:
    while op is not None:
        attributes = attributes_of(op)
        yield from (arch for key in ("rock.arch", "arch", "mhal.arch") if isinstance(arch := attributes.get(key), str))
        op = op.parent


def argument_attribute(function: FuncOp, index: int, name: str) -> object:
    """Reads an attribute of a function's argument; None if the argument lacks it."""
    if "arg_attrs" not in function.attributes or name not in (attributes := function.attributes["arg_attrs"][index]):
        return None
    return from_attribute(attributes[name])


def constant_arguments(function: FuncOp) -> list[int]:
    return [i for i in range(len(function.type.inputs)) if argument_attribute(function, i, CONSTANT) is not None]
