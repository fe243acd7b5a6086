"""Conversions to and from 8-bit and 4-bit floats. The scaled forms use only the exponent of their f32 scale."""

import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.isa import formats, modifiers
from nibble_runtime.emulator.isa.decoder import MachineInst
from nibble_runtime.emulator.isa.operands import F32, U32, U64, Operands, Read
from nibble_runtime.emulator.isa.operations import Slot
from nibble_runtime.emulator.isa.steps import Run, instruction
from nibble_runtime.emulator.waves import Waves


def _scale(inst: MachineInst, operands: Operands, field: str, scaled: str | None) -> Read:
    if not scaled:
        return lambda waves: np.ones((1, 1))
    return modifiers.then(operands.bits(inst[field], F32), lambda bits: formats.SCALES[bits >> 23 & 0xFF])


@instruction("v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8|fp4)", "valu")
def _widen(inst: MachineInst, operands: Operands, scaled: str | None, pair: str | None, wide: str, name: str) -> Run:
    """Widens one or two elements, from the part of a register that op_sel or SDWA picks."""
    narrow, count = formats.resolve(inst, name), 2 if pair else 1
    bits, wide_bits = formats.width(narrow), formats.width(wide)
    if "SDWA" in inst.encoding:
        read = modifiers.selected_part(inst, operands, "src0", U32)
    else:
        part = inst["opsel"] & 32 // (bits * count) - 1
        if not scaled and not pair:  # This form has the two bits the other way round.
            part = part >> 1 | (part & 1) << 1
        code = inst["src0"]
        if pair and not scaled:
            code, high = modifiers.half_operand(inst, "src0")
            part = int(high)
        read = modifiers.then(operands.bits(code), lambda word: word >> part * bits * count)
    scale = _scale(inst, operands, "src1", scaled)
    if wide_bits * count == 16:
        write = operands.field_destination(inst["dst"], 16 * inst.bit("opsel", 3), 16)
    else:
        write = operands.destination(inst["dst"], U64 if wide_bits * count == 64 else U32)

    def run(waves: Waves) -> None:
        word, factor = read(waves), scale(waves)
        numbers = [formats.values(narrow)[word >> i * bits & (1 << bits) - 1] * factor for i in range(count)]
        write(waves, _concatenate(wide, numbers))

    return run


@instruction("v_cvt_(scalef32_)?pk_(fp8|bf8|fp4)_(f32|f16|bf16)", "valu")
def _narrow(inst: MachineInst, operands: Operands, scaled: str | None, name: str, wide: str) -> Run:
    """Narrows two elements, into the part of a register that op_sel picks."""
    narrow = formats.resolve(inst, name)
    if wide == "f32":
        reads = [modifiers.source(inst, operands, Slot(f"src{i}", F32)) for i in (0, 1)]
    else:
        halves = [operands.half(inst["src0"], np.dtype("f2"), high) for high in (False, True)]
        reads = [modifiers.then(half, formats.values(wide).take) for half in halves]
    scale = _scale(inst, operands, "src2" if wide == "f32" else "src1", scaled)
    bits = 2 * formats.width(narrow)
    write = operands.field_destination(inst["dst"], bits * (inst["opsel"] >> (3 if bits == 16 else 2)), bits)
    return lambda waves: write(waves, _concatenate(narrow, [read(waves) / scale(waves) for read in reads]))


def _concatenate(name: str, numbers: list[Array]) -> Array:
    """The bits of one or two numbers, the first lowest."""
    first, *rest = (formats.encode(name, number) for number in numbers)
    if not rest:
        return first
    bits = formats.width(name)
    return rest[0].astype(U64 if bits == 32 else U32) << bits | first
