"""TopK, and the operators whose result is as long as the data makes it."""

from nibble.builders import selection
from nibble.builders.arguments import Ints, require
from nibble.builders.basic import flattened, full, less
from nibble.builders.selection import Boxes, chosen_rows, count_rounds, greedy_nms, nonzero_indices, unravel_indices
from nibble.frontends.onnx.parser import Node, parses
from nibble.graph import ElementType, Value, ops


@parses("TopK")
def top_k(x: Value, k: int, *, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    return selection.top_k(x, k, axis=axis, largest=largest)


@parses("NonZero")
def non_zero(x: Value, *, node: Node) -> Value:
    return unravel_indices(x, nonzero_indices(flattened(x), node.folder))


@parses("Compress")
def compress(x: Value, condition: Value, *, node: Node, axis: int | None = None) -> Value:
    require(condition.rank == 1, f"the condition must be a vector, not of lengths {list(condition.lens)}")
    x, axis = (flattened(x), 0) if axis is None else (x, x.shape.axis(axis))
    kept = nonzero_indices(condition.slice(0, 0, min(condition.lens[0], x.lens[axis])), node.folder)
    return ops.Gather(axis)(x, kept)


@parses("Unique")
def unique(x: Value, *, node: Node, axis: int | None = None, sorted: bool = True) -> tuple[Value, ...]:
    return selection.unique(x, folder=node.folder, axis=axis, sorted=sorted)


@parses("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Ints = (),
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    node: Node,
    center_point_box: bool = False,
) -> Value:
    rounds = count_rounds(boxes, scores, max(max_output_boxes_per_class, default=0))
    if not rounds:
        return full((0, 3), 0, ElementType.I64)
    floor, overlap = _scalar(score_threshold), _scalar(iou_threshold)
    remaining = less(floor, scores) if floor else full(scores.lens, True, ElementType.BOOL)
    corners = Boxes.read(boxes, scores.lens[1], center_point_box)
    kept = greedy_nms(corners, scores, remaining, overlap or 0, rounds, node.folder)
    return chosen_rows(kept, nonzero_indices(less(-1, flattened(kept)), node.folder))


def _scalar(x: Value | None) -> Value | None:
    return x.reshape(()) if x and x.shape.elements else None
