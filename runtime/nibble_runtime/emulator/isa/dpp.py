"""Data-parallel primitives: the first source of a vector instruction comes from another lane."""

from dataclasses import dataclass

import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.faults import Violation
from nibble_runtime.emulator.isa.decoder import MachineInst
from nibble_runtime.emulator.waves import Waves

_NONE = -1


@dataclass(frozen=True)
class Dpp:
    origins: Array  # For each lane, the lane it reads, or _NONE.
    enabled: Array  # By the row and bank masks.
    zero_fill: bool  # A lane without a valid origin reads zero; otherwise it is left as it was.
    fetch_inactive: bool

    @staticmethod
    def of(inst: MachineInst) -> "Dpp":
        lane = np.arange(inst.chip.family.wave_size)
        if inst.encoding.endswith("DPP8"):
            selectors = np.array([inst[f"lane_sel_{i}"] for i in range(8)])
            return Dpp(lane & ~7 | selectors[lane % 8], lane >= 0, zero_fill=True, fetch_inactive=False)
        enabled = inst["row_mask"] >> lane // 16 & inst["bank_mask"] >> lane // 4 % 4 & 1
        return Dpp(_origins(inst["dpp"], lane), enabled == 1, bool(inst["bc"]), bool(inst["fi"]))

    def move(self, waves: Waves, value: Array) -> Array:
        return np.where(self._valid(waves), value[:, self.origins], value.dtype.type(0))

    def written(self, waves: Waves) -> Array:
        return waves.active_lanes() & self.enabled & (self._valid(waves) | self.zero_fill)

    def _valid(self, waves: Waves) -> Array:
        exists = self.origins != _NONE
        return exists if waves.active is None or self.fetch_inactive else exists & waves.active[:, self.origins]


def _origins(control: int, lane: Array) -> Array:
    row, column, n = lane & ~15, lane & 15, control & 15
    if control < 0x100:  # quad_perm
        return lane & ~3 | control >> lane % 4 * 2 & 3
    by_amount = {
        0x100: np.where(column + n < 16, lane + n, _NONE),  # row_shl
        0x110: np.where(column >= n, lane - n, _NONE),  # row_shr
        0x120: row | column - n & 15,  # row_ror
        0x150: row | n,  # row_share, row_newbcast
        0x160: lane ^ n,  # row_xmask
    }
    fixed = {
        0x130: np.where(lane + 1 < len(lane), lane + 1, _NONE),  # wave_shl
        0x134: np.roll(lane, -1),  # wave_rol
        0x138: lane - 1,  # wave_shr
        0x13C: np.roll(lane, 1),  # wave_ror
        0x140: lane ^ 15,  # row_mirror
        0x141: lane ^ 7,  # row_half_mirror
        0x142: row - 1,  # row_bcast:15
        0x143: np.where(lane >= 32, 31, _NONE),  # row_bcast:31
    }
    origins = fixed.get(control, by_amount.get(control - n))
    if origins is None:
        raise Violation(f"{control:#x} is no DPP control")
    return origins
