"""Resizing. Axis by axis, it is a gather from tables of indices and weights that are made at import."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, isfinite
from typing import Literal

import numpy as np

from nibble.builders.arguments import Floats, Ints, Lens, require
from nibble.builders.basic import along, squeeze, where
from nibble.builders.folding import Folder
from nibble.builders.limits import check_computed
from nibble.builders.symbolic_resize import SymbolicStretch
from nibble.graph import Array, ElementType, Value, ops
from nibble.graph.value import literal, scalar
from nibble_runtime.sizes import NeedsValue, assume, common_factor, is_fixed

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
AspectPolicy = Literal["stretch", "not_larger", "not_smaller"]

ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Stretch:
    """The resizing of one axis."""

    axis: int
    length: int
    new_length: int
    scale: float
    region: Floats = (0.0, 1.0)

    def sources(self, transformation: Transformation) -> Array:
        """The coordinate in the input of each element of the output."""
        check_computed(self.new_length, "a table of positions")
        indices, last = np.arange(self.new_length), self.length - 1
        centres = (indices + 0.5) / self.scale
        match transformation:
            case "half_pixel":
                return centres - 0.5
            case "half_pixel_symmetric":
                return centres - 0.5 + (self.length - self.new_length / self.scale) / 2
            case "pytorch_half_pixel":
                return centres - 0.5 if self.new_length > 1 else np.zeros(1)
            case "align_corners":
                return indices * last / max(self.new_length - 1, 1)
            case "asymmetric":
                return indices / self.scale
            case "tf_half_pixel_for_nn":
                return centres
            case "tf_crop_and_resize":
                start, end = self.region
                parts = np.linspace(start, end, len(indices)) if len(indices) > 1 else np.full(1, start + end) / 2
                return last * parts


@dataclass(frozen=True)
class Filter:
    """Linear interpolation, or Keys's cubic with the coefficient `cubic`."""

    cubic: float | None = None
    antialias: bool = False
    exclude_outside: bool = False

    def weight(self, distance: Array) -> Array:
        if (a := self.cubic) is None:
            return np.maximum(1 - distance, 0)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return np.select([distance <= 1, distance < 2], [near, far])

    def taps(self, sources: Array, stretch: Stretch) -> tuple[Array, Array]:
        """The indices that each output reads, and their weights. Antialiasing widens the filter as an axis shrinks."""
        narrowing = min(stretch.scale, 1) if self.antialias else 1
        reach = ceil((1 if self.cubic is None else 2) / narrowing)
        check_computed(2 * reach * len(sources), "a table of weights")
        indices = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
        weights = self.weight(np.abs(indices - sources[:, None]) * narrowing)
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < stretch.length)
        totals = weights.sum(1, keepdims=True)
        return indices, weights / np.where(totals == 0, 1, totals)


def _read(x: Value, stretch: Stretch, indices: Array) -> Value:
    """Gathers along the stretched axis. Past either end, the edge repeats."""
    return ops.Gather(stretch.axis)(x, literal(np.clip(indices, 0, stretch.length - 1).astype(np.int32)))


def _nearest(x: Value, stretch: Stretch, sources: Array, rounding: Rounding) -> Value:
    """Nearest-neighbour resizing. Scales are f32, so a coordinate that is whole or halfway in f32 counts as such."""
    return _read(x, stretch, ROUNDINGS[rounding](sources.astype(np.float32).astype(np.float64)))


def _filtered(x: Value, stretch: Stretch, sources: Array, filter: Filter) -> Value:
    indices, weights = filter.taps(sources, stretch)
    weights = weights.reshape(weights.shape + (1,) * (x.rank - stretch.axis - 1))
    taps = _read(x, stretch, indices)
    if filter.antialias:  # Its windows differ in length, and a zero weight past one would make NaN of an infinity.
        taps = where(literal(weights != 0), taps, 0)
    return squeeze(ops.ReduceSum((stretch.axis + 1,))(taps * literal(weights, x.type)), stretch.axis + 1)


