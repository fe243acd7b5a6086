"""The pass `migraphx-to-kernel`."""

from mlir import ir
from mlir.dialects.func import FuncOp

from nibble.graph import Module, ops
from nibble.lowering.kernel.contractions import attention, check_epilogue, contraction, tilings
from nibble.lowering.kernel.loops import map_form, row_form, serial_form
from nibble.lowering.kernel.perf_configs import perf_config_of, problem_key, spelling
from nibble.lowering.kernel.writer import KernelWriter
from nibble.lowering.module_attributes import STAGE, set_attribute, target_of
from nibble.lowering.translate.from_mlir import raise_function
from nibble.lowering.translate.function_attributes import constant_arguments
from nibble.passes import decompose
from nibble.passes.expand_elementwise import convolution_as_product
from nibble.passes.rewriting import rewrite
from nibble.plan.kernels import Choices
from nibble.targets import Machine
from nibble_dialects import Diagnostic
from nibble_dialects.kernel import forms
from nibble_runtime.errors import Error


def migraphx_to_kernel(module: ir.Module) -> None:
    """Replaces each function by a form and its scalar functions. It must fit one form, as fusion's kernels do."""
    target = target_of(module)
    for function in [op for op in module.body.operations if isinstance(op, FuncOp)]:
        writer = writer_for(function, target)
        try:
            with ir.InsertionPoint(function), function.location:
                writer.finish(_form(writer, writer.graph))
        except Error as error:
            raise Diagnostic(function, f"is not a kernel: {error}") from None
        function.erase()
    set_attribute(module, STAGE, "kernel")


def choices(function: FuncOp, target: Machine) -> Choices | None:
    """Lists what a `perf_config` may choose for a function that fits one form; None unless that is a contraction."""
    writer = writer_for(function, target)
    if not (products := [value for value in writer.graph.values if isinstance(value.op, ops.Dot | ops.QuantDot)]):
        return None
    offered = tilings(writer, products[-1])
    return Choices(problem_key(offered[0].matmul), tuple(dict.fromkeys(spelling(x.tile) for x in offered)))


def writer_for(function: FuncOp, target: Machine) -> KernelWriter:
    graph = rewrite(raise_function(function), *decompose.RULES, convolution_as_product)
    constants = [graph.parameters[place] for place in constant_arguments(function)]
    return KernelWriter(graph, target, constants, perf_config_of(function))


def _form(writer: KernelWriter, graph: Module) -> forms.Form:
    if not all(result.shape.elements for result in graph.outputs):
        raise Error("a kernel's results must not be empty")
    if any(isinstance(value.op, ops.Serial) for value in graph.values):
        return serial_form(writer)
    if products := [value for value in graph.values if isinstance(value.op, ops.Product)]:
        check_epilogue(graph.outputs, products)
        is_attention = isinstance(products[0].op, ops.Attention)
        return attention(writer, products) if is_attention else contraction(writer, *products)
    if reductions := [value for value in graph.values if isinstance(value.op, ops.Reduce)]:
        return row_form(writer, reductions)
    return map_form(writer)
