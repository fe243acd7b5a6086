"""Convolution, its transpose, and the sliding window that they share with pooling.

A transposed convolution is built from ordinary ones, none of which has a tap that the filters lack.
Along an axis, tap `j` carries input `i` to output `i * stride + j * dilation`. The taps whose numbers are equal modulo
`period = stride / gcd(stride, dilation)` form a phase: together they reach every `stride`-th output, and are an
ordinary convolution with those taps reversed. Phases with equally many taps run as one convolution, as its channels.
Filling the shorter phases up with zeros would make that all of them, but zero times an infinite input is NaN.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Literal

import numpy as np

from nibble.builders.arguments import AttributeGroup, Ints, require
from nibble.builders.basic import along, concat
from nibble.builders.limits import check_computed
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


@dataclass(frozen=True, kw_only=True)
class Window(AttributeGroup):
    """How a window slides over the spatial axes. An empty list means no padding, or 1 on every axis."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def padding(self, rank: int) -> tuple[Ints, ops.PaddingMode]:
        """The `padding` and `padding_mode` of a convolution or a pooling over `rank` spatial axes."""
        auto_pad, pads = self.auto_pad, self.pads
        require(auto_pad in ("NOTSET", "") or not any(pads), f"pads {list(pads)} cannot go with auto_pad={auto_pad!r}")
        require(len(pads) in (0, 2 * rank), f"pads {list(pads)} must be two counts for each of {rank} spatial axes")
        mode = ops.PaddingMode[auto_pad.lower()] if auto_pad.startswith("SAME") else ops.PaddingMode.explicit
        return pads or (0,) * 2 * rank, mode


@dataclass(frozen=True, kw_only=True)
class ConvWindow(Window):
    group: int = 1
    kernel_shape: Ints = ()

    def convolution(self, rank: int) -> ops.Convolution:
        counts, mode = self.padding(rank)
        return ops.Convolution(counts, self.strides or (1,) * rank, self.dilations or (1,) * rank, self.group, mode)


def conv(x: Value, filters: Value, bias: Value | None = None, *, window: ConvWindow) -> Value:
    check_filters(x, filters, window.kernel_shape)
    return add_bias(window.convolution(x.rank - 2)(x, filters), bias)


def check_filters(x: Value, filters: Value, kernel_shape: Ints) -> None:
    image, lens = list(x.lens), list(filters.lens)
    require(x.rank == filters.rank >= 3, f"the input {image} and the filters {lens} must share a rank of 3 or more")
    fits = kernel_shape in ((), filters.lens[2:])
    require(fits, f"kernel_shape {list(kernel_shape)} does not match the filters {lens}")


