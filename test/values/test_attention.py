import numpy as np
import pytest

from nibble.graph import ElementType, ops
from nibble.graph.value import broadcast, literal
from nibble.passes.pipeline import fuse_for
from nibble.passes.precision import quantize_fp16
from nibble.plan.launches import launches_of
from nibble.programs.runners import compile_graph
from nibble.targets import get_target
from support.running import assert_close, assert_matches_reference, module_of, on_every_target, run, tensor


def attention(type, queries, keys, depth, width, mask=lambda scores: scores, heads=2):
    """Heads lie side by side in memory, as they do after a projection."""
    q, k, v = (
        tensor(name, type, 1, length, heads, size).transpose((0, 2, 1, 3))
        for name, length, size in (("q", queries, depth), ("k", keys, depth), ("v", keys, width))
    )
    scores = ops.Dot()(q, k.transpose((0, 1, 3, 2))).convert(ElementType.F32) / depth**0.5
    return ops.Dot()(ops.Softmax(3)(mask(scores)).convert(v.type), v).transpose((0, 2, 1, 3))


@on_every_target
@pytest.mark.parametrize(
    ("type", "sizes"),
    [("half", (70, 200, 64, 64)), ("bf16", (5, 33, 24, 80)), ("float", (20, 75, 40, 7)), ("half", (1, 1, 128, 3))],
)
def test_any_sizes_with_a_padding_mask(target, type, sizes):
    padding = tensor("padding", "float", 1, 1, 1, sizes[1])
    assert_matches_reference(target, attention(type, *sizes, mask=lambda scores: scores + padding))


@on_every_target
@pytest.mark.parametrize("fill", [-np.inf, float(np.finfo(np.float32).min)])
def test_masked_blocks_and_wholly_masked_rows(target, fill):
    keep = np.triu(np.ones((140, 140), bool))  # The last queries see nothing in the first blocks of keys.
    keep[3] = False
    result = attention("half", 140, 140, 16, 16, lambda scores: ops.Where()(*broadcast(literal(keep), scores, fill)))
    assert_matches_reference(target, result)


@pytest.mark.parametrize("target", ["gfx950", "gfx1100", "sm_90"])
def test_it_is_one_kernel(target):
    assert len(launches_of(fuse_for(module_of(attention("half", 64, 64, 32, 32)), get_target(target)))) == 1


def test_layers_share_a_mask_that_each_of_them_spells_out():
    length = tensor("length", "int64", 1)

    def masked(scores):
        is_real = ops.Less()(*broadcast(literal(np.arange(64)), length))
        return scores + (is_real.convert(ElementType.F32) - 1) * 1e4

    layers = [attention(type, 64, 64, 32, 32, masked) for type in ("half", "bf16")]
    assert len(launches_of(fuse_for(module_of(*layers), get_target("gfx950")))) == 3


def with_an_outlier_channel(type, width, outlier):
    """Queries, keys and values whose raw scores are all near `outlier²`, and the attention that is right for them."""
    random, dtype = np.random.default_rng(0), ElementType.parse(type).dtype
    q, k, v = random.standard_normal((3, 1, 24, 2, width))
    q[..., -1] = k[..., -1] = outlier  # Last, or else each later term is rounded even in f32.
    inputs = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    q, k, v = (x.astype(np.float64).transpose(0, 2, 1, 3) for x in inputs.values())
    weights = ops.Softmax(3).evaluate(q @ k.swapaxes(2, 3) / width**0.5)
    return inputs, (weights @ v).transpose(0, 2, 1, 3).astype(dtype)


@on_every_target
@pytest.mark.parametrize("width", [64, 272])
@pytest.mark.parametrize(("type", "outlier"), [("half", 260), ("bf16", 40)])
def test_scores_stay_in_f32_whether_or_not_it_is_fused(target, type, outlier, width):
    inputs, right = with_an_outlier_channel(type, width, outlier)
    assert_close(run(module_of(attention(type, 24, 24, width, width)), target, inputs)[0], right)


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
def test_narrowing_a_model_leaves_its_scores_in_f32(target):
    inputs, right = with_an_outlier_channel("half", 64, 260)
    module = quantize_fp16(module_of(attention("float", 24, 24, 64, 64)))
    [got] = compile_graph(module, get_target(target), True).run({n: x.astype(np.float32) for n, x in inputs.items()})
    assert_close(got.array.astype(np.float16), right)


@pytest.mark.parametrize("constant", [False, True])
def test_operands_that_were_widened_for_the_scores_are_multiplied_in_16_bits(constant):
    q, k, v = (tensor(name, "half", 32, 32) for name in "qkv")
    q = literal(np.eye(32), ElementType.F16) if constant else q
    weights = ops.Softmax(1)(ops.Dot()(q.convert(ElementType.F32), k.convert(ElementType.F32)))
    [call] = launches_of(fuse_for(module_of(ops.Dot()(weights.convert(v.type), v)), get_target("sm_90")))
    assert [x.type for x in call.module.values if isinstance(x.op, ops.Attention)] == [ElementType.F16]
