"""Converts between arrays and dense attributes, bit for bit."""

import re

import ml_dtypes
import numpy as np
from mlir import ir

from nibble.graph import Array
from nibble.lowering.translate.element_types import HOLDERS
from nibble_dialects.migraphx.shaped import FP4, INT4

_NIBBLE_DTYPES = {FP4: ml_dtypes.float4_e2m1fn} | {
    element: ml_dtypes.uint4 if element.startswith("u") else ml_dtypes.int4 for element in INT4
}


def to_dense(data: Array, element: str) -> ir.DenseElementsAttr:
    bits = np.ascontiguousarray(data).reshape(-1).view(f"u{data.itemsize}")
    return ir.DenseElementsAttr.get(bits, type=ir.Type.parse(element), shape=data.shape)


def from_dense(dense: ir.DenseElementsAttr) -> Array:
    """Reads the elements in a row, in the type that holds them; just one for a splat.

    The bindings offer no buffer for the narrow types, so this reads the attribute's text: a hexadecimal string of all
    the bytes, or a list of numbers in which infinities and NaNs appear as their bits.
    """
    element = str(dense.type.element_type)
    holder = HOLDERS[element].dtype
    dtype = np.dtype(_NIBBLE_DTYPES.get(element, holder))
    text = str(dense).removeprefix("dense<").partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype).astype(holder)
    return np.array([_number(word, dtype) for word in re.findall(r"[^\s,\[\]]+", text)], dtype).astype(holder)


def _number(word: str, dtype: np.dtype) -> Array:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return np.array(float(word) if "." in word else int(word)).astype(dtype)
