"""Joins an operation to the operands of a scalar or vector ALU instruction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.isa import integers, modifiers
from nibble_runtime.emulator.isa.decoder import MachineInst, dual_halves
from nibble_runtime.emulator.isa.dpp import Dpp
from nibble_runtime.emulator.isa.operands import Operands, dtype_of
from nibble_runtime.emulator.isa.operations import Operation, Slot, find_operation
from nibble_runtime.emulator.isa.steps import Run, instruction
from nibble_runtime.emulator.registers import AGPR, VGPR
from nibble_runtime.emulator.waves import Waves


@instruction("s_.*", "salu", last_resort=True)
@instruction("v_.*", "valu", last_resort=True)
def _plain(inst: MachineInst, operands: Operands) -> Run:
    return apply(inst, operands, find_operation(inst.name))


def apply(inst: MachineInst, operands: Operands, operation: Operation) -> Run:
    compute, commit = _stages(inst, operands, operation)
    return lambda waves: commit(waves, compute(waves))


def _stages(
    inst: MachineInst, operands: Operands, operation: Operation
) -> tuple[Callable[[Waves], Sequence[Array]], Callable[[Waves, Sequence[Array]], None]]:
    """A function that computes the results, and one that writes them."""
    reads = [modifiers.source(inst, operands, slot) for slot in operation.sources]
    writes = [modifiers.result(inst, operands, slot) for slot in operation.results]
    function = modifiers.with_output_modifiers(inst, operation)

    def compute(waves: Waves) -> Sequence[Array]:
        results = function(*[read(waves) for read in reads])
        return results if len(writes) > 1 else (results,)

    def commit(waves: Waves, results: Sequence[Array]) -> None:
        for write, value in zip(writes, results, strict=True):
            write(waves, value)

    if "DPP" not in inst.encoding:
        return compute, commit
    dpp, own_lane = Dpp.of(inst), reads[0]
    reads[0] = lambda waves: dpp.move(waves, own_lane(waves))

    def commit_enabled(waves: Waves, results: Sequence[Array]) -> None:
        waves.active = dpp.written(waves)
        commit(waves, results)
        waves.refresh_active()

    return compute, commit_enabled


@instruction("v_dual", "valu")
def _dual(inst: MachineInst, operands: Operands) -> Run:
    """Builds a VOPD instruction: two operations, both of which read before either writes."""
    (compute_x, commit_x), (compute_y, commit_y) = (
        _stages(half, operands, find_operation(half.name)) for half in dual_halves(inst)
    )

    def run(waves: Waves) -> None:
        y = [value.copy() for value in compute_y(waves)]
        commit_x(waves, compute_x(waves))
        commit_y(waves, y)

    return run


@instruction("v_bitop3_(b16|b32)", "valu")
def _bitop3(inst: MachineInst, operands: Operands, kind: str) -> Run:
    """Builds a three-input bitwise operation, whose truth table takes the place of the modifiers."""
    table = inst["omod"] << 6 | inst["abs"] << 3 | inst["neg"]
    sources = tuple(Slot(f"src{i}", dtype_of(kind)) for i in range(3))
    operation = Operation(sources, (Slot("dst", dtype_of(kind)),), partial(integers.truth_table, table))
    return apply(replace(inst, fields={**inst.fields, "omod": 0, "abs": 0, "neg": 0}), operands, operation)


@instruction("v_accvgpr_(read|write|mov_b32)", "valu")
def _accumulator_move(inst: MachineInst, operands: Operands, direction: str) -> Run:
    read = operands.bits(inst["src0"] + (AGPR - VGPR) * (direction != "write"))
    write = operands.destination(inst["dst"] + (AGPR - VGPR) * (direction != "read"))
    return lambda waves: write(waves, read(waves))


@instruction("v_swap_(b16|b32)", "valu")
def _swap(inst: MachineInst, operands: Operands, kind: str) -> Run:
    slots = (Slot("src0", dtype_of(kind)), Slot("dst", dtype_of(kind)))
    return apply(inst, operands, Operation(slots, slots, lambda a, b: (b.copy(), a.copy())))
