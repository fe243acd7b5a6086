"""The attention operators and rotary embeddings, against ONNX Runtime."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto

import nibble
from support.onnx_graphs import assert_agrees, compiled, run
from support.onnx_nodes import Fixed, codes, contrib, int32, node, normal, several
from support.running import assert_close

BATCH, LENGTH, HEADS, SIZE = 2, 3, 2, 16
HIDDEN = HEADS * SIZE


def flags(*lens):
    return int32(normal(*lens) > -0.5)


def masks(keys):
    return {
        "none": None,
        "ends": int32([keys, 2]),
        "ends and starts": int32([keys, keys - 1, 1, 0]),
        "keys": flags(BATCH, keys),
        "queries and keys": flags(BATCH, LENGTH, keys),
    }


def projection(width=3 * HIDDEN):
    return normal(BATCH, LENGTH, 5), Fixed(normal(5, width) / 2), Fixed(normal(width))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("mask", masks(0))
def test_attention_masks(mask, past, unidirectional):
    state = normal(2, BATCH, HEADS, past, SIZE) if past else None
    operands = *projection(), masks(LENGTH + past)[mask], state
    options = {"num_heads": HEADS, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    assert_agrees(*contrib("Attention", *operands, outputs=2, **options))


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_attention_with_unequal_head_sizes_and_a_bias(target):
    operands = *projection(28), flags(BATCH, LENGTH), None, normal(1, HEADS, LENGTH, LENGTH)
    assert_agrees(*contrib("Attention", *operands, num_heads=HEADS, qkv_hidden_sizes=[8, 8, 12], scale=0.3), target)


def test_attention_takes_a_mask_of_one_column_as_none():
    assert_agrees(*contrib("Attention", *projection(), int32([[0], [1]]), num_heads=HEADS))


def test_attention_reads_the_corner_of_a_megatron_mask():
    whole, past = flags(BATCH, 1, 8, 8), normal(2, BATCH, HEADS, 2, SIZE)
    got, wanted = (
        run(*contrib("Attention", *projection(), mask, past, num_heads=HEADS)) for mask in (whole, whole[:, 0, 2:5, :5])
    )
    np.testing.assert_array_equal(got, wanted)


def test_attention_writes_into_a_shared_buffer():
    buffer = normal(2, BATCH, HEADS, 8, SIZE)
    options = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
    y, present = run(*contrib("Attention", *projection(), None, buffer[..., :2, :], **options))
    shared = contrib("Attention", *projection(), None, buffer, None, int32([2]), past_present_share_buffer=1, **options)
    got, written = run(*shared)
    np.testing.assert_array_equal(got, y)
    np.testing.assert_array_equal(written, np.concatenate([present, buffer[..., 5:, :]], 3))


def test_quantized_attention():
    data = codes(np.uint8, BATCH, LENGTH, 8), Fixed(codes(np.int8, 8, 3 * HIDDEN) // 2), normal(3 * HIDDEN)
    scales = np.float32(0.01), np.abs(normal(3 * HIDDEN)) / 100
    assert_agrees(*contrib("QAttention", *data, *scales, int32([3, 2]), np.uint8(120), num_heads=HEADS))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries and keys"])
def test_multi_head_attention(mask, past, unidirectional):
    keys = LENGTH + past
    state = several(2, BATCH, HEADS, past, SIZE) if past else ()
    operands = *several(3, BATCH, LENGTH, HIDDEN), normal(3 * HIDDEN), masks(keys)[mask], normal(BATCH, 1, LENGTH, keys)
    options = {"num_heads": HEADS, "unidirectional": unidirectional, "outputs": 3}
    assert_agrees(*contrib("MultiHeadAttention", *operands, *state, **options))


def test_multi_head_attention_gives_its_scores():
    operands = *several(3, BATCH, LENGTH, HIDDEN), None, flags(BATCH, LENGTH), None, *several(2, BATCH, HEADS, 0, SIZE)
    model, inputs = contrib("MultiHeadAttention", *operands, num_heads=HEADS, outputs=4)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_agrees(model, inputs)


def test_multi_head_attention_writes_into_a_shared_buffer():
    operands = *several(3, BATCH, LENGTH, HIDDEN), None, None, None, *several(2, BATCH, HEADS, 8, SIZE), int32([2])
    assert_agrees(*contrib("MultiHeadAttention", *operands, num_heads=HEADS, outputs=3))


def test_cross_attention_with_narrower_values():
    operands = normal(BATCH, LENGTH, HIDDEN), normal(BATCH, 5, HIDDEN), normal(BATCH, 5, 6), normal(2 * HIDDEN + 6)
    assert_agrees(*contrib("MultiHeadAttention", *operands, num_heads=HEADS))


def test_cached_keys_and_values_get_no_bias():
    operands = normal(BATCH, LENGTH, HIDDEN), *several(2, BATCH, HEADS, 5, SIZE), normal(3 * HIDDEN)
    assert_agrees(*contrib("MultiHeadAttention", *operands, num_heads=HEADS))


def test_packed_inputs_mean_the_same_as_separate_ones():
    packed = normal(BATCH, LENGTH, HEADS, 3, SIZE)
    q, k, v = (packed[:, :, :, i].reshape(BATCH, LENGTH, HIDDEN) for i in range(3))
    forms = (q, k, v), (q, packed[:, :, :, 1:], None), (packed, None, None)
    separate, *others = (run(*contrib("MultiHeadAttention", *x, normal(3 * HIDDEN), num_heads=HEADS)) for x in forms)
    np.testing.assert_array_equal(others, [separate, separate])


def grouped(length, past, lasts, *rest, packed=False, keys=None, **options):
    """Four query heads on two key heads."""
    batch, total = len(lasts), max(lasts) + 1
    parts = [normal(batch, length, 4 * SIZE), *several(2, batch, length if keys is None else keys, 2 * SIZE)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    state = several(2, batch, 2, past, SIZE) if past else (None, None)
    operands = *parts, *state, int32(lasts), Fixed(int32(total)), *rest
    return contrib("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **options)


STEPS = {
    "prompt": (4, 0, [3, 3]),
    "prompt into a buffer": (4, 9, [3, 3]),
    "token": (1, 5, [5, 2]),
    "token into a buffer": (1, 9, [5, 2]),
    "second prompt": (3, 9, [6]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "scale": 0.1},
        {"local_window_size": 2},
        {"softcap": 1.5},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_group_query_attention(step, options):
    caches = several(2, 12, SIZE // 2) if "do_rotary" in options else ()
    assert_agrees(*grouped(*STEPS[step], *caches, **options))


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_with_positions_a_bias_and_sinks(step):
    length, _, lasts = STEPS[step]
    positions = np.random.default_rng(0).integers(0, 8, (len(lasts), length))
    rest = *several(2, 12, SIZE // 2), positions, normal(len(lasts), 4, length, max(lasts) + 1), normal(4)
    assert_agrees(*grouped(*STEPS[step], *rest, do_rotary=1, softcap=2.0))


@pytest.mark.parametrize("step", [(1, 7, [6, 6]), (1, 9, [5, 2]), (3, 7, [6]), (4, 4, [3, 3]), (3, 9, [6])], ids=str)
@pytest.mark.parametrize("options", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 1.5}], ids=str)
def test_group_query_attention_on_another_layer_s_cache(step, options):
    caches = several(2, 12, SIZE // 2) if "do_rotary" in options else ()
    assert_agrees(*grouped(*step, *caches, keys=0, **options))


def test_group_query_attention_on_a_padded_prompt():
    assert_agrees(*grouped(4, 9, [3, 1], *several(2, 12, SIZE // 2), do_rotary=1))


def test_group_query_attention_normalises_each_head():
    (model, inputs), weights = grouped(*STEPS["token"]), several(2, SIZE)
    got = run(*grouped(*STEPS["token"], *[None] * 7, *weights))
    for name, weight in zip(("x0", "x1"), weights, strict=True):
        heads = inputs[name].reshape(-1, SIZE)
        inputs[name] = (heads / np.sqrt(np.mean(heads**2, 1, keepdims=True) + 1e-6) * weight).reshape(2, 1, -1)
    for result, wanted in zip(got, run(model, inputs), strict=True):
        np.testing.assert_allclose(result, wanted, 1e-5, 1e-5)


def test_group_query_attention_compiles_and_ignores_the_unused_cache():
    model, inputs = grouped(*STEPS["token into a buffer"], *several(2, 12, SIZE // 2), do_rotary=1)
    inputs["x3"][1, :, 2:] = inputs["x4"][1, :, 2:] = np.nan
    assert_agrees(model, inputs, "cpu")


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[2], [[4, 0, 1], [1, 2, 3]]])
@pytest.mark.parametrize("lens", [(BATCH, LENGTH, HIDDEN), (BATCH, HEADS, LENGTH, SIZE)])
@pytest.mark.parametrize(("pairs", "options"), [(8, {}), (3, {"rotary_embedding_dim": 6, "num_heads": HEADS})])
def test_contrib_rotary_embedding(lens, positions, interleaved, pairs, options):
    operands = normal(*lens), np.array(positions), *several(2, 6, pairs)
    assert_agrees(*contrib("RotaryEmbedding", *operands, interleaved=interleaved, **options))


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_standard_attention_gives_zeros_for_a_query_that_sees_nothing(target):
    mask = np.tri(LENGTH, 5, -1, bool)
    model, inputs = node("Attention", normal(1, 4, LENGTH, SIZE), *several(2, 1, 2, 5, SIZE), mask, opset=23)
    assert_agrees(model, inputs, target)
    assert not run(model, inputs, target)[0][:, :, 0].any()


def test_standard_attention_in_float16_survives_large_products():
    q = np.full((1, 1, 2, 64), 40, np.float16)
    [y] = run(*node("Attention", q, q, q, opset=23))
    np.testing.assert_array_equal(y, q)


def operator_on(name, q, k, v):
    """One of the attention operators, on two heads side by side."""
    if name == "GroupQueryAttention":
        lengths = int32([q.shape[1] - 1]), Fixed(int32(q.shape[1]))
        return contrib(name, q, k, v, None, None, *lengths, num_heads=2, kv_num_heads=2)
    if name == "MultiHeadAttention":
        return contrib(name, q, k, v, num_heads=2)
    return node(name, q, k, v, opset=23, q_num_heads=2, kv_num_heads=2, softcap=1e6)


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
@pytest.mark.parametrize(("type", "outlier"), [(np.float16, 260), (bfloat16, 40)])
@pytest.mark.parametrize("name", ["Attention", "MultiHeadAttention", "GroupQueryAttention"])
def test_scores_stay_in_f32(name, type, outlier, target):
    q, k, v = several(3, 1, 12, 2 * 32)
    q[..., -1] = k[..., -1] = outlier  # Last, or else each later term is rounded even in f32.
    narrow = [x.astype(type) for x in (q, k, v)]
    [right] = run(*operator_on(name, *(x.astype(np.float64) for x in narrow)))
    assert_close(run(*operator_on(name, *narrow), target)[0], right.astype(type))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("Attention", *projection(), num_heads=HEADS, do_rotary=1), "do_rotary=1 is not supported"),
        (contrib("Attention", *projection(), num_heads=5), "5 heads do not divide a hidden size of 32"),
        (contrib("Attention", *projection(), flags(BATCH, 7), num_heads=HEADS), r"mask must have .*not \[2, 7\]"),
        (
            contrib("MultiHeadAttention", normal(1, 3, 4), *several(2, 1, 5, 4), num_heads=1, unidirectional=1),
            "unidirectional needs 3 new keys, not 5",
        ),
        (grouped(1, 5, [5], local_window_size=0), "local_window_size=0 holds no key"),
        (grouped(1, 0, [0], keys=0), "an empty key and value need past_key and past_value"),
        (grouped(1, 5, [5], do_rotary=1), "needs cos_cache and sin_cache"),
        (grouped(1, 5, [5], k_quant_type="PER_TENSOR"), "k_quant_type='PER_TENSOR' is not supported"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(nibble.Error, match=message):
        compiled(case[0])
