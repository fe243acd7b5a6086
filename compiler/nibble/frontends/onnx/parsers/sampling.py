"""Operators that interpolate an image: GridSample with AffineGrid, RoiAlign, Resize and Upsample."""

from functools import reduce
from math import prod
from operator import mul
from typing import Literal

import numpy as np

from nibble.builders import basic
from nibble.builders.arguments import Floats, Ints, Lens, require, require_lens
from nibble.builders.basic import along, at_least_f32, both, clamp, iota, less, minimum, pick, squeeze, unsqueeze, where
from nibble.builders.limits import check_computed
from nibble.builders.products import matmul
from nibble.builders.resize import AspectPolicy, Filter, Rounding, Transformation, for_interpolation, resize, upsample
from nibble.builders.sampling import RoiPooling, gather_pixels, roi_align
from nibble.builders.symbolic_resize import interpolation_weights
from nibble.frontends.onnx.parser import Node, parses, parses_contrib
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal
from nibble_runtime.sizes import assume, maximum

GridPadding = Literal["zeros", "border", "reflection"]

CUBIC_COEFFICIENT = -0.75


@parses("Resize", "Upsample")
def parse_upsample(
    x: Value, scales: Floats, *, node: Node, mode: Literal["nearest", "linear", "bilinear"] = "nearest"
) -> Value:
    return upsample(x, scales, mode, node.folder)


def _taps(coordinate: Value, mode: str, axis: int) -> tuple[Value, Value]:
    """The pixels around `coordinate`, and their weights, along its `axis` of length 1."""
    if mode == "nearest":
        return ops.Nearbyint()(coordinate), coordinate.filled(1)
    reach = 2 if mode.endswith("cubic") else 1
    steps = along(literal(np.arange(1 - reach, 1 + reach), coordinate.type), axis, coordinate.rank)
    below = ops.Floor()(coordinate)
    distance = ops.Abs()(coordinate - below - steps)
    return below + steps, interpolation_weights(distance, CUBIC_COEFFICIENT if reach == 2 else None)


def _padded_indices(pixels: Value, length: int, padding: GridPadding, align_corners: bool) -> Value:
    """The index that each pixel reads. A reflection is about the last pixel if `align_corners`, or else past it."""
    indices = pixels.convert(ElementType.I64)
    if padding != "reflection":
        return clamp(indices, 0, length - 1)
    period = maximum(2 * (length - align_corners), 1)
    phase = ops.Mod()(indices, indices.filled(period))
    return minimum(phase, period - (not align_corners) - phase)


@parses("GridSample")
@parses_contrib("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] | None = None,
    padding_mode: GridPadding = "zeros",
) -> Value:
    """Samples `x`, by default linearly, on a grid whose coordinates run from -1 to 1 and name the last axis first."""
    rank = x.rank - 2
    require(rank > 0, f"the input must be [N, C, spatial...], not of lengths {list(x.lens)}")
    require_lens("the grid", grid, (x.lens[0], *("length",) * rank, rank))
    require(grid.type.is_float, f"the grid must hold floats, not {grid.type}")
    data = x if mode == "nearest" else for_interpolation(x)
    tap_axes = tuple(range(-rank, 0))
    indices, weights, inside = [], [], []
    for axis, length in zip(tap_axes, x.lens[2:], strict=True):
        unit = unsqueeze(pick(at_least_f32(grid), -1, -1 - axis), *tap_axes) + 1
        coordinate = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        pixels, shares = _taps(coordinate, mode or "linear", axis)
        indices.append(_padded_indices(pixels, length, padding_mode, align_corners))
        weights.append(shares)
        inside.append(both(less(-1, pixels), less(pixels, length)))
    y = gather_pixels(data, along(iota(x.lens[0]), 0, indices[0].rank), indices)
    if padding_mode == "zeros":
        y = where(reduce(both, inside), y, 0)
    if mode != "nearest":
        y = ops.ReduceSum(tap_axes)(y * reduce(mul, weights).convert(y.type))
    return basic.move_axis(squeeze(y, *tap_axes), 0, 1).convert(x.type)


@parses("AffineGrid")
def affine_grid(theta: Value, size: Lens, *, align_corners: bool = False) -> Value:
    require(
        len(size) in (4, 5) and all(assume(n > 0) for n in size),
        f"size {list(size)} must be [N, C, H, W] or [N, C, D, H, W]",
    )
    batch, _, *spatial = size
    rank = len(spatial)
    require_lens("theta", theta, (batch, rank, rank + 1))
    check_computed(prod(spatial) * (rank + 1), "a grid")
    axes = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in spatial]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(spatial)], -1).reshape(-1, rank + 1)
    wide = at_least_f32(theta)
    moved = matmul(literal(points, wide.type), wide.transpose((0, 2, 1)))
    return moved.reshape((batch, *spatial, rank)).convert(theta.type)


@parses("RoiAlign")
def parse_roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: Node,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    pooling: RoiPooling,
) -> Value:
    centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else node.opset >= 16
    return roi_align(x, rois, batch_indices, pooling, node.folder, centred=centred, takes_max=mode == "max")


@parses("Resize", since=11)
def parse_resize(
    x: Value,
    roi: Value | None = None,
    scales: Floats = (),
    sizes: Lens = (),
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
        folder=node.folder,
    )
