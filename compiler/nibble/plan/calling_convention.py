"""Cuts a function that was written in MLIR into launches, under rocMLIR's calling convention.

Its caller supplies bare pointers to the inputs and the outputs, which lie as the types say, and nothing else. So no
argument is packed, literals go into the kernels, and the whole is one launch wherever one kernel can compute it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from nibble.graph import Module, Value, ops, originating
from nibble.graph.access import reads
from nibble.graph.index import variables
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import parameter
from nibble.passes import fusion, tracing
from nibble.passes.attention import join_softmax
from nibble.passes.layout import layout_convolution
from nibble.passes.pipeline import fuse_for, graph_passes
from nibble.passes.rewriting import rewrite
from nibble.passes.split_k import split_k
from nibble.passes.widen_weights import widen_weights
from nibble.plan.kernels import KernelSource, launched
from nibble.plan.memory import check_sizes
from nibble.plan.storage import stored
from nibble.targets import Machine, Target
from nibble_runtime.executable import Platform

MOST_READS = 512
"""Of values at distinct places, for one element of a kernel's result. The kernel's code grows with them."""

_ADD_LAUNCHES = (layout_convolution, split_k, widen_weights)
"""These passes gain speed by storing more on the way."""


@dataclass(frozen=True, eq=False)
class MlirFunction(Module):
    """The graph of an MLIR function. Its parameters and outputs have the strides that the function's type states."""

    perf_config: str = ""


class NamedSource(KernelSource):
    """A caller finds this kernel by its name, so the cache may not hand over an equal one of another name."""

    @cached_property
    def structure(self) -> str:
        return f"{self.module.name}\n{super().structure}"


def fuse(module: Module, target: Target, fast_math: bool = True) -> Module:
    """The `fused` stage, of a `MlirFunction` or of any other module."""
    if not isinstance(module, MlirFunction):
        return fuse_for(module, target, fast_math)
    simplified = rewrite(module, join_softmax)  # MIGraphX spells it out, in types that the first passes would widen.
    for run in graph_passes(target, fast_math):
        if getattr(run, "func", run) not in (*_ADD_LAUNCHES, fusion.fuse):
            simplified = tracing.run_graph_pass(run, simplified)
    laid_out = simplified.returning(map(_laid_out_like, simplified.outputs, module.outputs))
    fused = tracing.run_graph_pass(fusion.fuse, laid_out)
    symbol = _symbol(module.name, target)
    return _as_one_launch(fused, symbol) or _as_several_launches(fused, symbol)


def kernel_sources(function: MlirFunction, fused: Module, target: Machine) -> list[KernelSource]:
    """One for each launch of `fused`."""
    check_sizes(calls := launched(fused), target)
    return [
        NamedSource(body, (), function.perf_config if _holds(body, ops.Product) else "") for body in map(_body, calls)
    ]


def _symbol(name: str, target: Target) -> str:
    """The function's own name, unless LLVM or the host's scheduler reserves it, or PTX cannot spell it."""
    is_ptx = isinstance(target, Machine) and target.platform is Platform.NVIDIA
    if re.fullmatch(r"[A-Za-z]\w*|_\w+" if is_ptx else r"(?!llvm\.|nibble_run$)[^\0]+", name, re.ASCII):
        return name
    return "mlir_" + re.sub(r"\W", lambda match: f"_{ord(match[0]):x}", name, flags=re.ASCII)


def _laid_out_like(value: Value, declared: Value) -> Value:
    """The passes keep the values of a result, but not its strides. An axis of stride 0 is stored once."""
    if declared.shape.is_standard and value.shape.is_standard:
        return value
    return stored(value, declared.shape.strides)


def _body(call: Value) -> Module:
    assert isinstance(call.op, ops.KernelCall)
    return call.op.module


def _holds(body: Module, *kinds: type) -> bool:
    return any(isinstance(value.op, kinds) for value in body.values)


def _as_one_launch(fused: Module, symbol: str) -> Module | None:
    """Fusion stores arithmetic that a product or a reduction would repeat, but a kernel can repeat it."""
    if len(fused.outputs) != 1 or not (calls := launched(fused)) or calls[-1] is not fused.outputs[0]:
        return None
    if any(_holds(_body(call), ops.Product, ops.Reduce, ops.Serial, ops.PackMxfp4) for call in calls[:-1]):
        return None
    whole = _kernel_of(calls[-1], fused.parameters, symbol)
    return fused.returning([whole]) if len(calls) == 1 or _is_small(_body(whole)) else None


def _is_small(body: Module) -> bool:
    [result] = body.outputs
    if sum(not fusion.is_free(value) for value in body.values if value.inputs) > fusion.MOST_OPERATORS:
        return False
    found = reads(result, variables("i", result.lens))
    is_simple = all(sum(i.cost for i in point) <= 2 * fusion.MOST_DIVISIONS for _, point in islice(found, MOST_READS))
    return is_simple and next(found, None) is None


def _as_several_launches(fused: Module, symbol: str) -> Module:
    names = {call: f"{symbol}_launch{place}" for place, call in enumerate(launched(fused))}
    new: dict[Value, Value] = {}
    for value in fused.values:
        new[value] = with_inputs(value, (new[x] for x in value.inputs))
        if value in names:
            buffers = [x for x in new[value].inputs if not isinstance(x.op, ops.Literal)]
            new[value] = _kernel_of(new[value], buffers, names[value])
    return fused.returning(new[value] for value in fused.outputs)


def _kernel_of(call: Value, arguments: Sequence[Value], name: str) -> Value:
    """`call` as a kernel of these arguments. The kernels and literals that it needs besides become part of it."""
    copies = {x: parameter(f"x{place}", x.shape) for place, x in enumerate(arguments)}
    for value in in_order([call], stop=set(arguments).__contains__):
        if value not in copies:
            is_call = isinstance(value.op, ops.KernelCall)
            copies[value] = _body(value).inline(*(copies[x] for x in value.inputs))[0] if is_call else value
    body = replace(_body(call), parameters=tuple(copies[x] for x in arguments), outputs=(copies[call],), name=name)
    with originating(call.origin):
        return ops.KernelCall(body)(*arguments)
