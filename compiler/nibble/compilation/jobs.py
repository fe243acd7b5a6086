"""What a worker process is asked to do. Arguments and results are plain data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mlir import ir

from nibble.compilation.inspection import inspector
from nibble.compilation.stages import Emission, between, file_name
from nibble.graph import Module
from nibble.lowering import external_functions
from nibble.lowering.emit.frame import LaunchConfig
from nibble.lowering.kernel import forms
from nibble.lowering.kernel.conversion import choices
from nibble.lowering.kernel.perf_configs import set_perf_config
from nibble.lowering.kernel.writer import PACKING
from nibble.lowering.llvm.codegen import CODEGEN, Code, codegen
from nibble.lowering.llvm.debug_info import DEBUG_INFO, add_debug_info
from nibble.lowering.module_attributes import MAPS_BY_VALUE, STAGE, TARGET, attribute, set_attribute, target_of
from nibble.lowering.pass_runner import PassFailure, replayable, run_pass
from nibble.lowering.pipeline import PASSES, STAGE_PASSES, lower
from nibble.lowering.signatures import launch_sizes
from nibble.lowering.translate.function_attributes import argument_attribute
from nibble.lowering.translate.realize_fp4 import realize_fp4
from nibble.lowering.translate.to_mlir import add_function
from nibble.passes import tracing
from nibble.plan.calling_convention import NamedSource
from nibble.plan.kernels import CompiledKernel, KernelSource
from nibble.plan.packing import Packing
from nibble.targets import Machine, Target, default_target, get_target
from nibble_dialects import create_context, parse, to_text
from nibble_dialects.pipelines import is_pass
from nibble_runtime.atomic import write_atomically
from nibble_runtime.errors import Error
from nibble_runtime.executable import Kernel

NAMED_PASSES = PASSES | {DEBUG_INFO: add_debug_info, CODEGEN: codegen}
"""Every pass on MLIR that is written in Python."""


@contextmanager
def _context() -> Iterator[None]:
    with create_context(), ir.Location.unknown():
        yield


def _translate(kernels: Sequence[KernelSource], target: Machine) -> ir.Module:
    module = ir.Module.create()
    set_attribute(module, STAGE, "migraphx")
    set_attribute(module, TARGET, target)
    if target.has_tma and not any(isinstance(kernel, NamedSource) for kernel in kernels):
        module.operation.attributes[MAPS_BY_VALUE] = ir.UnitAttr.get()
    for kernel in kernels:
        function = add_function(module, kernel.module, arch=target.name, constants=kernel.constants)
        if kernel.perf_config:
            set_perf_config(function, kernel.perf_config)
    return module


@contextmanager
def _code(module: ir.Module, debug: bool) -> Iterator[Code]:
    if debug:
        run_pass(DEBUG_INFO, add_debug_info, module)
    with replayable(CODEGEN, module), tracing.timed(CODEGEN):
        yield Code(module)


def _reach(module: ir.Module, stage: str, emission: Emission) -> str | bytes:
    if not attribute(module, STAGE) and stage != "migraphx":
        run_pass(
            "migraphx-to-launches",
            partial(external_functions.migraphx_to_launches, fast_math=emission.fast_math),
            module,
        )
    if attribute(module, STAGE):  # Otherwise it is from outside, and is printed as it came.
        lower(module, stage if stage in STAGE_PASSES else "llvm")
    if stage == "migraphx" and emission.native_fp4:
        run_pass("migraphx-realize-fp4", realize_fp4, module)
    if stage in STAGE_PASSES:
        return to_text(module, emission.generic, emission.debug)
    with _code(module, emission.debug) as code:
        return code.llvmir() if stage == "llvmir" else code.asm() if stage == "asm" else code.binary()


def _finish(module: ir.Module, emission: Emission) -> str | bytes:
    if not emission.folder:
        return _reach(module, emission.stage, emission)
    first = attribute(module, STAGE) or "migraphx"
    for stage in (first in STAGE_PASSES and between(first, emission.stage)) or [emission.stage]:
        made = _reach(module, stage, emission)
        name = file_name(stage, target_of(module).platform if stage == "binary" else None)
        write_atomically(emission.folder / name, made.encode() if isinstance(made, str) else made)
    return made


def compile_kernel(source: KernelSource, target: Machine) -> CompiledKernel:
    with _context():
        module = _translate([source], target)
        offered = choices(module.body.operations[0], target)
        lower(module, "kernel")
        function = ir.SymbolTable(module.operation)[source.module.name]
        found = [argument_attribute(function, place, PACKING) for place in range(len(source.module.parameters))]
        packings = tuple(None if x is None else forms.from_attribute(x, Packing, PACKING, least=0) for x in found)
        lower(module, "llvm")
        [launch] = launch_sizes(module).values()
        by_value = bool(launch.maps) and MAPS_BY_VALUE in module.operation.attributes
        with _code(module, source.debug) as code:
            kernel = Kernel(source.module.name, code.binary(), **vars(launch), maps_by_value=by_value)
        return CompiledKernel(kernel, packings, offered)


def compile_text(text: str) -> tuple[bytes, dict[str, LaunchConfig]]:
    """The binary of a module that names its target, and how each of its kernels is launched."""
    with _context():
        module = parse(text, "<module>")
        lower(module, "llvm")
        with _code(module, debug=False) as code:
            return code.binary(), launch_sizes(module)


def inspect_kernel(source: KernelSource, target: Machine) -> inspector.Inspection:
    with _context():
        return inspector.inspect(_translate([source], target))


def emit(kernels: Sequence[KernelSource], target: Machine, emission: Emission) -> str | bytes:
    with _context():
        return _finish(_translate(kernels, target), emission)


def resume(text: str, filename: str, target: Target | None, emission: Emission) -> str | bytes:
    with _context():
        module = parse(text, filename)
        current, named = attribute(module, STAGE), external_functions.named_target(module)
        if not current and emission.stage == "migraphx":
            return _finish(module, emission)
        target = target or (get_target(named) if named else default_target())
        if not isinstance(target, Machine):
            raise Error(f"the target {target} has no {emission.stage} stage")
        if current not in (None, "migraphx") and named and get_target(named) != target:
            raise Error(f"{filename}: its {current} stage was made for {named}, not {target}")
        set_attribute(module, TARGET, target)
        try:
            return _finish(module, emission)
        except PassFailure as failure:
            if current in (None, "migraphx"):
                raise
            raise Error(str(failure)) from None  # The verifiers let through much that a later stage must not hold.


def unknown_passes(names: Sequence[str]) -> list[str]:
    with _context():
        return [name for name in names if not is_pass(name, NAMED_PASSES)]


def raise_text(text: str, filename: str) -> tuple[Module, str | None]:
    with _context():
        module = parse(text, filename)
        if (stage := attribute(module, STAGE)) not in (None, "migraphx"):
            raise Error(f"{filename}: the {stage} stage can be compiled further with --emit, but has no program to run")
        functions = external_functions.functions(module)
        if len(functions) != 1:
            raise Error(f"{filename}: only a module of one function can be run, and this one has {len(functions)}")
        return external_functions.meaning(functions[0], ours=bool(stage)), external_functions.named_target(module)
