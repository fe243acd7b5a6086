"""TopK, and the operators whose result is as long as the data makes it."""

from nibble.builders import selection
from nibble.builders.arguments import Count, require
from nibble.builders.basic import flattened, full, less
from nibble.builders.selection import nonzero_indices, unravel_indices
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import ElementType, Value, ops
from nibble_runtime.sizes import minimum


@parses("TopK")
def top_k(x: Value, k: Count, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    return selection.top_k(x, k, axis=axis, largest=largest)


@parses("NonZero")
def non_zero(x: Value, *, node: Node) -> Value:
    return unravel_indices(x, nonzero_indices(flattened(x), node.folder))


@parses("Compress")
def compress(x: Value, condition: Value, *, node: Node, axis: int | None = None) -> Value:
    require(condition.rank == 1, f"the condition must be a vector, not of lengths {list(condition.lens)}")
    x, axis = (flattened(x), 0) if axis is None else (x, x.shape.axis(axis))
    kept = nonzero_indices(condition.slice(0, 0, minimum(condition.lens[0], x.lens[axis])), node.folder)
    return ops.Gather(axis)(x, kept)


@parses("Unique")
def unique(x: Value, *, node: Node, axis: int | None = None, sorted: bool = True) -> tuple[Value, ...]:
    return selection.unique(x, folder=node.folder, axis=axis, sorted=sorted)


@parses("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    node: Node,
    center_point_box: bool = False,
) -> Value:
    limit, overlap, floor = (
        x if x and x.shape.elements else None for x in (max_output_boxes_per_class, iou_threshold, score_threshold)
    )
    eligible = less(floor.reshape(()), scores) if floor else full(scores.lens, True, ElementType.BOOL)
    kept = selection.suppress(boxes, scores, eligible, limit, overlap, centred=center_point_box, folder=node.folder)
    return selection.kept_rows(kept, node.folder)
