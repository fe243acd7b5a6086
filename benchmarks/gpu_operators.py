"""Ordinary work for `gpu_breadth.py` and `gpu_sweep.py`: each as an ONNX model and as PyTorch code, on equal data."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod, sqrt

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gpu_workloads import BF16, F32, Data, Workload, on_gpu
from nibble.frontends.onnx.model import load
from nibble.graph import Array, ElementType

BLOCK = 32
"""The weights that share a scale."""

E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)

Lens = Sequence[int]


class Graph(Data):
    """An ONNX graph in the making. Calling it adds a node, whose inputs are names, or arrays that become constants."""

    def __init__(self, type: ElementType) -> None:
        super().__init__(type)
        self.nodes, self.constants, self.onnx_type = [], [], helper.np_dtype_to_tensor_dtype(type.dtype)

    def __call__(self, op: str, *inputs: str | Array | list, outputs: int = 1, **attributes) -> str:
        """Gives the node's first output."""
        names = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        inputs = [x if isinstance(x, str) else self.constant(numpy_helper.from_array(np.asarray(x))) for x in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0]

    def constant(self, tensor: TensorProto) -> str:
        tensor.name = f"w{len(self.constants)}"
        self.constants.append(tensor)
        return tensor.name

    def input(self, *lens: int) -> str:
        return super().input(*lens).op.parameter

    def workload(self, outputs: list[str], peer: Callable, weights: Sequence[Callable] = ()) -> Workload:
        """Each output is a copy of the work. `peer` takes the inputs, and then what each of `weights` gives."""
        inputs = [helper.make_tensor_value_info(name, self.onnx_type, x.shape) for name, x in self.inputs.items()]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(self.nodes, "work", inputs, results, self.constants), opset_imports=opsets
        )

        def prepare():
            tensors = [*map(on_gpu, self.inputs.values()), *(weight() for weight in weights)]
            return lambda: y if isinstance(y := peer(*tensors), list) else [y]

        return Workload(load(model).module(), self.inputs, prepare, len(outputs))


def functional():
    import torch

    return torch.nn.functional


Linear = tuple[Callable[[str], str], Callable]
"""A function that multiplies by new weights in the graph, and one that gives them to the peer as a float `[n, k]`."""


def dense_weights(g: Graph, n: int, k: int) -> Linear:
    matrix = g.normal(k, n, scale=1 / sqrt(k))
    return lambda x: g("MatMul", x, matrix), lambda: on_gpu(matrix).T.contiguous()


