"""The whole compiler without a worker process, so that a debugger sees the fault of a reproducer."""

from nibble import text
from nibble.compilation import jobs
from nibble.compilation.stages import Emission
from nibble.frontends.migraphx.operators import text_composites
from nibble.plan.fusing import fused_stage, graph_of_listing
from nibble.plan.planner import plan_graph
from nibble.plan.side_file import SideData
from nibble.targets import Machine, default_target, get_target


def compile_here(content: str, filename: str, target_name: str | None, fast_math: bool) -> None:
    """Compiles `content`, which is the text of any stage, to a binary."""
    emission = Emission("binary", fast_math=fast_math)
    if not text.is_graph_text(content):
        jobs.resume(content, filename, get_target(target_name) if target_name else None, emission)
        return
    listing = text.parse(content, filename, composites=text_composites())
    target = get_target(name) if (name := target_name or listing.target) else default_target()
    fused = fused_stage(module := graph_of_listing(listing), target, fast_math)
    if isinstance(target, Machine):
        planned = plan_graph(module, fused, target)
        plan = SideData.of(fused, target).placing(planned.plan)
        jobs.emit(plan, list(planned.kernels.values()), target, emission)
