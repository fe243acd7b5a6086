"""PyTorch's tensors as Nibble's shapes and as NumPy's arrays."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nibble.frontends.aten.sizes import UNKNOWN, Sizer, hinted
from nibble.graph import Array, ElementType, Shape
from nibble_runtime.errors import Error

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
TYPES = {getattr(torch, name): ElementType.parse(name) for name in _NAMES}


def tensors_in(nested: object) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor)]


def shape_of(x: object, sizer: Sizer = hinted) -> Shape:
    """The row-major shape of `x`, whatever its strides. Raises `Error` for what no program can take or give."""
    if not isinstance(x, Tensor):
        raise Error(UNKNOWN)
    lens = tuple(map(sizer, x.shape))
    if x.dtype not in TYPES:
        raise Error(f"{x.dtype} is not supported")
    if x.layout is not torch.strided or 0 in lens:
        raise Error("a tensor is sparse or empty")
    return Shape(TYPES[x.dtype], lens)


def _dense_order(x: Tensor) -> tuple[int, ...] | None:
    lens, strides = tuple(map(hinted, x.shape)), tuple(map(hinted, x.stride()))
    long = iter(sorted((axis for axis, n in enumerate(lens) if n > 1), key=lambda axis: -strides[axis]))
    order = tuple(next(long) if n > 1 else axis for axis, n in enumerate(lens))
    laid_out = Shape(ElementType.BOOL, (lens[axis] for axis in order), (strides[axis] for axis in order))
    return order if laid_out.is_standard else None


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The axes as traced, outermost first. Those of length 1 keep their positions, as their strides mean nothing."""
    return _dense_order(x) or tuple(range(x.ndim))


def has_gaps(x: Tensor) -> bool:
    return _dense_order(x) is None


def is_dense(x: Tensor) -> bool:
    return not has_gaps(x) and not hinted(x.storage_offset())


def to_array(x: Tensor) -> Array:
    """`x` as an array, which shares its memory on the CPU. `Tensor.numpy` would forbid ever to resize it."""
    bits = x.detach().cpu().resolve_neg().view(torch.int16 if x.dtype is torch.bfloat16 else x.dtype)
    return np.from_dlpack(bits).view(TYPES[x.dtype].dtype)


def from_array(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
