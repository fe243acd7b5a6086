"""ONNX Runtime's quantised embeddings, LSTM and fused groups of MatMulNBits."""

import ml_dtypes
import numpy as np
import pytest

import nibble
from support.onnx_graphs import assert_agrees, compiled, ints, run, run_onnxruntime
from support.onnx_nodes import Fixed, codes, contrib, int32, normal, several

IDS = ints(4, 0, -2, 4, 1, 3).reshape(2, 3)
FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


def gather(data, ids, scales, zero_points=None, **options):
    zero_points = [] if zero_points is None else [Fixed(zero_points)]
    return contrib("GatherBlockQuantized", Fixed(data), ids, Fixed(scales), *zero_points, **options)


def nibbles(dtype, *lens):
    return (codes(np.int8 if dtype is ml_dtypes.int4 else np.uint8, *lens) >> 4).astype(dtype)


def assert_same(case, target="ref"):
    np.testing.assert_array_equal(*run(*case, target), *run_onnxruntime(*case), strict=True)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("length", [32, 40, 12])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rows", [(5,), (5, 3)])
def test_packed_bytes(rows, bits, length, has_zero_points):
    blocks = -(-length // 16)
    zero_points = codes(np.uint8, *rows, -(-blocks * bits // 8)) if has_zero_points else None
    data, scales = codes(np.uint8, *rows, length * bits // 8), normal(*rows, blocks)
    assert_same(gather(data, IDS, scales, zero_points, bits=bits, block_size=16, quantize_axis=-1))


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("quantize_axis", [0, 1, -1])
@pytest.mark.parametrize("gather_axis", [0, -2, 2])
def test_four_bit_integers_on_any_axes(gather_axis, quantize_axis, dtype, has_zero_points):
    lens = [19, 33, 21]
    data, lens[quantize_axis] = nibbles(dtype, *lens), -(-lens[quantize_axis] // 16)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    assert_same(
        gather(data, IDS, normal(*lens), nibbles(dtype, *lens) if has_zero_points else None, block_size=16, **axes)
    )


@pytest.mark.parametrize(("block_size", "lens"), [(16, (5, 3)), (16, (1, 3)), (0, (5, 1)), (0, (1, 1))])
@pytest.mark.parametrize("name", FLOATS)
def test_narrow_floats(name, block_size, lens):
    assert_same(gather((normal(5, 35) * 2).astype(getattr(ml_dtypes, name)), IDS, normal(*lens), block_size=block_size))


@pytest.mark.parametrize("target", ["ref", "cpu", "gfx950"])
@pytest.mark.parametrize("ids", [int32([5, -6, -5, 1 << 30, 2]), np.array(3), ints(1 << 32, 1)])
def test_float16_scales_and_indices_out_of_range(ids, target):
    scales = normal(5, 2).astype(np.float16)
    assert_same(gather(codes(np.uint8, 5, 100), ids, scales, codes(np.uint8, 5, 1)), target)


@pytest.mark.parametrize("target", ["cpu", "gfx950"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn])
def test_narrow_tables_compile(dtype, target):
    assert_same(gather((normal(5, 35) * 2).astype(dtype), IDS, normal(5, 3), block_size=16), target)


def test_the_table_stays_packed():
    data = codes(np.uint8, 4096, 64)
    model, _ = gather(data, IDS, normal(4096, 1))
    assert len(nibble.save_buffer(compiled(model, "cpu"))) < 1.5 * data.nbytes


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (gather(codes(np.uint8, 5, 20), IDS, normal(5, 2), block_size=16), r"scales must have lengths \[5, 3\]"),
        (gather(codes(np.uint8, 5, 8), IDS, normal(5, 1), block_size=0), "block_size=0 must be 16"),
        (gather(codes(np.uint8, 5, 8), IDS, normal(5, 1), bits=3), "bits=3 does not go with data of UINT8"),
        (gather(codes(np.uint8, 5, 8), IDS, normal(1, 8), quantize_axis=0), "quantised along its last axis"),
        (gather(codes(np.int8, 5, 8), IDS, normal(5, 1)), "the data must be uint8, .* not INT8"),
        (gather(nibbles(ml_dtypes.uint4, 5, 8), IDS, normal(5, 1), codes(np.uint8, 5, 1)), "zero points of UINT8"),
    ],
)
def test_bad_tables(case, message):
    with pytest.raises(nibble.Error, match=message):
        run(*case)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embed_layer_normalization(has_segments, dtype):
    tables = [codes(dtype, *lens) for lens in ((10, 8), (5, 8), (2, 8))] + list(codes(dtype, 2, 8))
    scales, zero_points = list(np.float32([0.02, 0.01, 0.03, 0.01, 0.005])), list(codes(dtype, 5))
    ids, segment_ids, mask = int32([[3, 9, 0], [5, 5, 1]]), int32([[0, 1, 1], [0, 0, 1]]), int32([[1, 1, 1], [1, 0, 0]])
    if not has_segments:
        segment_ids = tables[2] = scales[2] = zero_points[2] = None
    assert_agrees(
        *contrib("QEmbedLayerNormalization", ids, segment_ids, *tables, mask, *scales, *zero_points, outputs=2)
    )


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "options", [{}, {"direction": "reverse", "clip": 0.8}, {"direction": "bidirectional", "input_forget": 1}]
)
def test_dynamic_quantize_lstm(options, dtype, per_column):
    """The weights have 7 bits, as ONNX Runtime's sums saturate on AVX2."""
    directions = 2 if options.get("direction") == "bidirectional" else 1
    lens = (directions, 12) if per_column else (directions,)
    weights = (Fixed(codes(dtype, directions, rows, 12) >> 1) for rows in (5, 3))
    parameters = Fixed(np.abs(normal(*lens)) / 64), Fixed(np.full(lens, 64 if dtype is np.uint8 else 0, dtype))
    states = normal(directions, 24), None, *several(2, directions, 2, 3), normal(directions, 9)
    operands = normal(4, 2, 5), *weights, *states, *parameters, *parameters
    assert_agrees(*contrib("DynamicQuantizeLSTM", *operands, hidden_size=3, outputs=3, **options))


def test_qlinear_reduce_mean():
    x, (x_scale, y_scale) = codes(np.uint8, 2, 7, 3), np.float32([0.1, 0.03])
    [y] = run(*contrib("QLinearReduceMean", x, x_scale, np.uint8(128), y_scale, np.uint8(100), axes=[1], keepdims=0))
    wanted = np.clip(np.rint((x - 128.0).mean(1) * x_scale / y_scale) + 100, 0, 255)
    np.testing.assert_array_equal(y, wanted.astype(np.uint8), strict=True)


def packed(columns, rows=32, bits=4):
    blocks = -(-rows // 32)
    return codes(np.uint8, columns, blocks, 4 * bits), normal(columns, blocks) / 2**bits


def product(x, weights, bits=4):
    sizes = {"K": x.shape[-1], "N": len(weights[0])}
    return run_onnxruntime(*contrib("MatMulNBits", x, *weights, block_size=32, bits=bits, **sizes))[0]


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, 1e-5, 1e-5)


@pytest.mark.parametrize("has_skip", [False, True])
def test_fused_projections(has_skip):
    (x, skip), gain, bias = several(2, 2, 3, 32), normal(32), normal(4)
    total, skip = (x + skip, skip) if has_skip else (x, None)
    normed, sums = total / np.sqrt(np.mean(total**2, -1, keepdims=True) + 0.1) * gain, [total] * has_skip
    q, k, v = packed(8), packed(4), tuple(part[::-1] for part in packed(4))
    options = {"K": 32, "block_size": 32, "epsilon": 0.1}
    operands = x, skip, gain, *q, None, *k, bias, *v
    got = run(*contrib("MatMulNBitsQkv", *operands, Nq=8, Nkv=4, outputs=3 + has_skip, **options))
    assert_close(got, [product(normed, q), gate := product(normed, k) + bias, up := product(normed, v), *sums])
    operands = x, skip, gain, *k, bias, *v
    got = run(*contrib("MatMulNBitsMlp", *operands, N=4, activation="silu", outputs=1 + has_skip, **options))
    assert_close(got, [gate / (1 + np.exp(-gate)) * up, *sums])


def test_a_low_rank_adapter():
    x, base, down, up = normal(2, 32), packed(6), packed(3, bits=8), packed(6, 3, bits=8)
    got = run(*contrib("MatMulNBitsQLoRA", x, *base, *down, *up, K=32, N=6))
    assert_close(got, [product(x, base) + product(product(x, down, 8), up, 8)])
    got = run(*contrib("MatMulNBitsQLoRA", x, *base, *down, *packed(6, 0, bits=8), K=32, N=6))
    assert_close(got, [product(x, base)])
