"""Traces the graph that Dynamo captures into a graph of ATen operators, free of mutation, with fixed shapes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from nibble.frontends.aten.attention import keep_attention_whole
from nibble.frontends.aten.converters import CONVERTERS
from nibble.frontends.aten.tensors import tensors_in
from nibble.pytorch.partition import with_programs
from nibble.pytorch.settings import BackendSettings

aten = torch.ops.aten

Compiled = Callable[..., Any]


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Compiled:
    """The entry point of `torch.compile(backend="nibble")`. The modes are Inductor's, and change nothing here."""
    settings = BackendSettings.of(options or {})
    results = [node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder"]
    if any(tensor.grad_fn for tensor in tensors_in(results)):
        settings.report._warn("a graph", "it records gradients; for inference, call it under torch.no_grad()")
        return graph.forward
    keep_attention_whole(graph)
    compiler = aot_autograd(fw_compiler=partial(_compile, settings), decompositions=_decompositions())
    return compiler(graph, example_inputs)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into its core operators, for whatever has no converter."""
    others: list[Any] = [aten.cudnn_batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit_functional]
    others += [aten._native_batch_norm_legit.no_stats, aten._adaptive_avg_pool2d, aten.lerp]
    table = {**core_aten_decompositions(), **get_decompositions(others)}
    unlike_eager = get_decompositions(
        [aten.bernoulli, aten.linspace, aten.logspace, aten.max_unpool2d, aten.max_unpool3d]
    )
    return {op: steps for op, steps in table.items() if op not in CONVERTERS and op not in unlike_eager}


def _compile(settings: BackendSettings, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
    metadata = (context := TracingContext.try_get()) and context.fw_metadata
    weights = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices) if metadata else set()
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    if varying := [position for position, node in inputs if node.users and _is_symbolic(node.meta.get("val"))]:
        return make_boxed_func(ShapeSpecializer(graph, varying, weights, settings))
    return make_boxed_func(with_programs(graph, weights, settings))


def _is_symbolic(example: object) -> bool:
    return isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat) and has_free_symbols(example)


class ShapeSpecializer:
    """A graph with dynamic shapes. It is traced again for each set of shapes that it meets, up to Dynamo's limit."""

    def __init__(
        self, graph: fx.GraphModule, varying: list[int], weights: Collection[int], settings: BackendSettings
    ) -> None:
        self.graph, self.varying, self.weights, self.settings = graph, varying, weights, settings
        self._fixed: dict[tuple[object, ...], Compiled] = {}
        self._lock, self._is_full = Lock(), False
        self._reads_offsets = any(node.target is aten.sym_storage_offset.default for node in graph.graph.nodes)

    def __call__(self, *inputs: Any) -> Any:
        key = tuple(self._layout(inputs[position]) for position in self.varying)
        with self._lock:
            compiled = self._fixed.get(key) or self._specialize(key, inputs)
        return compiled(*inputs)

    def _layout(self, x: object) -> object:
        """The cache key of one input. Batches cut from one tensor differ in their offsets, which seldom matter."""
        return (x.shape, x.stride(), self._reads_offsets and x.storage_offset()) if isinstance(x, torch.Tensor) else x

    def _specialize(self, key: tuple[object, ...], inputs: Sequence[Any]) -> Compiled:
        if len(self._fixed) >= torch._dynamo.config.recompile_limit:
            if not self._is_full:
                self.settings.report._warn("a graph", "its shapes outnumber torch._dynamo.config.recompile_limit")
            self._is_full = True
            return self.graph.forward

        def on_tensors(*traced: Any) -> Any:
            return self.graph(*(a if isinstance(b, torch.Tensor) else b for a, b in zip(traced, inputs, strict=True)))

        # `make_fx` would take a tensor that is given twice to be one input, which the next call need not bear out.
        distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        fixed = make_fx(on_tensors, tracing_mode="fake", _allow_non_fake_inputs=True)(*distinct)
        self._fixed[key] = with_programs(fixed, self.weights, self.settings)
        return self._fixed[key]
