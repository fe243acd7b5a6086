"""Compiles a graph into an executable: fuses it, gets each kernel from the cache or a worker, and plans memory."""

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from io import BytesIO
from typing import TypeVar

from nibble import text
from nibble.compilation import cache, tuning_file, workers
from nibble.compilation.reproducers import COMPILE, Reproducer
from nibble.graph import Array, ElementType, Module, Value, ops
from nibble.passes import tracing
from nibble.passes.pipeline import fuse_for
from nibble.plan import calling_convention
from nibble.plan.calling_convention import MlirFunction
from nibble.plan.kernels import CompiledKernel, KernelSource, launched
from nibble.plan.memory import check_sizes, plan_arena, size_of
from nibble.plan.packing import Packing
from nibble.targets import Cpu, Machine, Target
from nibble_runtime import processor
from nibble_runtime.buffers import aligned_bytes
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.executable import Buffer, Executable, Launch, Space, Tensor

Item = TypeVar("Item")


@dataclass(frozen=True)
class Options:
    fast_math: bool = True
    debug: bool = False
    executor: Executor | None = None
    """Where kernels compile. By default, in up to as many processes as there are cores."""
    native_fp4: bool = False
    """Whether the text of the `migraphx` stage has `f4E2M1FN` in place of the fp8 carrier."""


DEFAULTS = Options()

KERNELS_A_WORKER = 6
"""Starting a worker takes about as long as compiling this many, and 100 MB."""


def compile_module(module: Module, target: Target, options: Options = DEFAULTS) -> Executable:
    assert isinstance(target, Machine)
    fused, sources = plan_kernels(module, target, options)
    return assemble(module, fused, compile_kernels(sources, target, options), target)


def plan_kernels(module: Module, target: Machine, options: Options) -> tuple[Module, list[KernelSource]]:
    """The fused graph, and the kernel of each launch."""
    with reproducing_graph_passes(module, target, options):
        fused = fuse_for(module, target, options.fast_math)
    check_sizes(calls := launched(fused), target)
    return fused, tuned([KernelSource.of(call, options.debug).anonymous() for call in calls], target, options)


@contextmanager
def reproducing_graph_passes(module: Module, target: Target, options: Options) -> Iterator[None]:
    """A fault in the block, which fuses `module`, leaves a reproducer."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as fault:
        message = f"a graph pass failed: {traceback.format_exc().strip()}"
        raise InternalError(message, reproducer(module, target, options.fast_math).save()) from fault


def tuned(sources: list[KernelSource], target: Machine, options: Options) -> list[KernelSource]:
    """With the tiles that the tuning file names. It is the default kernel that knows its problem and its choices."""
    if not (winners := tuning_file.read(tuning_file.default_path(), target)):
        return sources
    with tracing.recording(None):
        offers = [kernel.choices for kernel in compile_kernels([x.anonymous() for x in sources], target, options)]
    return [
        x.choosing(winners.get(offer.problem), offer) if offer else x for x, offer in zip(sources, offers, strict=True)
    ]


def assemble(module: Module, fused: Module, kernels: Sequence[CompiledKernel], target: Machine) -> Executable:
    """From the kernel of each launch of `fused`. Plans the memory and packs the constants."""
    calls = launched(fused)
    offsets, arena = plan_arena(calls, set(fused.outputs))
    buffers = {value: Buffer(Space.ARENA, offset, size_of(value)) for value, offset in offsets.items()}
    for space, values in ((Space.INPUT, fused.parameters), (Space.OUTPUT, fused.outputs)):
        buffers |= {value: Buffer(space, place, size_of(value)) for place, value in enumerate(values)}

    constants: list[Array] = []
    packed: dict[tuple[Value, Packing | None], Buffer] = {}

    def buffer(value: Value, packing: Packing | None) -> Buffer:
        if isinstance(value.op, ops.Literal) and (value, packing) not in packed:
            constants.append(aligned_bytes(packing.apply(value.op.data) if packing else value.op.data))
            packed[value, packing] = Buffer(Space.CONSTANT, len(constants) - 1, constants[-1].size)
        return buffers.get(value) or packed[value, packing]

    launches = tuple(
        Launch(
            compiled.kernel, (*map(buffer, call.inputs, compiled.packings), buffers[call]), KernelSource.of(call).nodes
        )
        for call, compiled in zip(calls, kernels, strict=True)
    )
    limits = _index_limits(module)
    return Executable(
        target.platform,
        target.chip,
        target.needs if isinstance(target, Cpu) else (),
        tuple(tensor_of(name, value, limits.get(value)) for name, value in module.named_parameters.items()),
        tuple(map(tensor_of, module.output_labels, fused.outputs)),
        tuple(constants),
        arena,
        launches,
    )


def tensor_of(name: str, value: Value, index_limit: int | None = None) -> Tensor:
    """An executable's input or output that holds `value`, with its strides."""
    return Tensor(name, value.type, value.lens, value.shape.strides, index_limit)


