"""Resizes an axis whose length is symbolic. No table can be made at import, so kernels compute the coordinates."""

from dataclasses import dataclass

import numpy as np

from nibble.builders.basic import both, clamp, equal, iota, less, maximum, squeeze, unsqueeze, where
from nibble.graph import ElementType, Value, ops
from nibble.graph.value import literal, scalar
from nibble_runtime.sizes import NeedsValue

F64 = ElementType.F64

_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (kind, way)
        for kind in ("half_pixel", "pytorch_half_pixel")
        for way in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
"""The ways of finding the nearest element in which a whole scale just repeats each one."""


@dataclass(frozen=True)
class SymbolicStretch:
    """The resizing of one axis. Without a `scale`, that is the ratio of the lengths."""

    axis: int
    length: int
    new_length: int
    scale: float | None

    def sources(self, transformation: str) -> Value:
        """The coordinate in the input of each element of the output."""
        length, new_length = scalar(self.length, F64), scalar(self.new_length, F64)
        scale = new_length / length if self.scale is None else scalar(self.scale, F64)
        indices = iota(self.new_length, F64)
        centres = (indices + 0.5) / scale
        match transformation:
            case "half_pixel":
                return centres - 0.5
            case "half_pixel_symmetric":
                return centres - 0.5 + (length - new_length / scale) / 2
            case "pytorch_half_pixel":
                return where(less(1, new_length), centres - 0.5, 0)
            case "align_corners":
                return indices * (length - 1) / maximum(new_length - 1, 1)
            case "asymmetric":
                return indices / scale
            case "tf_half_pixel_for_nn":
                return centres
        raise NeedsValue(f"needs fixed lengths for {transformation}")

    def read(self, x: Value, indices: Value) -> Value:
        """Gathers along the stretched axis. Past either end, the edge repeats."""
        return ops.Gather(self.axis)(x, clamp(indices.convert(ElementType.I32), 0, self.length - 1))

    def nearest(self, x: Value, transformation: str, rounding: str) -> Value:
        if self.scale and self.scale % 1 == 0 and (transformation, rounding) in _REPEATING:
            spread = unsqueeze(x, self.axis + 1)
            spread = spread.broadcast_to(spread.shape.with_length(self.axis + 1, int(self.scale)).lens)
            return spread.reshape(x.shape.with_length(self.axis, self.new_length).lens)
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        to_whole = ops.Floor() if rounding in ("floor", "round_prefer_ceil") else ops.Ceil()
        return self.read(x, to_whole(self.sources(transformation).convert(ElementType.F32).convert(F64) + shift))

    def filtered(self, x: Value, transformation: str, cubic: float | None, exclude_outside: bool) -> Value:
        reach = 1 if cubic is None else 2
        sources = unsqueeze(self.sources(transformation), 1)
        indices = ops.Floor()(sources) + literal(np.arange(1 - reach, 1 + reach), F64)
        weights = interpolation_weights(ops.Abs()(indices - sources), cubic)
        if exclude_outside:
            weights = where(both(less(-1, indices), less(indices, self.length)), weights, 0)
            totals = ops.ReduceSum((1,))(weights)
            weights /= where(equal(totals, 0), 1, totals)
        weights = weights.convert(x.type).reshape(weights.lens + (1,) * (x.rank - self.axis - 1))
        return squeeze(ops.ReduceSum((self.axis + 1,))(self.read(x, indices) * weights), self.axis + 1)


def interpolation_weights(distance: Value, cubic: float | None) -> Value:
    """The weight of a pixel at `distance`, which is within reach: linear, or Keys's cubic with that coefficient."""
    if cubic is None:
        return 1 - distance
    near = (distance * (cubic + 2) - (cubic + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * cubic
    return where(less(distance, 1), near, far)