def mxfp4_weights(g: Graph, n: int, k: int) -> Linear:
    codes, exponents = (
        g.rng.integers(0, 256, (n, k // 2), np.uint8),
        g.rng.integers(118, 121, (n, k // BLOCK), np.uint8),
    )
    stored = g.constant(helper.make_tensor("", TensorProto.FLOAT4E2M1, [n, k], codes.tobytes(), raw=True))
    scales = exponents.view(ElementType.E8M0.dtype)
    matrix = g("Transpose", g("DequantizeLinear", stored, scales, axis=1, block_size=BLOCK, output_dtype=g.onnx_type))
    return lambda x: g("MatMul", x, matrix), lambda: _widened(codes, E2M1, scales, g.type)


def int4_weights(g: Graph, n: int, k: int) -> Linear:
    codes = g.rng.integers(0, 256, (n, k // BLOCK, BLOCK // 2), np.uint8)
    scales, levels = g.normal(n, k // BLOCK, scale=0.0005, mean=0.004), np.arange(-8, 8, dtype=np.float32)

    def multiply(x: str) -> str:
        return g("MatMulNBits", x, codes, scales, domain="com.microsoft", K=k, N=n, bits=4, block_size=BLOCK)

    return multiply, lambda: _widened(codes, levels, scales, g.type)


def _widened(codes: Array, levels: Array, scales: Array, type: ElementType):
    import torch

    packed = on_gpu(codes).long()
    numbers = on_gpu(levels)[torch.stack([packed & 15, packed >> 4], -1)].reshape(*scales.shape, BLOCK)
    return (numbers * on_gpu(scales.astype(np.float32))[..., None]).flatten(1).to(getattr(torch, type.dtype.name))


def product(weights: Callable[..., Linear], type: ElementType, m: int, n: int, k: int, copies: int) -> Workload:
    """The peer is cuBLAS, on weights that were widened beforehand."""
    g = Graph(type)
    layers, matrices = zip(*(weights(g, n, k) for _ in range(copies)), strict=True)
    outputs = [layer(g.input(m, k)) for layer in layers]
    return g.workload(outputs, lambda *xs: list(map(functional().linear, xs[:copies], xs[copies:])), matrices)


def attention(type: ElementType, lens: Lens, shared_heads: int, keys: int, causal: bool = False) -> Workload:
    """The queries are `[batch, heads, queries, width]`, and the keys and values have `shared_heads` heads."""
    g, (batch, heads, _, width) = Graph(type), lens
    operands = g.input(*lens), *(g.input(batch, shared_heads, keys, width) for _ in "kv")

    def peer(*qkv):
        return functional().scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=heads != shared_heads)

    return g.workload([g("Attention", *operands, is_causal=int(causal))], peer)


def llama(tokens: int, past: int, layers: int = 4) -> Workload:
    """Layers of an 8B Llama with MXFP4 weights, without rotary embedding. The peer is `torch.compile` in bf16."""
    g, hidden, inner, heads, shared_heads, width = Graph(BF16), 4096, 14336, 32, 8, 128
    x, gain, matrices = g.input(1, tokens, hidden), np.ones(hidden, BF16.dtype), []
    widths = hidden, shared_heads * width, shared_heads * width

    def linears(k: int, *ns: int) -> tuple[Callable[[str], str], ...]:
        """Layers with one input, whose weights the peer joins."""
        own, parts = zip(*(mxfp4_weights(g, n, k) for n in ns), strict=True)
        matrices.append(lambda: _joined([part() for part in parts]))
        return own

    for _ in range(layers):
        qkv, [out] = linears(hidden, *widths), linears(hidden, hidden)
        (gate, up), [down] = linears(hidden, inner, inner), linears(inner, hidden)
        cache = ["", *(g.input(1, shared_heads, past, width) for _ in "kv")] if past else []
        counts = {"q_num_heads": heads, "kv_num_heads": shared_heads, "is_causal": int(not past)}
        h = g("RMSNormalization", x, gain)
        x = g("Add", x, out(g("Attention", *(linear(h) for linear in qkv), *cache, outputs=3, **counts)))
        gated = gate(h := g("RMSNormalization", x, gain))
        x = g("Add", x, down(g("Mul", g("Mul", gated, g("Sigmoid", gated)), up(h))))

    def layer(x, qkv, out, gate_up, down, *cache):
        f = functional()
        parts = f.linear(f.rms_norm(x, (hidden,), eps=1e-5), qkv).split(widths, -1)
        q, *kv = (part.view(1, tokens, -1, width).transpose(1, 2) for part in parts)
        kv = [_joined([old, new], 2) for old, new in zip(cache, kv, strict=True)] if past else kv
        context = f.scaled_dot_product_attention(q, *kv, is_causal=not past, enable_gqa=True)
        x = x + f.linear(context.transpose(1, 2).reshape(x.shape), out)
        gate, up = f.linear(f.rms_norm(x, (hidden,), eps=1e-5), gate_up).chunk(2, -1)
        return x + f.linear(f.silu(gate) * up, down)

    def peer(x, *tensors):
        import torch

        compiled, caches, own = torch.compile(layer, dynamic=False), tensors[: -4 * layers], tensors[-4 * layers :]
        return reduce(lambda x, i: compiled(x, *own[4 * i : 4 * i + 4], *caches[2 * i : 2 * i + 2]), range(layers), x)

    return g.workload([x], peer, matrices)


def _joined(tensors: list, axis: int = 0):
    import torch

    return torch.cat(tensors, axis)


def _on_image(
    g: Graph, lens: Lens, last: bool, ours: Callable[[str], str], theirs: Callable, *weights: Array
) -> Workload:
    """Applies a layer to an image of `lens`, which are NCHW. With `last`, both sides store all in NHWC."""
    to_first, to_last = (0, 3, 1, 2), (0, 2, 3, 1)
    if not last:
        return g.workload([ours(g.input(*lens))], theirs, [lambda w=w: on_gpu(w) for w in weights])
    y = g("Transpose", ours(g("Transpose", g.input(*(lens[axis] for axis in to_last)), perm=to_first)), perm=to_last)
    filters = [lambda w=w: on_gpu(w.transpose(to_last)).permute(to_first) for w in weights]
    return g.workload([y], lambda x, *w: theirs(x.permute(to_first), *w).permute(to_last), filters)


def convolution(
    type: ElementType, lens: Lens, outputs: int, side: int, stride: int = 1, groups: int = 1, last: bool = True
) -> Workload:
    g, window = Graph(type), (lens[1] // groups, side, side)
    filters = g.normal(outputs, *window, scale=1 / sqrt(prod(window)))
    return _on_image(
        g,
        lens,
        last,
        lambda x: g("Conv", x, filters, group=groups, pads=[side // 2] * 4, strides=[stride] * 2),
        lambda x, w: functional().conv2d(x, w, None, stride, side // 2, 1, groups),
        filters,
    )


def transposed_convolution(type: ElementType, lens: Lens, outputs: int, side: int, last: bool = True) -> Workload:
    """It doubles the height and the width."""
    g, padding, extra = Graph(type), (side - 1) // 2, side % 2
    filters = g.normal(lens[1], outputs, side, side, scale=1 / sqrt(lens[1]))
    return _on_image(
        g,
        lens,
        last,
        lambda x: g("ConvTranspose", x, filters, pads=[padding] * 4, strides=[2, 2], output_padding=[extra] * 2),
        lambda x, w: functional().conv_transpose2d(x, w, None, 2, padding, extra),
        filters,
    )


def pooling(type: ElementType, lens: Lens, largest: bool, side: int, stride: int, last: bool = True) -> Workload:
    g, padding = Graph(type), (side - 1) // 2
    window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
    return _on_image(
        g,
        lens,
        last,
        lambda x: g("MaxPool", x, **window) if largest else g("AveragePool", x, count_include_pad=1, **window),
        lambda x: (functional().max_pool2d if largest else functional().avg_pool2d)(x, side, stride, padding),
    )


def reduction(name: str, type: ElementType, lens: Lens, axis: int) -> Workload:
    """`name` is PyTorch's: sum, mean, amax or argmax."""
    g, operators = Graph(type), {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax"}
    x = g.input(*lens)
    y = g("ArgMax", x, axis=axis) if name == "argmax" else g(operators[name], x, [axis])
    return g.workload([y], lambda x: getattr(x, name)(axis, keepdim=True))


def softmax(type: ElementType, lens: Lens, axis: int = -1) -> Workload:
    g = Graph(type)
    return g.workload([g("Softmax", g.input(*lens), axis=axis)], lambda x: x.softmax(axis))


def norm(name: str, type: ElementType, lens: Lens) -> Workload:
    """`name` is layer or rms, over the last axis; or group, with 32 groups."""
    g, width = Graph(type), lens[1 if name == "group" else -1]
    x, gain, bias = g.input(*lens), g.normal(width, scale=0.1, mean=1), g.normal(width, scale=0.1)
    op, operands, attributes, peer = {
        "layer": ("Layer", [gain, bias], {}, lambda x, *w: functional().layer_norm(x, (width,), *w)),
        "rms": ("RMS", [gain], {}, lambda x, *w: functional().rms_norm(x, (width,), *w, eps=1e-5)),
        "group": ("Group", [gain, bias], {"num_groups": 32}, lambda x, *w: functional().group_norm(x, 32, *w)),
    }[name]
    y = g(f"{op}Normalization", x, *operands, **attributes)
    return g.workload([y], peer, [lambda w=w: on_gpu(w) for w in operands])


def cumulative_sum(lens: Lens, axis: int = -1) -> Workload:
    g = Graph(F32)
    return g.workload([g("CumSum", g.input(*lens), np.array(axis))], lambda x: x.cumsum(axis))


def top_k(type: ElementType, lens: Lens, k: int) -> Workload:
    g = Graph(type)
    return g.workload([g("TopK", g.input(*lens), [k], outputs=2)], lambda x: x.topk(k).values)


def transpose(type: ElementType, lens: Lens, permutation: Sequence[int]) -> Workload:
    g = Graph(type)
    return g.workload([g("Transpose", g.input(*lens), perm=permutation)], lambda x: x.permute(permutation).contiguous())
