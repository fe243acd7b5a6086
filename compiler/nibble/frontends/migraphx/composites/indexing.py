"""Operators that read or write at indices given by data, and those that select indices."""

from nibble.builders import indexing, selection
from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import both, flattened, full, less, minimum, squeeze, take, unsqueeze, where
from nibble.frontends.migraphx.operators import BuildContext, composite
from nibble.graph import ElementType, Value, ops
from nibble.text.parser import Result


@composite("gathernd")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(data, indices, batch_dims=batch_dims)


def _register_scatters(reduction: indexing.ScatterMode) -> None:
    @composite(f"scatter_{reduction}")
    def scatter_elements(
        data: Value, indices: Value, updates: Value, *, axis: int = 0, skip_out_of_bounds: bool = False
    ) -> Value:
        """Scatters along `axis`. An update that is skipped goes to a spare slice at the end."""
        length = data.lens[data.shape.axis(axis)]
        for i, n in enumerate(indices.lens):
            updates = updates.slice(i, 0, n)
        if skip_out_of_bounds:
            indices = indexing.wrap_negative(indices, length)
            indices = where(both(less(-1, indices), less(indices, length)), indices, length)
            data = data.pad_end(axis, 1)
        return indexing.scatter_elements(data, indices, updates, axis=axis, reduction=reduction).slice(axis, 0, length)

    @composite(f"scatternd_{reduction}")
    def scatter_nd(data: Value, indices: Value, updates: Value) -> Value:
        updates = updates.reshape(()) if indices.lens == (data.rank,) else updates
        return indexing.scatter_nd(data, indices, updates, reduction=reduction)


_REDUCTIONS: tuple[indexing.ScatterMode, ...] = ("none", "add", "mul", "min", "max")
for _reduction in _REDUCTIONS:
    _register_scatters(_reduction)


@composite("onehot")
def one_hot(
    indices: Value,
    second: Value,
    third: Value | None = None,
    *,
    context: BuildContext,
    axis: int = -1,
    depth: int | None = None,
) -> Value:
    """One-hot encoding. The inputs are the indices, the depth unless the attribute gives it, and `[off, on]`."""
    require((depth is None) != (third is None), "takes the depth either as an attribute or as its second input")
    classes = context.folder.contents(second).item() if depth is None else depth
    return indexing.one_hot(indices, classes, third or second, axis=axis)


@composite("scan_slice")
def scan_slice(x: Value, step: Value, *, axis: int = 0, direction: int = 0) -> Value:
    index = step.reshape((1,))
    return take(x, x.lens[x.shape.axis(axis)] - 1 - index if direction else index, axis)


@composite("topk")
def top_k(x: Value, labels: Value | None = None, *, k: int = 1, axis: int = 0, largest: bool = True) -> Result:
    """The top values and their indices, or the `labels` at those."""
    values, indices = selection.top_k(x, min(k, x.lens[x.shape.axis(axis)]), axis=axis, largest=largest)
    return values, indexing.gather_elements(labels, indices, axis=axis).convert(indices.type) if labels else indices


@composite("nonzero")
def non_zero(x: Value) -> Value:
    """The coordinates of the nonzero elements, with room for every element, and zeros after those found."""
    return selection.unravel_indices(x, selection.padded_nonzero_indices(flattened(x))[0])


@composite("unique")
def unique(x: Value, *, context: BuildContext, axis: int | None = None, sorted: bool = True) -> Result:
    return selection.unique(x, folder=context.folder, axis=axis, sorted=sorted)


@composite("multinomial")
def multinomial(cumulative: Value, draws: Value, *, dtype: ElementType = ElementType.I32) -> Value:
    """Samples classes from the running sums of each row's weights, with `draws` from 0 to 1."""
    require_lens("the running sums", cumulative, ("batch", "classes"))
    require_lens("the draws", draws, (cumulative.lens[0], "samples"))
    classes = cumulative.lens[1]
    points = unsqueeze(draws.convert(cumulative.type) * cumulative.slice(1, classes - 1, classes), 2)
    passed = ops.ReduceSum((2,))(ops.Not()(less(points, unsqueeze(cumulative, 1))).convert(ElementType.I64))
    return minimum(squeeze(passed, 2), classes - 1).convert(dtype)


@composite("nonmaxsuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    floor: Value | None = None,
    *,
    context: BuildContext,
    center_point_box: bool = False,
    use_dyn_output: bool = False,
) -> Value:
    """The selected boxes. Without `use_dyn_output` there is a row for every score, with zeros after those selected.

    A score equal to the threshold passes, and a threshold of 0 or less passes all.
    """
    threshold = floor.reshape(()).convert(scores.type) if floor else full((), 0, scores.type)
    eligible = ops.Not()(both(less(0, threshold), less(scores, threshold)))
    kept = selection.suppress(boxes, scores, eligible, most, overlap, centred=center_point_box, folder=context.folder)
    if use_dyn_output:
        return selection.kept_rows(kept, context.folder)
    return selection.padded_kept_rows(kept).pad_end(0, scores.shape.elements - kept.shape.elements)
