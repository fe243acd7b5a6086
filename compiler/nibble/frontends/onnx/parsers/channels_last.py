"""ONNX Runtime's NHWC operators: the standard's, between two transposes. Only NhwcConv's filters are NHWC too."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from nibble.builders.basic import move_axis
from nibble.builders.convolution import conv, conv_transpose
from nibble.builders.normalization import local_response_normalization
from nibble.frontends.onnx.parser import parses, parses_contrib
from nibble.frontends.onnx.parsers import layout, normalization, pooling
from nibble.frontends.onnx.parsers.fused_products import fused_conv
from nibble.graph import Value, ops

NHWC_DOMAIN = "com.ms.internal.nhwc"


def channels_last(function: Callable[..., Any], *images: int) -> Callable[..., Value]:
    """`function` for NHWC data: its first input, the inputs at the positions `images`, and its first output."""

    @wraps(function)
    def parse(*inputs: Any, **attributes: Any) -> Value:
        moved = (move_axis(x, -1, 1) if x and position in (0, *images) else x for position, x in enumerate(inputs))
        y = function(*moved, **attributes)
        return move_axis(y[0] if isinstance(y, tuple) else y, 1, -1)

    return parse


@parses_contrib("NhwcMaxPool")
@channels_last
def nhwc_max_pool(x: Value, *, window: pooling.PoolWindow) -> Value:
    return window.pooling(ops.PoolingMode.max)(x)


parses_contrib("NhwcConv")(channels_last(conv, 1))
nhwc_fused_conv = channels_last(fused_conv, 3)
parses_contrib("NhwcFusedConv")(nhwc_fused_conv)
parses("Conv", domain=NHWC_DOMAIN)(nhwc_fused_conv)

_STANDARD: dict[str, Callable[..., Any]] = {
    "AveragePool": pooling.average_pool,
    "BatchNormalization": normalization.batch_normalization,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": layout.depth_to_space,
    "GlobalAveragePool": pooling.global_average_pool,
    "GlobalLpPool": pooling.global_lp_pool,
    "GlobalMaxPool": pooling.global_max_pool,
    "InstanceNormalization": normalization.instance_normalization,
    "LRN": local_response_normalization,
    "LpPool": pooling.lp_pool,
    "MaxPool": pooling.max_pool,
    "SpaceToDepth": layout.space_to_depth,
}

for _op_type, _function in _STANDARD.items():
    parses(_op_type, domain=NHWC_DOMAIN)(channels_last(_function))
