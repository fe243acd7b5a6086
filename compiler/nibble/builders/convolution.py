"""Convolution, with its padding and bias."""

from typing import Literal

from nibble.builders.arguments import Ints, require
from nibble.builders.basic import along
from nibble.graph import Value, ops

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


def resolve_padding(auto_pad: AutoPad, pads: Ints, rank: int) -> tuple[Ints, ops.PaddingMode]:
    """The `padding` and `padding_mode` of a convolution or a pooling over `rank` spatial axes."""
    require(auto_pad in ("NOTSET", "") or not any(pads), f"pads {list(pads)} cannot go with auto_pad={auto_pad!r}")
    require(len(pads) in (0, 2 * rank), f"pads {list(pads)} must be two counts for each of {rank} spatial axes")
    mode = ops.PaddingMode[auto_pad.lower()] if auto_pad.startswith("SAME") else ops.PaddingMode.explicit
    return pads or (0,) * 2 * rank, mode


def conv(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_filters(x, filters, kernel_shape)
    ones = (1,) * (x.rank - 2)
    counts, mode = resolve_padding(auto_pad, pads, len(ones))
    return add_bias(ops.Convolution(counts, strides or ones, dilations or ones, group, mode)(x, filters), bias)


def check_filters(x: Value, filters: Value, kernel_shape: Ints) -> None:
    lens = list(filters.lens)
    require(
        x.rank == filters.rank >= 3, f"the input {list(x.lens)} and the filters {lens} must share a rank of 3 or more"
    )
    require(
        kernel_shape in ((), filters.lens[2:]), f"kernel_shape {list(kernel_shape)} does not match the filters {lens}"
    )


def add_bias(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    require(
        bias.lens == x.lens[1:2], f"the bias {list(bias.lens)} must have one value for each of {x.lens[1]} channels"
    )
    return x + along(bias, 1, x.rank)
