"""Loads vectors that may reach past the end of a row."""

from collections.abc import Callable, Sequence

from nibble.graph.index import Index, numeric_factor
from nibble.lowering.emit.frame import Frame, lane, window
from nibble.lowering.emit.ssa import Val, select


def load_padded(
    frame: Frame, load: Callable[[Index], list[Val]], start: Index, lanes: int, stop: Index, fill: Sequence[Val]
) -> list[Val]:
    """Emits `load` at `lanes` columns from `start`. From `stop` on, which is positive, the lanes hold `fill`."""
    width, columns = lanes if lanes > 1 else None, start + lane(lanes)

    def at(index: Index) -> list[Val]:
        return [x.splat(width) for x in load(index)]

    def filled(index: Index, is_inside: Val) -> list[Val]:
        return [select(is_inside, x, otherwise) for x, otherwise in zip(at(index), fill, strict=True)]

    if (columns - stop).is_below(0):
        return at(columns)
    if numeric_factor(start.divisor, stop.divisor, stop.high) % lanes == 0:
        return filled(window(start, lanes, stop.high), frame.emit(start) < frame.emit(stop))

    def branch(is_whole: bool) -> list[Val]:
        return at(columns) if is_whole else filled(columns.clamp(0, stop.high - 1), frame.emit(columns) < end)

    end = frame.emit(stop)
    return frame.choose(frame.emit(start + lanes) <= end, [x.splat(width) for x in fill], branch)
