"""Samples an image at coordinates that are given by data."""

from dataclasses import astuple, dataclass
from math import prod
from operator import mul

import numpy as np

from nibble.builders import basic
from nibble.builders.arguments import AttributeGroup, require, require_lens
from nibble.builders.basic import along, both, either, iota, less, maximum, minimum, move_axis, pick, unsqueeze, where
from nibble.builders.folding import Folder
from nibble.builders.indexing import offsets
from nibble.graph import ElementType, Value, ops
from nibble.graph.shape import row_major


def gather_pixels(x: Value, images: Value, coordinates: list[Value]) -> Value:
    """Every channel of `x`, as `[channels, ...]`, at integer coordinates that broadcast together."""
    batch, channels, *spatial = x.lens
    planes = move_axis(x, 1, 0).reshape((channels, batch * prod(spatial)))
    return basic.take(planes, offsets([images, *coordinates], row_major((batch, *spatial))), 1)


@dataclass(frozen=True)
class Bins:
    """The bins into which regions are cut along one axis of the image. Each value is `[regions, 1, 1]`."""

    start: Value
    size: Value
    samples: Value
    """The number of samples in each bin."""

    def taps(self, count: int, most: int, length: int) -> tuple[Value, Value, Value, Value]:
        """Pixels, their weights, whether they are outside the image, and whether they count.

        Each is `[regions, count, 2 × most]`: two for each sample.
        """
        type = self.start.type
        sample = along(ops.Floor()(iota(2 * most, type) / 2), 2, 3)
        side = along(iota(2 * most, type), 2, 3) - 2 * sample
        coordinate = self.start + along(iota(count, type), 1, 3) * self.size + (sample + 0.5) * self.size / self.samples
        held = basic.clamp(coordinate, 0, length - 1)
        below = ops.Floor()(held)
        outside = either(less(coordinate, -1), less(length, coordinate))
        weights = where(side, held - below, 1 - (held - below))
        pixels = minimum(below + side, length - 1).convert(ElementType.I64)
        return pixels, weights, outside, less(sample, self.samples).broadcast_to(pixels.lens)


@dataclass(frozen=True, kw_only=True)
class RoiPooling(AttributeGroup):
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0


def roi_align(
    x: Value, rois: Value, batch_indices: Value, pooling: RoiPooling, folder: Folder, *, centred: bool, takes_max: bool
) -> Value:
    """Pools each region to a fixed size. If `centred`, coordinates name the centres of pixels.

    Without a sampling ratio, the largest region decides how many samples are made; the others leave some out.
    """
    output_height, output_width, sampling_ratio, spatial_scale = astuple(pooling)
    require_lens("the input", x, ("N", "C", "H", "W"))
    require_lens("rois", rois, ("regions", 4))
    require_lens("batch_indices", batch_indices, rois.lens[:1])
    require(min(output_height, output_width) > 0 and sampling_ratio >= 0, "sizes and the ratio must be positive")
    corners = unsqueeze(basic.at_least_f32(rois) * spatial_scale - (0.5 if centred else 0), 2, 3)

    def along_axis(axis: int, count: int) -> tuple[Value, ...]:
        """The taps along one axis, arranged as `[regions, bin row, bin column, tap row, tap column]`."""
        start = pick(corners, 1, 1 - axis)
        extent = pick(corners, 1, 3 - axis) - start
        size = (extent if centred else maximum(extent, 1)) / count
        samples = size.filled(sampling_ratio) if sampling_ratio else ops.Ceil()(size)
        most = sampling_ratio or int(np.nan_to_num(folder.contents(samples)).max(initial=1))
        taps = Bins(start, size, samples).taps(count, most, x.lens[2 + axis])
        return tuple(unsqueeze(part, 2 - axis, 4 - axis) for part in (*taps, samples))

    axes = along_axis(0, output_height), along_axis(1, output_width)
    pixels, weights, outside, counted, samples = zip(*axes, strict=True)
    images = along(batch_indices.convert(ElementType.I64), 0, 5)
    terms = where(either(*outside), 0, gather_pixels(basic.at_least_f32(x), images, list(pixels)) * mul(*weights))
    if takes_max:
        y = where(less(0, minimum(*samples)), ops.ReduceMax((-2, -1))(where(both(*counted), terms, -np.inf)), 0)
    else:
        y = ops.ReduceSum((-2, -1))(where(both(*counted), terms, 0)) / maximum(mul(*samples), 1)
    return move_axis(basic.squeeze(y, -2, -1), 0, 1).convert(x.type)
