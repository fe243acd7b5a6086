"""The work that `gpu.py` times: each as a Nibble graph and as PyTorch code, on the same seeded data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import sqrt

import numpy as np

from nibble.graph import Array, ElementType, Module, Shape, Value, mx, ops, reference
from nibble.graph.value import literal, parameter

F16, BF16, F32 = ElementType.F16, ElementType.BF16, ElementType.F32


@dataclass(frozen=True)
class Workload:
    module: Module
    inputs: dict[str, Array]
    peer: Callable[[], Callable[[], list]]
    """Moves the data to the GPU, and gives a function that computes the module's outputs there."""
    repeats: int = 1
    """Copies of the work in one run. Each has its own weights, so that none stays in L2."""


def on_gpu(array: Array):
    import torch

    bits = np.ascontiguousarray(array).view(f"i{array.itemsize}")  # NumPy's bridge does not know bf16.
    return torch.from_numpy(bits).cuda().view(getattr(torch, array.dtype.name))


class Data:
    def __init__(self, type: ElementType) -> None:
        self.type, self.rng, self.inputs = type, np.random.default_rng(0), {}

    def normal(self, *lens: int, scale: float = 1, mean: float = 0) -> Array:
        return (self.rng.standard_normal(lens, np.float32) * np.float32(scale) + np.float32(mean)).astype(
            self.type.dtype
        )

    def input(self, *lens: int) -> Value:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.normal(*lens)
        return parameter(name, Shape(self.type, lens))


def dense(type: ElementType, size: int, repeats: int = 3) -> Workload:
    data = Data(type)
    operands = [data.input(size, size) for _ in range(2 * repeats)]
    module = Module(tuple(operands), tuple(map(ops.Dot(), operands[::2], operands[1::2])))

    def peer():
        tensors = list(map(on_gpu, data.inputs.values()))
        return lambda: [a @ b for a, b in zip(tensors[::2], tensors[1::2], strict=True)]

    return Workload(module, data.inputs, peer, repeats)


