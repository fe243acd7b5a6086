"""Resize and Upsample."""

from typing import Literal

from nibble.builders.arguments import Floats, Ints
from nibble.builders.resize import AspectPolicy, Filter, Rounding, Transformation, resize, upsample
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import Value

parses("Resize", "Upsample")(upsample)


@parses("Resize", since=11)
def parse_resize(
    x: Value,
    roi: Value | None = None,
    scales: Floats = (),
    sizes: Ints = (),
    *,
    node: Node,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: AspectPolicy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    filter = Filter(cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
    return resize(
        x,
        scales,
        sizes,
        axes=axes,
        transformation=coordinate_transformation_mode,
        rounding=nearest_mode,
        filter=None if mode == "nearest" else filter,
        region=tuple(map(float, node.contents(roi).flat)) if roi and crops else (),
        policy=keep_aspect_ratio_policy,
        fill=extrapolation_value,
    )