def _stretches(
    x: Value, axes: Ints, scales: Floats, sizes: Lens, roi: Floats, policy: AspectPolicy, folder: Folder | None
) -> list[Stretch | SymbolicStretch]:
    """The axes that change."""
    require(bool(scales) != bool(sizes), "needs either scales or sizes")
    given = scales or sizes
    require(len(given) == len(axes), f"{list(given)} must be one scale or size for each of {len(axes)} axes")
    require(all(isfinite(scale) and scale > 0 for scale in scales), f"scales {list(scales)} must be positive")
    require(all(assume(size >= 0) for size in sizes), f"sizes {list(sizes)} must not be negative")
    require(len(roi) in (0, 2 * len(axes)), f"roi {list(roi)} must be a start and an end for each of {len(axes)} axes")
    lengths = [x.lens[axis] for axis in axes]
    factors: Sequence[float | None] = scales or list(map(_ratio, sizes, lengths))
    if scales:
        sizes = tuple(_scaled(n, scale, folder or Folder({})) for scale, n in zip(scales, lengths, strict=True))
    elif policy != "stretch":
        ratios = (size / n if n else 1 for size, n in zip(sizes, lengths, strict=True))
        factors = (shared := (min if policy == "not_larger" else max)(ratios),) * len(axes)
        sizes = tuple(int(shared * n + 0.5) for n in lengths)
    regions = [roi[i :: len(axes)] or (0.0, 1.0) for i in range(len(axes))]
    return [
        Stretch(axis, n, size, scale or 0, region) if is_fixed(n, size) else SymbolicStretch(axis, n, size, scale)
        for axis, n, size, scale, region in zip(axes, lengths, sizes, factors, regions, strict=True)
        if (n, scale, region) != (size, 1, (0, 1))
    ]


def _ratio(size: int, length: int) -> float | None:
    """The scale that takes `length` to `size`, unless it varies."""
    shared = 1 if is_fixed(size, length) else common_factor(size, length)
    return None if not is_fixed(size := size // shared, length := length // shared) else size / length if length else 1


def _scaled(length: int, scale: float, folder: Folder) -> int:
    """The length times the scale, in f32, rounded down."""
    if is_fixed(length):
        return int(np.float32(scale) * np.float32(length))
    if scale % 1 == 0:
        return length * int(scale)
    return folder.measured((scalar(length, ElementType.F32) * scale).convert(ElementType.I64))


def resize(
    x: Value,
    scales: Floats = (),
    sizes: Lens = (),
    *,
    transformation: Transformation,
    filter: Filter | None,
    rounding: Rounding = "floor",
    axes: Ints = (),
    policy: AspectPolicy = "stretch",
    region: Floats = (),
    fill: float = 0.0,
    folder: Folder | None = None,
) -> Value:
    """`x` resized by `scales` or to `sizes`: interpolated with `filter`, or else from the nearest element.

    Interpolated integers are rounded to the nearest, and saturate. `region` and `fill` are for `tf_crop_and_resize`.
    """
    stretches = _stretches(x, x.shape.axes(axes or range(x.rank)), scales, sizes, region, policy, folder)
    y = for_interpolation(x) if filter else x
    for stretch in sorted(stretches, key=lambda stretch: stretch.scale or 1):  # Shrinking first leaves less to do.
        if not stretch.new_length:
            y = y.slice(stretch.axis, 0, 0)
        elif isinstance(stretch, SymbolicStretch):
            y = _stretched_symbolically(y, stretch, transformation, filter, rounding)
        else:
            sources = stretch.sources(transformation)
            y = _filtered(y, stretch, sources, filter) if filter else _nearest(y, stretch, sources, rounding)
            if transformation == "tf_crop_and_resize":
                outside = literal((sources < 0) | (sources.astype(np.float32) > stretch.length - 1))
                y = where(along(outside, stretch.axis, x.rank), fill, y)
    return (ops.Nearbyint()(y) if y.type.is_float and not x.type.is_float else y).convert(x.type)


def _stretched_symbolically(
    x: Value, stretch: SymbolicStretch, transformation: Transformation, filter: Filter | None, rounding: Rounding
) -> Value:
    if filter is None:
        return stretch.nearest(x, transformation, rounding)
    if filter.antialias and (stretch.scale or 0) < 1:
        raise NeedsValue("needs fixed lengths to shrink an axis with antialiasing")
    return stretch.filtered(x, transformation, filter.cubic, filter.exclude_outside)


def for_interpolation(x: Value) -> Value:
    """`x` in a float type that holds its values, and in which they can be summed."""
    return x.convert(ElementType.F32 if x.type.size < 4 or x.type is ElementType.F32 else ElementType.F64)


def upsample(x: Value, scales: Floats, mode: str, folder: Folder | None = None) -> Value:
    """Resizes with asymmetric coordinates. The nearest element is the one below if an axis grows, and else above."""
    if mode != "nearest":
        return resize(x, scales, filter=Filter(), transformation="asymmetric", folder=folder)
    require(len(scales) == x.rank, f"{list(scales)} must be one scale or size for each of {x.rank} axes")
    for axis, scale in enumerate(scales):
        way: Rounding = "floor" if scale > 1 else "ceil"
        x = resize(x, (scale,), axes=(axis,), filter=None, rounding=way, transformation="asymmetric", folder=folder)
    return x
