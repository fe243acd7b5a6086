"""The text of each stage, and the way back in from it."""

from dataclasses import dataclass
from pathlib import Path

from nibble import text as graph_text
from nibble.compilation import workers
from nibble.compilation.compiler import DEFAULTS, Options, reproducer, reproducing_graph_passes, tuned
from nibble.compilation.reproducers import COMPILE, Reproducer
from nibble.graph import Module
from nibble.plan import calling_convention
from nibble.plan.planner import PlannedGraph, plan_graph
from nibble.targets import Machine, Target
from nibble_runtime.errors import Error
from nibble_runtime.executable import Platform

STAGES = ("program", "fused", "migraphx", "kernel", "tiled", "llvm", "rocdl", "llvmir", "asm", "binary")
"""In order. `rocdl` is another name for `llvm`."""

_ORDER = tuple(stage for stage in STAGES if stage != "rocdl")
_SUFFIXES = {"program": "mxt", "fused": "mxt", "llvmir": "ll", "asm": "s"}
_BINARY_SUFFIXES = {Platform.AMD: "hsaco", Platform.NVIDIA: "ptx", Platform.HOST: "so"}


@dataclass(frozen=True)
class Emission:
    """What a worker is to make of a module."""

    stage: str
    generic: bool = False
    debug: bool = False
    native_fp4: bool = False
    fast_math: bool = True
    folder: Path | None = None
    """Where to write each stage on the way, as soon as it is made."""

    @staticmethod
    def of(stage: str, options: Options, generic: bool, folder: Path | None) -> "Emission":
        folder = folder and folder.absolute()  # A worker may have been started in another directory.
        return Emission(_canonical(stage), generic, options.debug, options.native_fp4, options.fast_math, folder)


def _canonical(stage: str) -> str:
    return "llvm" if stage == "rocdl" else stage


def between(first: str, last: str) -> tuple[str, ...]:
    """Both included."""
    return _ORDER[_ORDER.index(_canonical(first)) : _ORDER.index(_canonical(last)) + 1]


def file_name(stage: str, platform: Platform | None = None) -> str:
    """In a folder of stages. The names sort in the order of the stages. Only a binary's depends on the platform."""
    suffix = _BINARY_SUFFIXES[platform] if stage == "binary" and platform else _SUFFIXES.get(stage, "mlir")
    return f"{_ORDER.index(stage)}-{stage}.{suffix}"


def files_in(folder: Path) -> list[Path]:
    """What `emit` or `resume` may have written there, for any target."""
    names = {file_name(stage, platform) for stage in _ORDER for platform in Platform}
    names |= {f"{file_name(stage)}.data" for stage in graph_text.GRAPH_STAGES}
    return [folder / name for name in sorted(names) if (folder / name).is_file()]


def listing(
    module: Module, target: Target, stage: str, options: Options = DEFAULTS, folder: Path | None = None
) -> graph_text.Listing:
    """`module` at `program` or `fused`. With a `folder`, each stage up to that one is also written there."""
    for reached in between("program", stage):
        if reached == "fused":
            with reproducing_graph_passes(module, target, options):
                module = calling_convention.fuse(module, target, options.fast_math)
        listed = graph_text.Listing(module, reached, str(target))
        if folder:
            graph_text.write_file(listed, folder / file_name(reached))
    return listed


def emit(
    module: Module,
    target: Target,
    stage: str,
    options: Options = DEFAULTS,
    generic: bool = False,
    folder: Path | None = None,
) -> str | bytes:
    """All the kernels of `module`, at `migraphx` or a later stage. `folder` is as for `listing`."""
    if not isinstance(target, Machine):
        raise Error(f"the target {target} has no {stage} stage")
    fused = listing(module, target, "fused", options, folder).module
    planned = tuned(plan_graph(module, fused, target), target, options)
    arguments = list(planned.kernels.values()), target, Emission.of(stage, options, generic, folder)
    emitted = workers.run("emit", *arguments, reproducer=lambda: reproducer(module, target, options.fast_math))
    if options.debug and isinstance(emitted, str):
        emitted += "".join(f"{';' if stage == 'llvmir' else '//'} {note}\n" for note in _sharing(planned))
    return emitted


def _sharing(planned: PlannedGraph) -> list[str]:
    """A kernel that equal layers share has the locations of the first. These lines name the nodes of the others."""
    firsts = {step.kernel: step for step in reversed(planned.plan.steps)}
    later = [step for step in planned.plan.steps if step is not firsts[step.kernel] and step.nodes]
    return [f"{step.kernel} also computes {', '.join(map(ascii, step.nodes))}" for step in later]


def resume(
    text: str,
    filename: str,
    target: Target | None,
    stage: str,
    options: Options = DEFAULTS,
    generic: bool = False,
    folder: Path | None = None,
) -> str | bytes:
    """Goes on from the text of an MLIR stage. With no `target`, for the one that the text names."""
    arguments = text, filename, target, Emission.of(stage, options, generic, folder)
    whole = Reproducer(COMPILE[options.fast_math], text, str(target) if target else None)
    return workers.run("resume", *arguments, reproducer=lambda: whole)


def raise_text(text: str, filename: str) -> tuple[Module, str | None]:
    """The graph of the one `migraphx` function in `text`, and the target that the text names."""
    return workers.run("raise_text", text, filename, reproducer=lambda: Reproducer(COMPILE[True], text))


def unknown_passes(names: set[str]) -> list[str]:
    """Those of `names` that are no pass on MLIR, of ours or of its own."""
    return workers.run("unknown_passes", sorted(names), reproducer=lambda: Reproducer(",".join(sorted(names)), ""))
