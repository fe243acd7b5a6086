"""The pass `kernel-to-tiled`."""

from contextlib import nullcontext

from mlir import ir
from mlir.dialects import func, gpu

from nibble.lowering.backends.cpu.contraction import CpuContraction, CpuFrame
from nibble.lowering.backends.cpu.fp4 import CpuFp4Contraction
from nibble.lowering.backends.gpu.attention import GpuAttention
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.staged import GpuContraction
from nibble.lowering.backends.nvidia.pipelined import PipelinedContraction
from nibble.lowering.backends.nvidia.skinny import SkinnyContraction
from nibble.lowering.emit.frame import Frame
from nibble.lowering.emit.inlining import Inliner, storage
from nibble.lowering.emit.ssa import Val, type_of
from nibble.lowering.kernel import forms
from nibble.lowering.module_attributes import MAPS_BY_VALUE, STAGE, set_attribute, target_of
from nibble.lowering.pass_runner import run_native
from nibble.lowering.tiled import loops
from nibble.targets import Cpu, Gpu
from nibble_dialects import Diagnostic
from nibble_runtime.errors import Error

LAUNCH = "nibble.launch"


def kernel_to_tiled(module: ir.Module) -> None:
    target = target_of(module)
    maps_by_value = MAPS_BY_VALUE in module.operation.attributes
    functions = {
        op.name.value: op for op in module.body.operations if isinstance(op, func.FuncOp) and not op.is_external
    }
    kernels = [
        (function, op.operation)
        for function in functions.values()
        for op in function.entry_block
        if op.name in forms.FORMS
    ]
    with ir.InsertionPoint(module.body), module.operation.location:
        container = gpu.GPUModuleOp("kernels").bodyRegion.blocks.append() if isinstance(target, Gpu) else module.body
    for table in [op for op in module.body.operations if op.operation.name == "memref.global"]:
        container.append(table)
    for function, op in kernels:
        try:
            with ir.InsertionPoint(container), op.location:
                if len(function.entry_block.operations) != 2:
                    raise Error("must be alone in its function")
                if isinstance(target, Cpu):
                    _write_for_cpu(target, function, forms.read(op), functions)
                elif isinstance(target, Gpu):
                    _write_for_gpu(target, function, forms.read(op), functions, maps_by_value)
        except Diagnostic:
            raise
        except Error as error:
            raise Diagnostic(op, f"cannot be lowered: {error}") from None
    for function in functions.values():
        function.erase()
    if isinstance(target, Gpu):
        module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    run_native("cse, canonicalize{region-simplify=disabled}, cse", module)
    set_attribute(module, STAGE, "tiled")


def _buffer_types(function: func.FuncOp) -> list[ir.Type]:
    types = list(function.type.inputs)
    if not all(isinstance(type, ir.MemRefType) and type.rank == 1 and type.has_static_shape for type in types):
        raise Error("takes only flat buffers of known size")
    return [ir.MemRefType.get(type.shape, type_of(storage(str(type.element_type)))) for type in types]


def _distinct(count: int) -> list[ir.Attribute]:
    """The result overlaps no input, and inputs are only read."""
    return [ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})] * count


def _write_for_cpu(target: Cpu, source: func.FuncOp, form: forms.Form, functions: dict[str, func.FuncOp]) -> None:
    buffers = _buffer_types(source)
    kernel = func.FuncOp(source.name.value, ([*buffers, type_of("index")], []))
    kernel.arg_attrs = [*_distinct(len(buffers)), ir.DictAttr.get()]
    with ir.InsertionPoint(block := kernel.add_entry_block()):
        *arguments, task = block.arguments
        frame = CpuFrame(target, Val(task))
        _write(frame, form, functions, arguments)
        func.return_([])
    kernel.attributes[LAUNCH] = forms.to_attribute(frame.launch)


def _write_for_gpu(
    target: Gpu, source: func.FuncOp, form: forms.Form, functions: dict[str, func.FuncOp], maps_by_value: bool
) -> None:
    buffers = _buffer_types(source)
    kernel = gpu.GPUFuncOp(ir.FunctionType.get(buffers, []), source.name.value, kernel=True)
    with ir.InsertionPoint(block := kernel.add_entry_block()):
        frame = GpuFrame(target, kernel, maps_by_value)
        with nullcontext() if _is_hoppers_own(form, target) else frame.after_previous_kernel():
            _write(frame, form, functions, list(block.arguments))
        gpu.return_([])
    types = [argument.type for argument in block.arguments]
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(_distinct(len(types)))
    kernel.attributes["known_block_size"] = ir.DenseI32ArrayAttr.get([frame.launch.block, 1, 1])
    kernel.attributes[LAUNCH] = forms.to_attribute(frame.launch)


def _is_hoppers_own(form: forms.Form, target: Gpu) -> bool:
    """These kernels have work to do before they wait for the kernel ahead of them."""
    return isinstance(form, forms.Contraction) and target.has_tma and not form.a.staged


def _write(frame: Frame, form: forms.Form, functions: dict[str, func.FuncOp], buffers: list[ir.Value]) -> None:
    def inliner(name: forms.ScalarFunction) -> Inliner:
        if name not in functions:
            raise Error(f"there is no function @{name}")
        return Inliner(frame, functions[name], buffers)

    match form, frame:
        case forms.Map() as form, _:
            loops.write_map(frame, form, inliner)
        case forms.Row() as form, _:
            loops.write_row(frame, form, inliner)
        case forms.Serial() as form, _:
            loops.write_serial(frame, form, inliner)
        case forms.Contraction() as form, CpuFrame() as frame if form.b.scales:
            CpuFp4Contraction(frame, form, inliner).write()
        case forms.Contraction() as form, CpuFrame() as frame:
            CpuContraction(frame, form, inliner).write()
        case forms.Attention() as form, GpuFrame() as frame:
            GpuAttention(frame, form, inliner).write()
        case forms.Attention(), _:
            raise Error("only a GPU has this form")
        case forms.Contraction() as form, GpuFrame() as frame if _is_hoppers_own(form, frame.target):
            (SkinnyContraction if form.b.scales else PipelinedContraction)(frame, form, inliner).write()
        case forms.Contraction() as form, GpuFrame() as frame:
            GpuContraction(frame, form, inliner).write()
