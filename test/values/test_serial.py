"""Scans, sorts, scatters, compaction and suppression, on either side of each change of schedule."""

import numpy as np
import pytest

from nibble.builders.sort_keys import sort_entries
from nibble.graph import ElementType, ops, reference
from nibble.graph.value import literal
from nibble_runtime.sizes import minimum
from support.running import assert_matches_reference, on_every_target, tensor
from support.symbolic import assert_matches_at, symbol

rng = np.random.default_rng(0)


def with_ties(type, *lens):
    """Few distinct numbers, among them both zeros, both infinities and NaNs of either sign."""
    type = ElementType.parse(type)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] if type.is_float else type.limits
    numbers = np.array(odd, type.dtype), rng.integers(-50, 50, lens[-1] // 4 + 2).astype(type.dtype)
    return rng.choice(np.concatenate(numbers), lens)


@on_every_target
def test_scans(target):
    short, long, tall = tensor("a", "half", 70, 7), tensor("b", "int32", 2, 17001), tensor("c", "double", 2, 150, 17)
    assert_matches_reference(
        target,
        ops.PrefixScanSum(1)(short),
        ops.PrefixScanSum(1, exclusive=True, reverse=True)(long),
        ops.PrefixScanSum(1)(tall),
        ops.PrefixScanSum(0, exclusive=True)(tensor("d", "int8", 600, 2)),
    )


@on_every_target
def test_sorts(target):
    cases = [
        ("half", (70, 11), None),  # Several rows in a wave, and entries of 32 bits.
        ("float", (1, 9000), 300),  # The best of five runs are merged.
        ("double", (1, 2100), 1100),  # Two runs are merged, with entries of two words.
    ]
    inputs = {type: with_ties(type, *lens) for type, lens, _ in cases}
    orders = [ops.Argsort(i % 2 == 0, k)(tensor(type, type, *lens)) for i, (type, lens, k) in enumerate(cases)]
    assert_matches_reference(target, *orders, **inputs)


@pytest.mark.parametrize("type", [x for x in ElementType if x is not ElementType.FP4X2], ids=str)
def test_every_type_keeps_its_order_as_a_sort_key(type):
    bits = rng.integers(0, 2 if type is ElementType.BOOL else 256, 300 * type.size, np.uint8)
    x = literal(np.concatenate([bits.view(type.dtype), with_ties(type, 40)]), type)
    for descending in (False, True):
        [entries, order] = reference.evaluate([sort_entries(x, descending), ops.Argsort(descending)(x)])
        np.testing.assert_array_equal(np.lexsort(entries.T[::-1]), order)


@on_every_target
def test_selection_from_a_row_that_keeps_improving(target):
    """Every entry passes the bound, so the buffer or the heap never rests."""
    rising = -np.arange(5000, dtype=np.int32).reshape(1, -1, 1)
    assert_matches_reference(target, ops.SortRuns(5)(tensor("x", "int32", *rising.shape)), x=rising)


@on_every_target
def test_updates_of_one_row_keep_their_order(target):
    """The sums are of f32 that differ widely, so that any other order would round differently."""
    outputs, inputs = [], {}
    for i, (reduction, rows, width, count) in enumerate(
        [("none", 4999, 1, 300), ("add", 40, 70, 200), ("max", 9, 4, 7)]
    ):
        data, updates = tensor(f"d{i}", "float", rows, width), tensor(f"u{i}", "float", count, width)
        indices = literal(rng.choice(rng.integers(-rows, rows, count // 2), count))
        outputs.append(ops.Scatter(ops.ScatterReduction[reduction])(data, indices, updates))
        inputs[f"u{i}"] = (rng.standard_normal(updates.lens) * 10.0 ** rng.integers(0, 6, updates.lens)).astype("f")
    assert_matches_reference(target, *outputs, tolerance=0, **inputs)


@on_every_target
def test_compaction(target):
    rng = np.random.default_rng(0)  # The count is part of the kernel, so it must not depend on the tests before.
    masks = {"a": (rng.random(17001) < 0.1).astype("f"), "b": rng.random(45) < 0.5}
    a, b = tensor("a", "float", 17001), tensor("b", "bool", 45)
    assert_matches_reference(target, ops.Compact(np.count_nonzero(masks["a"]))(a), ops.Compact(5)(b), **masks)


def suppression(boxes, scores, room, limit, threshold):
    low = ops.Abs()(boxes.slice(2, 0, 2)) * 2
    corners = ops.Concat(2)(low, low + ops.Abs()(boxes.slice(2, 2, 4)) + 1)
    eligible = ops.Less()(scores.filled(-1), scores)
    return ops.Suppress(room)(corners, scores, eligible, literal([limit]), literal([threshold], ElementType.F32))


@on_every_target
def test_suppression_over_several_chunks(target):
    boxes, scores = tensor("boxes", "float", 2, 700, 4), tensor("scores", "float", 2, 2, 700)
    kept = suppression(boxes, scores, 700, 1 << 40, 0.1)
    assert_matches_reference(target, kept, scores=with_ties("float", *scores.lens))


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_symbolic_lengths(target):
    """On the CPU, the tests of the ONNX operators do this."""
    rows, length, k = symbol("rows", 0, 8), symbol("length", 0, 20000), symbol("k", 0, 20000)
    x, counted = tensor("x", "float", rows, length), tensor("y", "int32", rows, k)
    y = tensor("i", "int64", length)
    outputs = [
        ops.PrefixScanSum(1)(x),
        ops.Argsort(True, k)(x),
        ops.Compact(length)(ops.Greater()(y, y.filled(0)).pad_end(0, length, 1)),
        suppression(tensor("boxes", "float", 1, length, 4), x.reshape((1, rows, length)), minimum(length, 20), 17, 0.3),
        counted,
    ]
    sizes = [(1, 4200, 300), (3, 257, 257), (2, 0, 0)]
    assert_matches_at(target, outputs, *(dict(zip(("rows", "length", "k"), x, strict=True)) for x in sizes))
