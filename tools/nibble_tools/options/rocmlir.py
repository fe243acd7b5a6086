"""rocmlir-driver's flags, for `nibble compile`. Each takes one dash or two, and `=` or a space."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from nibble import Error
from nibble.compilation import stages
from nibble.targets import get_target
from nibble_tools.options.unsupported import RefuseOption

_STAGES = {
    "migraphx": "migraphx",
    "migraphx-linalg": "migraphx",
    "highlevel": "kernel",
    "applicability": "tiled",
    "gpu": "tiled",
    "rocdl": "rocdl",
    "binary": "binary",
    "full": "binary",
}
"""The stage that corresponds to each of rocmlir-driver's pipelines."""

_PERF_CONFIG = "the tile decides it, so give the product a perf_config or use `nibble tune`"
_MEANINGLESS = {
    "host-pipeline": "there is no host code to lower; leave it out, and use `nibble run` or `nibble verify`",
    "host-async-coroutines": "there is no host code to lower; use `nibble run`",
    "cpu-only": "use --target cpu",
    "dump-pipelines": "use --mlir-timing, which lists the passes",
    "pass-pipeline": "use nibble-opt to run passes by name",
    "disable-verify-passes": "the IR is verified after every pass; --mlir-print-ir-after shows it first",
    "bare-ptr-memref-kernels=false": "kernels always take bare pointers; leave it out",
    "block_size": _PERF_CONFIG,
    "grid_size": _PERF_CONFIG,
}
_ALWAYS_SO = ("bare-ptr-memref-kernels", "bare-ptr-memref-kernels=true", "verify-passes", "mlir-disable-threading")


def add_rocmlir_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("as in rocmlir-driver", "with one of these, FILE defaults to standard input")

    def add(name: str, help: str = SUPPRESS, **settings: Any) -> None:
        group.add_argument(f"-{name}", f"--{name}", help=help, **settings)

    summary = f"print the furthest stage among {', '.join(_STAGES)}"
    add("kernel-pipeline", summary, dest="kernel_stage", type=_last_stage, metavar="LIST")
    group.add_argument("-c", dest="kernel_stage", action="store_const", const="binary", help="-kernel-pipeline=full")
    add("arch", "--target; also in full, as in amdgcn-amd-amdhsa:gfx942:xnack-", metavar="A")
    add("targets", "--target", metavar="A,B")
    add("gO", type=_level)
    for name in _ALWAYS_SO:
        add(name, action="store_true")
    for name, advice in _MEANINGLESS.items():
        add(name, action=RefuseOption, nargs="?", const=f": {advice}")


def translate(arguments: Namespace) -> None:
    """Sets Nibble's own options from the rocmlir-driver flags that stand for them."""
    if arguments.kernel_stage and arguments.emit:
        raise Error("-kernel-pipeline and --emit both choose the stage to print; give one of them")
    arguments.emit = arguments.emit or arguments.kernel_stage
    named = [name for name in (arguments.target, arguments.targets, arguments.arch) if name]
    if len(named) > 1 and len({tuple(get_target(x.strip()) for x in names.split(",")) for names in named}) > 1:
        raise Error(f"--target, -targets and -arch all choose the target, and disagree: {' and '.join(named)}")
    if arguments.file is None and (arguments.kernel_stage or arguments.arch or arguments.targets):
        arguments.file = "-"
    arguments.target = named[0] if named else arguments.target


def _level(word: str) -> str:
    if word != "3":
        raise ArgumentTypeError("kernels are always optimised at level 3; --emit llvm shows the code before that")
    return word


def _last_stage(pipelines: str) -> str:
    """The latest stage that a list of pipelines reaches. The order in which the list is written does not matter."""
    names = [name.strip() for name in pipelines.split(",") if name.strip()] or ["migraphx"]
    if unknown := [name for name in names if name not in _STAGES]:
        raise ArgumentTypeError(f"there is no pipeline {unknown[0]!r}; there are {', '.join(_STAGES)}")
    return max((_STAGES[name] for name in names), key=stages.STAGES.index)
