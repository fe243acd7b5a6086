"""PyTorch's tensors as Nibble's shapes and as NumPy's arrays."""

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_leaves

from nibble.graph import Array, ElementType, Shape
from nibble.graph.shape import row_major
from nibble_runtime.errors import Error

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
TYPES = {getattr(torch, name): ElementType.parse(name) for name in _NAMES}


def tensors_in(nested: object) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor)]


def shape_of(x: object) -> Shape:
    """The row-major shape of `x`, whatever its strides. Raises `Error` for what no program can take or give."""
    if not isinstance(x, Tensor) or has_free_symbols(x):
        raise Error("a shape or a number is not known until the graph runs")
    if x.dtype not in TYPES:
        raise Error(f"{x.dtype} is not supported")
    if x.layout is not torch.strided or not x.numel():
        raise Error("a tensor is sparse or empty")
    return Shape(TYPES[x.dtype], x.shape)


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The axes, outermost first. Those of length 1 keep their positions, as their strides mean nothing."""
    long = iter(sorted((axis for axis, n in enumerate(x.shape) if n > 1), key=lambda axis: -x.stride()[axis]))
    order = tuple(next(long) if n > 1 else axis for axis, n in enumerate(x.shape))
    return order if x.permute(order).is_contiguous() else tuple(range(x.ndim))


def is_dense(x: Tensor) -> bool:
    return x.permute(memory_order(x)).is_contiguous() and not x.storage_offset()


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """The strides of `x` if they leave no gaps, and otherwise row-major ones."""
    return x.stride() if x.permute(memory_order(x)).is_contiguous() else row_major(x.shape)


def to_array(x: Tensor) -> Array:
    """`x` as an array, which shares its memory on the CPU. `Tensor.numpy` would forbid ever to resize it."""
    bits = x.detach().cpu().resolve_neg().view(torch.int16 if x.dtype is torch.bfloat16 else x.dtype)
    return np.from_dlpack(bits).view(TYPES[x.dtype].dtype)


def from_array(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
