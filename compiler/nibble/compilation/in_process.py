"""The whole compiler without a worker process, so that a debugger sees the fault of a reproducer."""

from nibble import text
from nibble.compilation import jobs
from nibble.compilation.stages import Emission
from nibble.frontends.migraphx.operators import text_composites
from nibble.passes.pipeline import fuse_for
from nibble.plan.planner import plan_graph
from nibble.targets import Machine, default_target, get_target


def compile_here(content: str, filename: str, target_name: str | None, fast_math: bool) -> None:
    """`content` is the text of any stage."""
    emission = Emission("binary", fast_math=fast_math)
    if not text.is_graph_text(content):
        jobs.resume(content, filename, get_target(target_name) if target_name else None, emission)
        return
    listing = text.parse(content, filename, composites=text_composites())
    target = get_target(name) if (name := target_name or listing.target) else default_target()
    fused = fuse_for(listing.module, target, fast_math)
    if isinstance(target, Machine):
        jobs.emit(list(plan_graph(listing.module, fused, target).kernels.values()), target, emission)
