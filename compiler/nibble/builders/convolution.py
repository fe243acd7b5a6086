"""Convolution with its bias, and the sliding window that it shares with pooling."""

from dataclasses import dataclass
from typing import Literal

from nibble.builders.arguments import AttributeGroup, Ints, require
from nibble.builders.basic import along
from nibble.graph import Value, ops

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
