"""What `nibble perf` prints of a program that ran in the emulator."""

from collections import defaultdict
from collections.abc import Sequence

from nibble.plan import roofline
from nibble.targets.description import AmdGpu
from nibble_runtime.devices.device import Usage
from nibble_runtime.executable import Executable, Launch
from nibble_tools import output

_CLASSES = ("matrix", "valu", "salu", "vmem", "lds")
_HEADINGS = (
    *(*_CLASSES, "other", "read B", "written B", "conflicts"),
    *("registers", "LDS B", "scratch B", "waves/SIMD", "bound us", "by"),
)


def grouped_launches(executable: Executable, detailed: bool) -> list[list[int]]:
    """The positions of each kernel's launches; or of each launch alone, if `detailed`."""
    groups = defaultdict(list)
    for position, kernel in enumerate(executable.kernel_numbers):
        groups[position if detailed else kernel].append(position)
    return list(groups.values())


def print_counters(target: AmdGpu, executable: Executable, usages: Sequence[Usage], detailed: bool) -> None:
    """A row for each kernel, with the counts of its first launch; or for each launch, if `detailed`."""
    launches, rows = executable.launches, [["launch" if detailed else "launches", *_HEADINGS, "number", "kernel"]]
    for first, *others in grouped_launches(executable, detailed):
        count, kernel = first + 1 if detailed else 1 + len(others), executable.kernel_numbers[first]
        cells = count, *_counts(target, launches[first], usages[first]), kernel, launches[first].kernel.symbol
        rows.append(list(map(str, cells)))
    output.table(rows)
    output.say(f"Counts are for one launch in the emulator of {target.name}; nothing was timed.")
    print_estimate(target, launches, usages)


def print_estimate(target: AmdGpu, launches: Sequence[Launch], usages: Sequence[Usage]) -> None:
    total = sum(roofline.bound(target, *pair).seconds for pair in zip(launches, usages, strict=True))
    output.say(f"Estimate: at least {total * 1e6:.4g}us a run, at the peak rates of {target.product}")


def _counts(target: AmdGpu, launch: Launch, usage: Usage) -> list[object]:
    counters, bound = usage.counters, roofline.bound(target, launch, usage)
    instructions = [counters.instructions[name] for name in _CLASSES]  # type: ignore[index]
    work = *instructions, counters.instructions.total() - sum(instructions)
    traffic = counters.bytes_read["global"], counters.bytes_written["global"], counters.bank_conflicts
    room = usage.registers, usage.lds, usage.scratch, f"{roofline.occupancy(target, launch, usage):g}"
    estimate = f"{bound.seconds * 1e6:.3g}", bound.limit
    return [*work, *traffic, *room, *estimate]
