"""Masks that become limits, functions of the scores, sinks, grouped heads and split keys."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest

from nibble.builders import masks
from nibble.builders.attention import attend, merge_heads, split_heads
from nibble.builders.basic import both, either, equal, less, where
from nibble.builders.fused_attention import FusedAttention
from nibble.builders.reductions import log_sum_exp
from nibble.compilation.compiler import DEFAULTS, compile_kernels, compile_planned, plan_module
from nibble.graph import ElementType, ops, reference
from nibble.graph.access import splat
from nibble.graph.value import literal
from nibble.passes.attention import fuse_attention
from nibble.passes.decode_attention import group_query_heads, split_keys
from nibble.passes.pipeline import fuse_for
from nibble.plan.launches import launches_of
from nibble.targets import get_target
from nibble_runtime.errors import Error
from nibble_runtime.session import Session
from support.running import (
    assert_close,
    assert_matches_reference,
    module_of,
    on_every_target,
    random_inputs,
    run,
    tensor,
)
from support.symbolic import assert_matches_at, symbol

LOWEST = float(np.finfo(np.float32).min)
ROWS, KEYS = masks.query_positions(9), masks.key_positions(12)
LENGTHS = masks.per_batch(tensor("lengths", "int32", 2))
PADDING = tensor("padding", "float", 2, 1, 1, 12)
BAND = np.tri(9, 12, 2, bool) & ~np.tri(9, 12, -3, bool)
HOLED = BAND & (np.arange(12) != 4)
BLIND = BAND & (np.arange(9) != 5)[:, None]
CORNER = literal(np.tri(20, dtype=bool)).slice(0, 3, 12).slice(1, 1, 13)

# Each has whether the kernel gets limits, and whether it is left with a mask to evaluate.
MASKS = {
    "causal": (lambda s: s + masks.window_mask(ROWS, KEYS), True, False),
    "window": (lambda s: s + masks.window_mask(ROWS + 3, KEYS, before=2, after=1), True, False),
    "lengths": (lambda s: where(less(KEYS, LENGTHS), s, -inf), True, False),
    "left padding": (lambda s: where(less(KEYS, LENGTHS), -inf, s), True, False),
    "distance": (lambda s: where(either(less(ROWS - KEYS, 0), less(3, ROWS - KEYS)), -inf, s), True, False),
    "scaled afterwards": (lambda s: where(less(ROWS, KEYS), -inf, s) * 0.5, True, False),
    "causal and a bias": (lambda s: s + masks.window_mask(ROWS, KEYS, PADDING), True, True),
    "causal and a condition": (lambda s: where(both(less(KEYS, ROWS), less(0, PADDING)), s, -inf), True, True),
    "table": (lambda s: where(literal(BAND), s, -inf), True, False),
    "table with a blind row": (lambda s: s + literal(np.where(BLIND, 0, -inf), s.type), True, False),
    "table with holes": (lambda s: s + literal(np.where(HOLED, 0, -inf), s.type), True, True),
    "corner of a table": (lambda s: where(CORNER, s, -inf), True, False),
    "ones and zeros": (lambda s: where(equal(less(KEYS, ROWS + 2).convert(s.type), 0), LOWEST, s), True, False),
    "finite": (lambda s: s + (1 - less(KEYS, ROWS + 1).convert(s.type)) * LOWEST, True, False),
    "finite with a blind row": (lambda s: where(literal(BLIND), s, LOWEST), True, True),
    "finite lengths": (lambda s: s + masks.mask_out(less(LENGTHS - 1, KEYS), penalty=LOWEST), True, True),
    "two finite": (lambda s: where(literal(BAND), s, LOWEST) + where(less(0, PADDING), PADDING, LOWEST), False, True),
    "mild penalty": (lambda s: where(literal(BAND), s, -3), False, True),
    "either side": (lambda s: where(either(less(KEYS, 2), less(ROWS, KEYS)), s, -inf), False, True),
    "every other key": (lambda s: where(less(KEYS + KEYS, ROWS + 1), s, -inf), False, True),
    "filled afterwards": (lambda s: where(less(0, PADDING), where(literal(BAND), s, -inf), 1), False, True),
    "capped afterwards": (lambda s: ops.Tanh()(where(literal(BAND), s, -inf)), False, False),
}  # fmt: skip


HEADS = [tensor(name, "float", 2, 3, length, 8) for name, length in zip("qkv", (9, 12, 12), strict=True)]


def scored(change, type=ElementType.F32):
    q, k, v = (x.convert(type) for x in HEADS)
    scores = change(ops.Dot()(q.convert(ElementType.F32), k.convert(ElementType.F32).swapped))
    return ops.Dot()(ops.Softmax(3)(scores).convert(v.type), v)


def fused_attentions(module):
    return [FusedAttention.of(x) for x in module.values if type(x.op) is ops.Attention]


def assert_same_results(module, changed, **given):
    inputs = random_inputs(module, **given)
    arguments = [inputs[name] for name in module.named_parameters]
    for got, want in zip(reference.run(changed, arguments), reference.run(module, arguments), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_becomes_limits_with_the_same_results(name):
    mask, is_limited, is_evaluated = MASKS[name]
    module = module_of(scored(mask))
    [fused] = fused_attentions(changed := fuse_attention(module))
    assert (fused.is_limited, splat(fused.bias) != 0 or not splat(fused.keep)) == (is_limited, is_evaluated)
    for lengths in ([0, 7], [12, 99], [-5, 1]):
        assert_same_results(module, changed, lengths=np.array(lengths, np.int32))
        assert_same_results(module, fuse_attention(changed, types=()), lengths=np.array(lengths, np.int32))


SLOPES = tensor("slopes", "float", 3, 1, 1)
FUNCTIONS = {
    "soft cap": lambda s: ops.Tanh()(s / 3) * 3 + masks.window_mask(ROWS, KEYS),
    "alibi": lambda s: s + SLOPES * (KEYS - ROWS).convert(s.type),
    "temperature": lambda s: ops.LeakyRelu(0.25)(s * SLOPES + PADDING),
    "used twice": lambda s: where(less(s, 0), s * ops.Sigmoid()(s), s) + s,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_function_of_the_scores_is_fused(name):
    changed = fuse_attention(module := module_of(scored(FUNCTIONS[name])))
    assert not any(isinstance(x.op, ops.Dot) for x in changed.values)
    assert_same_results(module, changed)


@on_every_target
def test_a_kernel_computes_the_function_of_its_scores(target):
    assert_matches_reference(
        target, scored(lambda s: FUNCTIONS["soft cap"](FUNCTIONS["temperature"](s)), ElementType.F16)
    )


@pytest.mark.parametrize("function", ["x0", "dot(s, s)", "tanh(s", "__import__('os')", "convert(s)", "-" * 2000 + "1"])
def test_a_function_is_only_elementwise_operators_on_its_arguments(function):
    [fused] = fused_attentions(fuse_attention(module_of(scored(lambda s: s))))
    with pytest.raises(Error, match=r"function|unknown operator"):
        ops.Attention(1, function)(*fused.value().inputs)


def decoder(queries, keys, heads=4, width=16, type="half", before=-1, sinks=False, batch=2):
    """Two heads of keys and values in a cache, of which each sequence fills `lengths`."""
    q = split_heads(tensor("q", type, batch, queries, heads * width), heads)
    k, v = (tensor(name, type, batch, 2, keys, width) for name in "kv")
    rows = masks.query_positions(queries, masks.per_batch(tensor("lengths", "int32", batch)) - queries)
    mask = masks.window_mask(rows, masks.key_positions(keys), before=before)
    return attend(q, k, v, mask, sinks=tensor("sinks", "float", heads) if sinks else None)


@on_every_target
def test_blocks_are_skipped_for_windows_and_lengths(target):
    """The second sequence is shorter than the queries, so its first ones see nothing. No query sees the NaNs."""
    module = module_of(decoder(140, 700, heads=2, before=70).output)
    inputs = random_inputs(module, lengths=np.array([440, 100], np.int32))
    [want] = reference.run(module, list(inputs.values()))
    inputs["v"][0, :, :128] = inputs["v"][:, :, 640:] = np.nan
    assert_close(run(module, target, inputs)[0], want)


@on_every_target
def test_scores_that_grow_and_fall_from_block_to_block(target):
    """Each query has its own slope: none, gentle, steep, and so steep that the shift cannot be rounded."""
    module = module_of(
        attend(*(tensor(name, "half", 1, 1, n, 16) for name, n in zip("qkv", (16, 400, 400), strict=True))).output
    )
    inputs = random_inputs(module)
    inputs["k"][..., 0] = np.arange(400) + 50
    inputs["q"][..., 0] = np.outer([1, -1], [0, 2**-6, 2**-3, 0.25, 1, 16, 512, 32768]).ravel()
    inputs["q"][..., 1:] *= abs(inputs["q"][..., :1]) <= 1
    assert_matches_reference(target, *module.outputs, **inputs)


@on_every_target
def test_few_queries_share_their_keys_and_split_them(target):
    """The second sequence is empty, so its sinks take all the weight."""
    output = merge_heads(decoder(3, 1500, sinks=True).output)
    first, _ = launches_of(fuse_for(module_of(output), get_target(target)))
    [fused] = fused_attentions(first.module)
    assert (fused.op.partial, fused.q.lens[-3:-1]) == (True, (2, 6))
    assert_matches_reference(target, output, lengths=np.array([1400, 0], np.int32))


@pytest.mark.parametrize("seed", range(6))
def test_grouping_and_splitting_change_no_result(seed):
    rng = np.random.default_rng(seed)
    queries, keys, before = (int(x) for x in rng.integers([1, 900, -200], [6, 2500, 600]))
    steps = decoder(queries, keys, 2 * (1 + seed % 3), 4, "float", max(before, -1), sinks=seed % 2)
    module = module_of(steps.output, log_sum_exp(steps.masked, (3,)))
    changed = split_keys(group_query_heads(fuse_attention(module)))
    assert any(isinstance(x.op, ops.MergeAttention) for x in changed.values)
    assert_same_results(module, changed, lengths=rng.integers(0, [keys + 9, 4], dtype=np.int32))


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_the_widest_heads_are_fused(target):
    output = attend(*(tensor(name, "bf16", 1, 1, 70, 256) for name in "qkv")).output
    assert len(launches_of(fuse_for(module_of(output), get_target(target)))) == 1
    assert_matches_reference(target, output)


@on_every_target
def test_a_causal_mask_of_symbolic_lengths(target):
    queries, past = symbol("queries", 130, 256), symbol("past", 0, 200)
    q, k, v = (
        tensor(name, "half", 1, 2, n, 16) for name, n in zip("qkv", (queries, *[past + queries] * 2), strict=True)
    )
    mask = masks.window_mask(masks.query_positions(queries, past), masks.key_positions(past + queries))
    [fused] = fused_attentions(fuse_attention(module_of(output := attend(q, k, v, mask).output)))
    assert fused.end and splat(fused.bias) == 0
    assert_matches_at(target, [output], {"queries": 130, "past": 70}, {"queries": 201, "past": 0})


def test_blind_queries_are_found_from_the_limits():
    mask = masks.window_mask(ROWS - 2, KEYS)
    module = module_of(where(masks.fully_masked(mask), 0, scored(lambda s: s + mask)))
    changed = fuse_attention(module)
    assert not any(isinstance(x.op, ops.Reduce) for x in changed.values)
    assert_same_results(module, changed)


@pytest.mark.parametrize(("target", "type"), [("cpu", "float"), ("gfx1100", "half")])
def test_another_tile_can_be_chosen(target, type):
    module, chip = module_of(decoder(70, 70, heads=2, width=32, type=type, batch=1).output), get_target(target)
    planned = plan_module(module, chip, DEFAULTS)
    [default] = compile_kernels([x.anonymous() for x in planned.kernels.values()], chip, DEFAULTS)
    assert "-causal true -split_kv 1 -g 2 -seq_len_q 70 -seq_len_k 70 -head_dim_qk 32" in default.choices.problem
    kernels = {n: x.choosing(default.choices.perf_configs[-1], default.choices) for n, x in planned.kernels.items()}
    tuned = compile_planned(replace(planned, kernels=kernels), chip, DEFAULTS)
    assert tuned.launches[0].kernel.code != default.kernel.code
    inputs = random_inputs(module, lengths=np.array([70], np.int32))
    assert_close(Session(tuned).run(inputs)[0], reference.run(module, list(inputs.values()))[0])


@pytest.mark.parametrize("by_nan", [False, True])
def test_weights_that_are_zeroed_for_blind_queries(by_nan):
    mask, (q, k, v) = masks.window_mask(ROWS - 2, KEYS, PADDING), HEADS
    weights = ops.Softmax(3)(ops.Dot()(q, k.swapped) + mask)
    module = module_of(ops.Dot()(where(ops.IsNan()(weights) if by_nan else masks.fully_masked(mask), 0, weights), v))
    changed = fuse_attention(module)
    assert not any(isinstance(x.op, ops.Dot) for x in changed.values)
    assert_same_results(module, changed)
