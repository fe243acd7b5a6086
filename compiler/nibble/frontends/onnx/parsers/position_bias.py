"""T5's bias on attention scores, as ONNX Runtime's transformer optimiser writes it."""

import numpy as np

from nibble.builders.arguments import require, require_lens
from nibble.builders.basic import unsqueeze
from nibble.builders.limits import check_computed
from nibble.frontends.onnx.parser import parses_contrib
from nibble.graph import Array, Value, ops
from nibble.graph.value import literal


@parses_contrib("RelativePositionBias")
def relative_position_bias(
    table: Value, query_length: int, key_length: int, *, max_distance: int, is_bidirectional: bool = False
) -> Value:
    """The bias `[1, heads, queries, keys]`. The table is `[buckets, heads]`, but is stored column by column."""
    require_lens("the table", table, ("buckets", "heads"))
    require(query_length == key_length >= 0, f"{query_length} queries need as many keys, not {key_length}")
    check_computed(query_length * key_length, "a table of buckets")
    count, heads = table.lens
    ahead = np.arange(key_length) - np.arange(query_length)[:, None]
    if is_bidirectional:
        buckets = _buckets(np.abs(ahead), count // 2, max_distance) + count // 2 * (ahead > 0)
    else:
        buckets = _buckets(np.maximum(-ahead, 0), count, max_distance)
    return unsqueeze(ops.Gather(1)(table.reshape((heads, count)), literal(buckets.astype(np.int32))), 0)


def _buckets(distances: Array, count: int, max_distance: int) -> Array:
    """The bucket of each distance. Half hold one distance each, and the rest widen geometrically to `max_distance`."""
    exact = count // 2
    require(0 < exact < max_distance, f"{count} buckets in one direction do not fit max_distance={max_distance}")
    ratios = np.maximum(distances, exact).astype(np.float32) / exact  # In f32, which settles the buckets' edges.
    far = exact + (np.log(ratios) / np.log(np.float32(max_distance / exact)) * (count - exact)).astype(np.int64)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))