def _index_limits(module: Module) -> dict[Value, int]:
    """For each input that is wholly used to index a table, the table's length. A kernel cannot report a bad index."""
    limits: dict[Value, int] = {}
    for value in module.values:
        match value:
            case Value(ops.Gather(axis), [table, indices]):
                while isinstance(indices.op, ops.Bijection) or _is_widening(indices):
                    [indices] = indices.inputs
                limits[indices] = min(table.lens[axis], limits.get(indices, table.lens[axis]))
    return limits


def _is_widening(value: Value) -> bool:
    return isinstance(value.op, ops.Convert) and value.type is ElementType.I64 and value.inputs[0].type.is_integer


def compile_kernels(sources: Sequence[KernelSource], target: Machine, options: Options) -> list[CompiledKernel]:
    keys = [cache.key(source, target) for source in sources]
    by_key = dict(zip(keys, sources, strict=True))
    if tracing.current():  # Every pass must run, and their output must not mingle.
        found = {key: compile_kernel(source, target) for key, source in by_key.items()}
    else:
        found = {key: compiled for key in by_key if (compiled := cache.load(key))}
    if missing := [key for key in by_key if key not in found]:
        with nullcontext(options.executor) if options.executor else local_pool(len(missing)) as pool:
            results = pool.map(_compile_entry, missing, [by_key[key] for key in missing], [target] * len(missing))
            for key, compiled in zip(missing, with_progress(results, len(missing)), strict=True):
                cache.store(key, compiled)
                found[key] = compiled
        cache.trim(cache.size_limit())
    return [found[key] for key in keys]


def local_pool(kernels: int) -> Executor:
    """Each thread keeps one worker process busy."""
    return ThreadPoolExecutor(min(processor.thread_count(), -(-kernels // KERNELS_A_WORKER)))


def _compile_entry(key: str, source: KernelSource, target: Machine) -> CompiledKernel:
    """This may run on another machine."""
    if cache.key(source, target) != key:
        raise Error("the executor's workers have another version of Nibble than this process has")
    return compile_kernel(source, target)


def compile_kernel(source: KernelSource, target: Machine) -> CompiledKernel:
    return workers.run("compile_kernel", source, target, reproducer=lambda: reproducer(source.module, target))


def reproducer(module: Module, target: Target, fast_math: bool = True) -> Reproducer:
    text.write(text.Listing(module, "program", str(target)), stream := BytesIO())
    return Reproducer(COMPILE[fast_math], stream.getvalue().decode())


def with_progress(results: Iterator[Item], count: int) -> Iterable[Item]:
    if not (sys.stderr and sys.stderr.isatty()):
        return results
    from rich.console import Console
    from rich.progress import track

    return track(results, "Compiling kernels", total=count, console=Console(stderr=True), transient=True)


def plan_function(function: MlirFunction, target: Machine, options: Options) -> tuple[Module, list[KernelSource]]:
    """As `plan_kernels`. A `perf_config` counts for more than the tuning file."""
    with reproducing_graph_passes(function, target, options):
        fused = calling_convention.fuse(function, target, options.fast_math)
    sources = [
        replace(source, debug=options.debug) for source in calling_convention.kernel_sources(function, fused, target)
    ]
    return fused, sources if function.perf_config else tuned(sources, target, options)


def compile_function(function: MlirFunction, target: Target, options: Options) -> Executable:
    """Compiles an MLIR function to an executable, keeping its calling convention."""
    assert isinstance(target, Machine)
    fused, sources = plan_function(function, target, options)
    executable = assemble(function, fused, compile_kernels(sources, target, options), target)
    outputs = [replace(tensor, lens=x.lens) for tensor, x in zip(executable.outputs, function.outputs, strict=True)]
    return replace(executable, outputs=tuple(outputs))
