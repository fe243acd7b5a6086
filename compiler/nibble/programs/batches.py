"""Which batch sizes to compile, and which others may be padded to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nibble.frontends.onnx.options import Range
from nibble.graph import Module
from nibble.programs.dimensions import MAX_BATCH, MAX_PROGRAMS, NO_BATCH, powers_of_two
from nibble.programs.dynamic import Dynamic, Lengths
from nibble.programs.rows import Axes, RowsMix, growing_axes, row_digest
from nibble_runtime.errors import Error
from nibble_runtime.executable import Batch


def prove_padding(source: Dynamic, lens: Lengths, size: int, smaller: Sequence[int]) -> Batch:
    """Describes the batch of `size`, with the `smaller` ones that provably pad to it. `lens` has the other lengths."""
    batch = Batch(size, tuple(source.batch_axes.values()), (None,) * len(source.file.outputs))
    for count, axes in _paddable(source, lens, size, smaller):
        if not batch.pads or axes == batch.output_axes:
            batch = replace(batch, output_axes=axes, pads=(*batch.pads, count))
    return batch


def _paddable(source: Dynamic, lens: Lengths, size: int, smaller: Sequence[int]) -> Iterator[tuple[int, Axes]]:
    if not smaller or not (large := _graph(source, lens, size)):
        return
    digests: dict[Axes, list[bytes] | None] = {}
    for count in smaller:
        if small := _graph(source, lens, count):
            if (axes := growing_axes(small, large)) not in digests:
                digests[axes] = _digest(source, large, size, axes)
            if not digests[axes]:
                return
            if _digest(source, small, count, axes) == digests[axes]:
                yield count, axes


def _graph(source: Dynamic, lens: Lengths, size: int) -> Module | None:
    """The model's graph at a batch size. None if it fails at that size, or needs its inputs' values to have a graph."""
    try:
        return source.at(source.with_batch(lens, size)).graph()
    except Error:
        return None


def _digest(source: Dynamic, graph: Module, size: int, axes: Axes) -> list[bytes] | None:
    if graph.named_parameters.keys() != source.batch_axes.keys():
        return None
    try:
        return row_digest(graph, size, source.batch_axes, axes)
    except RowsMix:
        return None


def plan_batches(source: Dynamic) -> list[Batch]:
    """Chooses the batch sizes to save: those that were named, or else enough to serve the whole range."""
    span = _only_range(source)
    lens = source.lens(lambda _: 1)
    sizes = source.options.batch_sizes or sorted({*span.optimals, *powers_of_two(span.max)})
    sizes = [size for size in sizes if size >= span.min]
    batches = []
    for previous, size in zip([max(span.min, 1) - 1, *sizes], sizes, strict=False):
        batches.append(batch := prove_padding(source, lens, size, between := range(previous + 1, size)))
        if not source.options.batch_sizes:
            batches += [prove_padding(source, lens, count, ()) for count in between if count not in batch.pads]
        if len(batches) > MAX_PROGRAMS:
            raise Error(
                f"lengths {span} cannot be padded, and would take more than {MAX_PROGRAMS} programs to save; "
                "narrow the range, or name the sizes with --batch-sizes"
            )
    return sorted(batches, key=lambda batch: batch.size)


def _only_range(source: Dynamic) -> Range:
    counts = [sum(isinstance(n, Range) for n in dims) if dims is not None else 2 for dims in source.dims.values()]
    if len(source.ranges) != 1 or max(counts) > 1:
        raise Error(f"a saved program can leave only one axis of each input open, all with one range, but {source}")
    [span] = source.ranges
    if source.options.batch_sizes and span.optimals != source.options.batch_sizes:
        raise Error(NO_BATCH)
    if not source.options.batch_sizes and span.max > MAX_BATCH:
        raise Error(f"a saved program takes lengths of up to {MAX_BATCH}, not {span}")
    return span