def mxfp4_weights(rows: int, size: int, repeats: int) -> Workload:
    """The peer multiplies by the same weights, widened to bf16 beforehand. Products that shared `x` would be joined."""
    data, weights = Data(BF16), []
    inputs = [data.input(rows, size) for _ in range(repeats)]
    for _ in range(repeats):
        codes = literal(data.rng.integers(0, 256, (size, size // 2), np.uint8), ElementType.FP4X2)
        scales = literal(data.rng.integers(118, 122, (size, size // 32), np.uint8).view(ElementType.E8M0.dtype))
        weights.append(ops.DequantizeLinear()(ops.UnpackFp4(1)(codes), mx.repeat_blocks(scales, 1, size)).convert(BF16))

    def peer():
        activations = list(map(on_gpu, data.inputs.values()))
        widened = [on_gpu(*reference.evaluate([w])) for w in weights]
        return lambda: [x @ w.T for x, w in zip(activations, widened, strict=True)]

    products = tuple(ops.Dot()(x, w.swapped) for x, w in zip(inputs, weights, strict=True))
    return Workload(Module(tuple(inputs), products), data.inputs, peer, repeats)


def bert_large(batch: int, length: int, layers: int = 24, hidden: int = 1024, heads: int = 16) -> Workload:
    """The encoder, without embeddings or a mask. The peer is `torch.compile` of linear layers and fused attention."""
    data = Data(F16)

    def affine(inputs: int, outputs: int) -> tuple[Array, Array]:
        return data.normal(outputs, inputs, scale=1 / sqrt(inputs)), data.normal(outputs, scale=0.02)

    def norm_weights() -> tuple[Array, Array]:
        return data.normal(hidden, scale=0.02, mean=1), data.normal(hidden, scale=0.02)

    sizes = [(hidden, hidden)] * 4 + [(hidden, 4 * hidden), (4 * hidden, hidden)]
    weights = [[*(affine(*size) for size in sizes), norm_weights(), norm_weights()] for _ in range(layers)]

    def linear(x: Value, matrix: Array, bias: Array) -> Value:
        return ops.Dot()(x, literal(matrix.T).broadcast_to((batch, *matrix.T.shape))) + literal(bias)

    def norm(x: Value, gain: Array, bias: Array) -> Value:
        centred = x.convert(F32) - ops.ReduceMean((2,))(x.convert(F32))
        deviation = ops.Sqrt()(ops.ReduceMean((2,))(centred * centred) + 1e-5)
        return (centred / deviation).convert(F16) * literal(gain) + literal(bias)

    x = start = data.input(batch, length, hidden)
    for *qkv, out, up, down, first, second in weights:
        q, k, v = (linear(x, *w).reshape((batch, length, heads, -1)).transpose((0, 2, 1, 3)) for w in qkv)
        scores = ops.Dot()(q, k.transpose((0, 1, 3, 2))) / sqrt(hidden // heads)
        context = ops.Dot()(ops.Softmax(3)(scores), v).transpose((0, 2, 1, 3)).reshape(x.lens)
        x = norm(linear(context, *out) + x, *first)
        wide = linear(x, *up).convert(F32)
        x = norm(linear((wide * 0.5 * (ops.Erf()(wide * sqrt(0.5)) + 1)).convert(F16), *down) + x, *second)

    def peer():
        import torch
        import torch.nn.functional as f

        @torch.compile(dynamic=False)
        def layer(x, q, k, v, out, up, down, first, second):
            split = (f.linear(x, *w).view(batch, length, heads, -1).transpose(1, 2) for w in (q, k, v))
            context = f.scaled_dot_product_attention(*split).transpose(1, 2).reshape(x.shape)
            x = f.layer_norm(f.linear(context, *out) + x, (hidden,), *first)
            return f.layer_norm(f.linear(f.gelu(f.linear(x, *up)), *down) + x, (hidden,), *second)

        tensors, first = [[list(map(on_gpu, pair)) for pair in own] for own in weights], on_gpu(data.inputs["x0"])
        return lambda: [reduce(lambda x, own: layer(x, *own), tensors, first)]

    return Workload(Module((start,), (x,)), data.inputs, peer)


def _resnet50(x, convolve, max_pool):
    """`convolve` takes the channels in and out, the window and the stride; it may add a shortcut, or omit its ReLU."""
    x, channels = max_pool(convolve(x, 3, 64, 7, 2)), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = convolve(convolve(x, channels, width, 1, 1), width, width, 3, stride)
            shortcut = x if block else convolve(x, channels, 4 * width, 1, stride, relu=False)
            x, channels = convolve(y, width, 4 * width, 1, 1, shortcut), 4 * width
    return x


def resnet50(batch: int) -> Workload:
    """Norms are folded on both sides. The peer is channels-last, with cuDNN's fused convolution, bias, add and ReLU."""
    data, layers = Data(F16), []

    def convolve(x: Value, inputs: int, outputs: int, side: int, stride: int, shortcut=None, relu=True) -> Value:
        filters = data.normal(outputs, inputs, side, side, scale=1 / sqrt(inputs * side * side))
        layers.append((filters, bias := data.normal(outputs, scale=0.02)))
        y = ops.Convolution((side // 2,) * 2, (stride,) * 2)(x, literal(filters)) + literal(bias.reshape(-1, 1, 1))
        y = y + shortcut if shortcut else y
        return ops.Relu()(y) if relu else y

    image = data.input(batch, 3, 224, 224)
    features = _resnet50(image, convolve, ops.Pooling(ops.PoolingMode.max, (1, 1), stride=(2, 2), lengths=(3, 3)))
    classifier = data.normal(1000, 2048, scale=0.02)
    logits = ops.Dot()(ops.ReduceMean((2, 3))(features).reshape((batch, 2048)), literal(classifier.T))

    def peer():
        import torch
        import torch.nn.functional as f

        last = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
        tensors = [(last(on_gpu(filters)), on_gpu(bias)) for filters, bias in layers]
        x, head = last(on_gpu(data.inputs["x0"])), on_gpu(classifier)

        def run():
            remaining = iter(tensors)

            def convolve(x, inputs, outputs, side, stride, shortcut=None, relu=True):
                (filters, bias), window = next(remaining), ((stride,) * 2, (side // 2,) * 2, (1, 1), 1)
                if shortcut is not None:
                    return torch.cudnn_convolution_add_relu(x, filters, shortcut, 1, bias, *window)
                if relu and inputs % 8 == 0:  # The fused kernels are for whole vectors of channels.
                    return torch.cudnn_convolution_relu(x, filters, bias, *window)
                y = f.conv2d(x, filters, bias, *window)
                return y.relu_() if relu else y

            return [f.linear(_resnet50(x, convolve, lambda x: f.max_pool2d(x, 3, 2, 1)).mean((2, 3)), head)]

        return run

    return Workload(Module((image,), (logits,)), data.inputs, peer)
