"""A literal in a kernel is a constant table in the kernel's own binary."""

from mlir import ir
from mlir.dialects import memref

from nibble.graph import Array
from nibble.lowering.translate.literals import to_dense
from nibble_runtime.executable import LEAST_ALIGNMENT


def add_table(name: str, data: Array, address_space: int | None) -> memref.GlobalOp:
    """Adds a flat table that holds the elements' bits, since LLVM does not know the narrow floats."""
    bits = to_dense(data.reshape(-1), f"i{8 * data.itemsize}")
    space = None if address_space is None else ir.Attribute.parse(str(address_space))
    type = ir.MemRefType.get([data.size], bits.type.element_type, memory_space=space)
    return memref.GlobalOp(
        name, type, sym_visibility="private", initial_value=bits, constant=True, alignment=LEAST_ALIGNMENT
    )
