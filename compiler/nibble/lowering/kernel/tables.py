"""A literal in a kernel is a constant table in the kernel's own binary."""

from mlir import ir
from mlir.dialects import memref

from nibble.graph import Array
from nibble.lowering.translate.literals import to_dense
from nibble.targets import Gpu, Machine
from nibble_runtime.executable import LEAST_ALIGNMENT

_GLOBAL_MEMORY = 1
"""The address space's number, on AMD and NVIDIA alike."""


def add_table(name: str, data: Array, target: Machine) -> memref.GlobalOp:
    """The elements in a row, as their bits, since LLVM does not know the narrow floats."""
    bits = to_dense(data.reshape(-1), f"i{8 * data.itemsize}")
    space = ir.Attribute.parse(str(_GLOBAL_MEMORY)) if isinstance(target, Gpu) else None
    type = ir.MemRefType.get([data.size], bits.type.element_type, memory_space=space)
    return memref.GlobalOp(
        name, type, sym_visibility="private", initial_value=bits, constant=True, alignment=LEAST_ALIGNMENT
    )
