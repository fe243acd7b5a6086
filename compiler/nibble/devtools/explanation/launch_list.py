"""Says of each launch why it was not fused with the launches whose results it reads."""

from collections.abc import Iterator

from nibble.passes.fusion import obstacles_of
from nibble.plan.planner import PlannedGraph
from nibble.text import quote


def unfused(planned: PlannedGraph) -> list[dict[int, str]]:
    """For each launch, the reason under the number of each earlier launch that it reads."""
    numbers = {result: number for number, launch in enumerate(planned.launches, 1) for result in launch.results}
    found = (obstacles_of(launch.results[0]).items() for launch in planned.launches)
    return [dict(sorted((numbers[x], why.value) for x, why in pairs if x in numbers)) for pairs in found]


def launch_list(planned: PlannedGraph) -> Iterator[str]:
    """The lines of `nibble explain --text`."""
    for number, (step, reasons) in enumerate(zip(planned.plan.steps, unfused(planned), strict=True), 1):
        nodes = f" # {', '.join(map(quote, step.nodes))}" if step.nodes else ""
        yield f"launch {number}: kernel {planned.plan.kernel_numbers[step.kernel]}, {quote(step.kernel)}{nodes}\n"
        yield from (f"  not fused with launch {earlier}: {reason}\n" for earlier, reason in reasons.items())
