"""The schedule `gpu.scan`: a team of threads walks a piece of a row, a vector for each thread at a time."""

from dataclasses import dataclass

from nibble.lowering.backends.gpu.frame import BLOCK, GpuFrame, GpuMapping
from nibble.lowering.backends.gpu.teams import ThreadTeam, require_team
from nibble.lowering.integers import ceil_div, power_of_two_within
from nibble.lowering.schedules.scan import ScanCandidate, ScanProblem, count_pieces, scan_piece, verify_lanes
from nibble.lowering.schedules.schedule import Functions, Inliners, Schedule, require
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import hint, is_fixed

LANES = 8


@dataclass
class GpuScan(Schedule):
    mapping: GpuMapping

    name = "gpu.scan"
    form = forms.Scan

    def candidates(self, problem: ScanProblem) -> list[ScanCandidate]:
        """Gives a row one wave if that fills the machine, as a wave needs no barrier."""
        if problem.is_across:
            return []
        items, length = hint(problem.outer * problem.inner * problem.pieces), hint(problem.piece)
        lanes = min(LANES if problem.type.size <= 2 or length >= 2048 else LANES // 2, power_of_two_within(length))
        wanted = max(8 * self.mapping.resident_threads // items, self.mapping.most_row_threads)
        needed = 2 * ceil_div(length, lanes) - 1 if is_fixed(problem.piece) else BLOCK
        threads = power_of_two_within(min(wanted, needed, 2 * BLOCK))
        cycles = self.mapping.cycles(items * threads, ceil_div(length, threads * lanes))
        return [ScanCandidate(self.name, cycles, threads, lanes, False)]

    def verify(self, form: forms.Scan, functions: Functions) -> None:
        require_team(form.threads)
        require(not form.across, "its lanes along the row", "across rows")
        verify_lanes(form)

    def write(self, frame: GpuFrame, form: forms.Scan, functions: Inliners) -> None:
        pieces = count_pieces(form)
        team = ThreadTeam(frame, form.outer * pieces * form.inner, form.threads)
        team.allocate(functions(form.element).element)
        outer, inner = team.item // form.inner, team.item % form.inner
        scan_piece(frame, form, functions, (outer // pieces, inner), outer % pieces, team.thread, team.scan)
