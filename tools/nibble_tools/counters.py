"""What `nibble perf` prints of a program that ran in the emulator."""

from collections import Counter
from collections.abc import Sequence

from nibble.plan import roofline
from nibble.targets.description import AmdGpu
from nibble_runtime.devices.device import Usage
from nibble_runtime.executable import Launch
from nibble_tools import output

_CLASSES = ("matrix", "valu", "salu", "vmem", "lds")
_HEADINGS = (
    *("launches", *_CLASSES, "other", "read B", "written B", "conflicts"),
    *("registers", "LDS B", "scratch B", "waves/SIMD", "bound us", "by", "kernel"),
)


def print_counters(target: AmdGpu, launches: Sequence[Launch], usages: Sequence[Usage], detailed: bool) -> None:
    """Prints a row for each kernel, with the counts of its first launch; or for each launch, if `detailed`."""
    pairs = list(zip(launches, usages, strict=True))
    keys = [position if detailed else launch.kernel for position, launch in enumerate(launches)]
    rows = [_row(target, *pairs[keys.index(key)], count) for key, count in Counter(keys).items()]
    output.table([_HEADINGS, *rows])
    output.say(f"Counts are for one launch in the emulator of {target.name}; nothing was timed.")
    print_estimate(target, launches, usages)


def print_estimate(target: AmdGpu, launches: Sequence[Launch], usages: Sequence[Usage]) -> None:
    total = sum(roofline.bound(target, *pair).seconds for pair in zip(launches, usages, strict=True))
    output.say(f"Estimate: at least {total * 1e6:.4g}us a run, at the peak rates of {target.product}")


def _row(target: AmdGpu, launch: Launch, usage: Usage, count: int) -> list[str]:
    counters, bound = usage.counters, roofline.bound(target, launch, usage)
    instructions = [counters.instructions[name] for name in _CLASSES]  # type: ignore[index]
    work = *instructions, counters.instructions.total() - sum(instructions)
    traffic = counters.bytes_read["global"], counters.bytes_written["global"], counters.bank_conflicts
    room = usage.registers, usage.lds, usage.scratch, f"{roofline.occupancy(target, launch, usage):g}"
    estimate = f"{bound.seconds * 1e6:.3g}", bound.limit
    return list(map(str, (count, *work, *traffic, *room, *estimate, launch.kernel.symbol)))
