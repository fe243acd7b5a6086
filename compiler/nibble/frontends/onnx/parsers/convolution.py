"""Convolutions."""

from typing import Literal

from nibble.builders.basic import along
from nibble.frontends.onnx.parser import Ints, parses, require
from nibble.frontends.onnx.parsers.transposed_convolution import transposed_convolution
from nibble.graph import Value, ops

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


def padding(auto_pad: AutoPad, pads: Ints, rank: int) -> tuple[Ints, ops.PaddingMode]:
    """The `padding` and `padding_mode` of a convolution or a pooling over `rank` spatial axes."""
    require(auto_pad in ("NOTSET", "") or not any(pads), f"pads {list(pads)} cannot go with auto_pad={auto_pad!r}")
    require(len(pads) in (0, 2 * rank), f"pads {list(pads)} must be two counts for each of {rank} spatial axes")
    mode = ops.PaddingMode[auto_pad.lower()] if auto_pad.startswith("SAME") else ops.PaddingMode.explicit
    return pads or (0,) * 2 * rank, mode


@parses("Conv")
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
    counts, mode = padding(auto_pad, pads, len(ones))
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


@parses("ConvTranspose")
def conv_transpose(
    x: Value,
    filters: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    check_filters(x, filters, kernel_shape)
    rank = x.rank - 2
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    require(
        len(strides) == len(dilations) == rank and min(strides + dilations) > 0,
        f"needs {rank} positive strides and dilations",
    )
    fits = group > 0 and x.lens[1] == filters.lens[0] and x.lens[1] % group == 0
    require(fits, f"filters {list(filters.lens)} in {group} groups do not fit {list(x.lens)}")
    pads, mode = padding(auto_pad, pads, rank)
    y = transposed_convolution(x, filters, strides, dilations, group)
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