def add_bias(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    fits = bias.lens == x.lens[1:2]
    require(fits, f"the bias {list(bias.lens)} must have one value for each of {x.lens[1]} channels")
    return x + along(bias, 1, x.rank)


@dataclass(frozen=True)
class _Axis:
    """A spatial axis: the lengths of the input and of the filters along it, and the attributes for it."""

    inputs: int
    taps: int
    stride: int
    dilation: int

    @property
    def period(self) -> int:
        return self.stride // gcd(self.stride, self.dilation)

    @property
    def spacing(self) -> int:
        """The dilation of a phase's convolution."""
        return self.dilation // gcd(self.stride, self.dilation)

    @property
    def runs(self) -> list[tuple[range, int]]:
        """The runs of phases that have equally many taps, each with that number. A phase with no tap is left out."""
        fewer, longer = divmod(self.taps, self.period)
        runs = (range(longer), fewer + 1), (range(longer, self.period), fewer)
        return [(phases, taps) for phases, taps in runs if phases and taps]

    @property
    def outputs(self) -> int:
        """The number of outputs of the longest phase."""
        return self.inputs + (self.taps - 1) // self.period * self.spacing


def conv_transpose(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    window: ConvWindow,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Value:
    check_filters(x, filters, window.kernel_shape)
    rank, group = x.rank - 2, window.group
    strides, dilations = window.strides or (1,) * rank, window.dilations or (1,) * rank
    fits = len(strides) == len(dilations) == rank and min(strides + dilations) > 0
    require(fits, f"needs {rank} positive strides and dilations")
    fits = group > 0 and x.lens[1] == filters.lens[0] and x.lens[1] % group == 0
    require(fits, f"filters {list(filters.lens)} in {group} groups do not fit {list(x.lens)}")
    pads, mode = window.padding(rank)
    y = _uncropped(x, filters, strides, dilations, group)
    for i, extra in zip(range(rank), output_padding or (0,) * rank, strict=True):
        whole = (x.lens[2 + i] - 1) * strides[i] + (filters.lens[2 + i] - 1) * dilations[i] + 1 + extra
        start, length = pads[i], whole - pads[i] - pads[rank + i]
        if output_shape or mode is not ops.PaddingMode.explicit:
            length = output_shape[i - rank] if output_shape else x.lens[2 + i] * strides[i]
            surplus = max(whole - length, 0)
            start = surplus // 2 if mode is ops.PaddingMode.same_upper else surplus - surplus // 2
        require(start >= 0 and length > 0, f"pads {list(pads)} do not fit an output of length {whole}")
        y = y.pad_end(2 + i, max(start + length - y.lens[2 + i], 0)).slice(2 + i, start, start + length)
    return add_bias(y, bias)


def _uncropped(x: Value, filters: Value, strides: Sequence[int], dilations: Sequence[int], group: int) -> Value:
    """The result before it is cropped, possibly with zeros after it. Filters are `[C, K / group, window...]`."""
    axes = list(map(_Axis, x.lens[2:], filters.lens[2:], strides, dilations))
    for axis, dim in enumerate(axes, 2):
        filters = filters.pad_end(axis, -dim.taps % dim.period)  # Only so that it reshapes; no run takes these.
    split = _interleaved((-(-dim.taps // dim.period) for dim in axes), (dim.period for dim in axes))
    y = _all_phases(x, filters.reshape((*filters.lens[:2], *split)), axes, group)
    y = y.reshape((*y.lens[:2], *(dim.outputs * dim.period for dim in axes)))
    for axis, dim in enumerate(axes, 2):
        y = y if dim.dilation == 1 else _in_output_order(y, axis, dim)
    return y


def _all_phases(x: Value, filters: Value, axes: Sequence[_Axis], group: int, done: int = 0) -> Value:
    """Convolves every phase, giving `[N, K, (position, phase)...]`.

    The filters are `[C, K / group, (tap, phase)...]`, and hold a single run on the first `done` axes.
    """
    if done == len(axes):
        return _convolved(x, filters, axes, group)
    dim, axis = axes[done], 2 + 2 * done
    runs = [filters.slice(axis, 0, taps).slice(axis + 1, phases.start, phases.stop) for phases, taps in dim.runs]
    parts = [_all_phases(x, run, axes, group, done + 1) for run in runs]
    y = concat([part.pad_end(axis, dim.outputs - part.lens[axis]) for part in parts], axis + 1)
    return y.pad_end(axis + 1, dim.period - y.lens[axis + 1])


def _convolved(x: Value, filters: Value, axes: Sequence[_Axis], group: int) -> Value:
    """One convolution for phases that all have the same taps, in the layouts of `_all_phases`."""
    rank, (channels, outputs) = len(axes), filters.lens[:2]
    taps, phases = filters.lens[2::2], filters.lens[3::2]
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    grouped = ops.Reverse(tuple(tap_axes))(filters.reshape((group, channels // group, *filters.lens[1:])))
    grouped = grouped.transpose((0, 2, *phase_axes, 1, *tap_axes))
    spacings = tuple(dim.spacing for dim in axes)
    padding = tuple((count - 1) * spacing for count, spacing in zip(taps, spacings, strict=True))
    convolve = ops.Convolution(padding, (1,) * rank, spacings, group)
    y = convolve(x, grouped.reshape((group * outputs * prod(phases), channels // group, *taps)))
    order = _interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))
    return y.reshape((x.lens[0], group * outputs, *phases, *y.lens[2:])).transpose((0, 1, *order))


def _in_output_order(y: Value, axis: int, dim: _Axis) -> Value:
    """Moves `position * period + phase` on `axis` to `position * stride + phase * dilation`, with zeros between."""
    length = (dim.outputs - 1) * dim.stride + (dim.period - 1) * dim.dilation + 1
    check_computed(length, "a table of positions")
    positions, phases = np.divmod(np.arange(y.lens[axis]), dim.period)
    sources = np.full(length, y.lens[axis])
    sources[positions * dim.stride + phases * dim.dilation] = np.arange(y.lens[axis])
    return ops.Gather(axis)(y.pad_end(axis, 1), literal(sources, ElementType.I32))


def _interleaved(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]
