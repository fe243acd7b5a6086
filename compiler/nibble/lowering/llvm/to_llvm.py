"""The pass `tiled-to-llvm`: upstream's conversions, and on the CPU one signature for all kernels."""

from mlir import ir
from mlir.dialects import llvm

from nibble.lowering.emit.frame import LaunchConfig
from nibble.lowering.emit.ssa import type_of
from nibble.lowering.module_attributes import MAPS_BY_VALUE, STAGE, set_attribute, target_of
from nibble.lowering.pass_runner import run_native
from nibble.lowering.tiled.conversion import LAUNCH, copy_sizing
from nibble.targets import Machine
from nibble_dialects import records
from nibble_dialects.kernel.operations import VARIANTS
from nibble_dialects.traversal import walk
from nibble_runtime.executable import TENSOR_MAP_BYTES, Platform


def _pipeline(target: Machine) -> str:
    options = f"index-bitwidth={target.index_bits} use-bare-ptr-memref-call-conv=true"
    match target.platform:
        case Platform.AMD:
            return f"gpu.module(convert-scf-to-cf, convert-gpu-to-rocdl{{chipset={target.chip} {options}}})"
        case Platform.NVIDIA:
            return f"gpu.module(convert-scf-to-cf, convert-gpu-to-nvvm{{{options}}}, convert-nvvm-to-llvm)"
    return f"convert-scf-to-cf, convert-func-to-llvm{{{options}}}, convert-to-llvm"


def tiled_to_llvm(module: ir.Module) -> None:
    target = target_of(module)
    run_native(f"{_pipeline(target)}, reconcile-unrealized-casts", module)
    if target.platform is Platform.HOST:
        for kernel in [
            op for op in module.body.operations if isinstance(op, llvm.LLVMFuncOp) and LAUNCH in op.attributes
        ]:
            with ir.InsertionPoint(module.body), kernel.location:
                _add_entry_point(kernel)
    if MAPS_BY_VALUE in module.operation.attributes:
        for op in walk(module.operation):
            if LAUNCH in op.attributes:
                _take_maps_by_value(op)
    set_attribute(module, STAGE, "llvm")


def _take_maps_by_value(kernel: ir.Operation) -> None:
    """Makes the kernel's tensor maps a `__grid_constant__` parameter, which a `gpu.func` cannot express."""
    launch = records.read(kernel.attributes[LAUNCH], LaunchConfig, LAUNCH, 0, records.declared_symbols(kernel))
    if size := len(launch.maps) * TENSOR_MAP_BYTES:
        maps = ir.Attribute.parse(f"{{llvm.byval = !llvm.array<{size} x i8>, llvm.align = 64, nvvm.grid_constant}}")
        *buffers, _ = kernel.attributes["arg_attrs"]
        kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([*buffers, maps])


def _add_entry_point(kernel: llvm.LLVMFuncOp) -> None:
    """Adds `void name(void **buffers, int64_t task)`, which is how the scheduler calls every kernel.

    The values of the kernel's symbols follow the pointers in `buffers`.
    """
    name, pointer = kernel.sym_name.value, type_of("!llvm.ptr")
    entry = llvm.LLVMFuncOp(name, ir.TypeAttr.get(type_of("!llvm.func<void (ptr, i64)>")))
    entry.attributes[LAUNCH] = kernel.attributes[LAUNCH]
    copy_sizing(kernel, entry)
    for moved in filter(kernel.attributes.__contains__, (LAUNCH, records.SYMBOLS, VARIANTS)):
        del kernel.attributes[moved]
    kernel.attributes["sym_name"] = ir.StringAttr.get(f"{name}.task")
    kernel.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    for function in (entry, kernel):  # There is no C library to call, and 512-bit vectors are meant as written.
        function.attributes["passthrough"] = ir.Attribute.parse('["no-builtins", ["min-legal-vector-width", "512"]]')

    block = entry.body.blocks.append(pointer, type_of("i64"))
    with ir.InsertionPoint(block):
        table, task = block.arguments
        types = enumerate(list(kernel.body.blocks[0].arguments.types)[:-1])
        buffers = [llvm.load(type, llvm.getelementptr(pointer, table, [], [i], pointer, None)) for i, type in types]
        llvm.call(None, [*buffers, task], [], [], callee=f"{name}.task")
        llvm.return_()
