"""Fourier transforms, as products with a table of twiddle factors, and the mel filter bank.

A complex tensor has a last axis of length 2, and a real one of length 1.
"""

import numpy as np
from onnx import TensorProto

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import as_matrix, at_least_f32, move_axis, unsqueeze
from nibble.builders.limits import check_computed
from nibble.frontends.onnx.parser import Node, parses
from nibble.frontends.onnx.types import element_type
from nibble.graph import Array, Value, ops
from nibble.graph.value import literal


@parses("DFT")
def dft(
    x: Value,
    length: int | None = None,
    axis: int | None = None,
    *,
    node: Node,
    inverse: bool = False,
    onesided: bool = False,
) -> Value:
    require(x.rank >= 2 and x.lens[-1] in (1, 2), f"the last axis of {list(x.lens)} must have length 1 or 2")
    axis = x.shape.axis((-2 if node.opset >= 20 else 1) if axis is None else axis)
    require(axis < x.rank - 1, "the last axis holds the parts of a number, and cannot be transformed")
    if length is None:
        length = 2 * (x.lens[axis] - 1) if inverse and onesided else x.lens[axis]
    return move_axis(_transform(move_axis(x, axis, -2), length, inverse, onesided), -2, axis)


@parses("STFT")
def stft(
    signal: Value, step: int, window: Value | None = None, length: int | None = None, *, onesided: bool = True
) -> Value:
    """The short-time Fourier transform. ONNX Runtime also accepts a real signal of rank 2, and so does this."""
    require_lens("the signal", signal, ("batch", "time", 1), ("batch", "time", 2), ("batch", "time"))
    signal = unsqueeze(signal, 2) if signal.rank == 2 else signal
    length = length or (window.lens[0] if window else signal.lens[1])
    frames = move_axis(ops.Windows((length,), (step,), (1,))(move_axis(at_least_f32(signal), 2, 1)), 1, -1)
    if window:
        frames *= window.convert(frames.type).reshape((length, 1))
    return _transform(frames, length, False, onesided).convert(signal.type)


def _transform(x: Value, length: int, inverse: bool, onesided: bool) -> Value:
    """The DFT along the axis before the last, which is cut or padded with zeros to `length`."""
    require(length > 0, f"the length of a transform must be positive, not {length}")
    half = length // 2 + 1
    x = x.slice(-2, 0, min(x.lens[-2], half if inverse and onesided else length))
    samples, parts = x.lens[-2:]
    table = _twiddles(samples, half if onesided and not inverse else length, length, inverse)[:, :parts]
    if inverse and onesided:
        # Each frequency but 0 and Nyquist also stands for its mirror image, which cancels its imaginary part.
        table = table[..., :1] * np.where(2 * np.arange(samples) % length, 2, 1).reshape(-1, 1, 1, 1)
    wide = at_least_f32(x)
    product = ops.Dot()(as_matrix(wide, x.rank - 2), as_matrix(literal(table, wide.type), 2))
    return product.reshape(x.lens[:-2] + table.shape[2:]).convert(x.type)


def _twiddles(inputs: int, outputs: int, length: int, inverse: bool) -> Array:
    """The twiddle factors as `[input, part, output, part]`, a part being real or imaginary."""
    check_computed(4 * inputs * outputs, "a table of twiddle factors")
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length / length
    factors = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    by_part = np.stack([factors, 1j * factors], 1)
    return np.stack([by_part.real, by_part.imag], -1)


@parses("MelWeightMatrix")
def mel_weight_matrix(
    bands: int, length: int, sample_rate: int, low: float, high: float, *, output_datatype: int = TensorProto.FLOAT
) -> Value:
    """A triangle for each band, between edges that are evenly spaced in mels and then rounded down to bins."""
    check_computed((length // 2 + 1) * max(bands, 1), "a filter bank")
    low_mel, high_mel = 2595 * np.log10(1 + np.array([low, high]) / 700)
    hertz = 700 * (10 ** (np.linspace(low_mel, high_mel, bands + 2, endpoint=False) / 2595) - 1)
    edges = (length + 1) * hertz // sample_rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return literal(weights, element_type(output_datatype))
