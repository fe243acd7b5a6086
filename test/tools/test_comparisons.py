import numpy as np
import pytest

import nibble
from nibble import text
from nibble.devtools.verification import oracles, rounding
from nibble.devtools.verification.comparison import Tolerance, compare
from nibble.devtools.verification.inputs import complete_inputs
from nibble.graph import ElementType, Module, Shape, mx, ops, reference
from nibble.graph.value import literal, parameter
from nibble.programs.sources import Fixed
from support import onnx_nodes
from support.onnx_nodes import codes, contrib, int32, node, normal, several
from support.samples import mx_network

GAUSSIAN = np.random.default_rng(0).standard_normal((64, 256))
LOOSE = Tolerance(0.8, 0.4, 0.4, "fp4")


def kernel(body, type=ElementType.F32, lens=GAUSSIAN.shape):
    x = parameter("x", Shape(type, lens))
    return Module((x,), (body(x),))


def judged(module, x, got):
    return rounding.judge(module, [x], got, *reference.run(module, [x])).problem


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (mx_network(), (0.8, 0.4, 0.4)),
        (kernel(lambda x: x.convert(ElementType.BF16)), (0.08, 0.04, 0.04)),
        (kernel(lambda x: ops.QuantizeLinear()(x, x.filled(0.1))), (0.08, 0.04, 0.04)),
        (kernel(lambda x: -x), (0.001, 0.001, 0.001)),
    ],
)
def test_tolerances_follow_the_narrowest_type(module, expected):
    tolerance = Tolerance.of(module)
    assert (tolerance.rms, tolerance.atol, tolerance.rtol) == expected


def test_the_error_is_rms_over_the_largest_magnitude():
    assert compare(np.array([1.0, 2]), np.array([1.0, 4]), LOOSE).error == pytest.approx(2**0.5 / 4)
    assert compare(np.array([1e300, 2e300]), np.array([1e300, 4e300]), LOOSE).error == pytest.approx(2**0.5 / 4)


def test_zeros_never_pass_however_loose_the_tolerance():
    verdict = compare(np.zeros_like(GAUSSIAN), GAUSSIAN, LOOSE)
    assert verdict.error < LOOSE.rms and "no closer to the reference than zeros" in verdict.problem
    assert compare(GAUSSIAN * 1.3, GAUSSIAN, LOOSE).problem is None


@pytest.mark.parametrize(("got", "want"), [(np.nan, 1), (1, np.nan), (np.inf, -np.inf), (np.inf, np.nan), (1, np.inf)])
def test_special_values_match_only_themselves(got, want):
    assert "first at {1}" in compare(np.array([1.0, got]), np.array([1.0, want]), LOOSE).problem
    assert compare(np.array([1.0, want]), np.array([1.0, want]), LOOSE).problem is None


def test_one_slightly_wrong_element_fails_a_kernel_even_beside_a_mask():
    x = GAUSSIAN.astype(np.float32)
    x[:, :64] = -1e30
    got = x * np.float32(3.000001)
    assert judged(kernel(lambda x: x * 3), x, got) is None
    got[5, 100] += 0.01
    assert judged(kernel(lambda x: x * 3), x, got).startswith("1 of 16384 elements are off, first at {5, 100}")


def test_scalars_are_compared_too():
    x, got = np.array(2, np.float32), np.array(3, np.float32)
    assert judged(kernel(lambda x: ops.Floor()(x * 2.1), lens=[]), x, got).endswith("first at {}: 3 where 4 is right")
    assert compare(np.array(np.nan), np.array(1.0), LOOSE).problem


def test_large_integers_must_be_exact():
    x = np.int64([2**60, 5])
    assert judged(kernel(lambda x: -x, ElementType.I64, [2]), x, -x + [1, 0])


def test_a_tie_may_go_either_way_only_after_arithmetic():
    ties, other_way = np.float32([2.5, 2.2]), np.uint8([0x45])  # 2.5 rounds to 2, which is code 4, but lies by 3.
    assert judged(kernel(ops.PackFp4(0), lens=[2]), ties, other_way)
    computed = kernel(lambda x: ops.PackFp4(0)(ops.Sqrt()(x)), lens=[2])
    assert judged(computed, ties**2, other_way) is None
    assert judged(computed, ties**2, np.uint8([0x54]))


@pytest.mark.parametrize(("type", "noise"), [(ElementType.F32, 3e-6), (ElementType.F16, 1e-3)])
def test_flips_that_feed_a_product_are_excused_but_a_lost_block_is_not(type, noise):
    weights = literal(GAUSSIAN.T.astype(type.dtype))

    def product(scale):
        return kernel(lambda x: ops.Dot()(mx.fake_quantize(x * 1 * scale, 1), weights), type)

    ties = (np.round(GAUSSIAN * 64) / 64).astype(type.dtype)
    jitter = literal((1 + noise * np.random.default_rng(1).choice([-1, 1], ties.shape)).astype(type.dtype))
    [exact], [flipped] = (reference.run(product(scale), [ties]) for scale in (1, jitter))
    assert np.abs(flipped - exact).max() > 1
    assert judged(product(1), ties, flipped) is None
    assert judged(product(1), ties, *reference.run(product(literal(np.arange(256) >= 32, type)), [ties]))


def test_the_double_reference_neither_rounds_nor_quantizes():
    module = kernel(lambda x: (mx.fake_quantize(x, 1).convert(ElementType.F16) + 4096) - 4096)
    x = GAUSSIAN.astype(np.float32)
    np.testing.assert_allclose(*reference.run(oracles.in_double(module), [x]), x, atol=1e-9)


def test_made_up_inputs_are_valid():
    module = text.parse("""
        ids = @param:ids -> int64, {2, 64}
        kinds = @param:kinds -> int32, {128}
        mask = @param:attention_mask -> int64, {1, 8}
        table = @param:table -> float, {30000, 2}
        a = @param:a -> fp8e4m3fn, {2, 2}
        scale = @param:scale -> float, {2, 2}, {1, 0}
        flat = reshape[dims={-1}](ids)
        words = gather(table, flat)
        types = gather[axis=1](table, kinds)
        product = quant_dot(a, a, scale, scale)
        r = @return(words, types, product)
    """).module
    inputs = complete_inputs(Fixed(module), {})
    assert 0 <= inputs["ids"].min() < 15000 < inputs["ids"].max() < 30000
    assert set(inputs["kinds"]) == {0, 1}
    assert inputs["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert (np.frexp(inputs["scale"])[0] == 0.5).all() and (inputs["scale"][:, 0] == inputs["scale"][:, 1]).all()


def made_up(model, seed=0):
    return complete_inputs(Fixed(nibble.parse_onnx_buffer(model.SerializeToString())._source().graph()), {}, seed)


def attending(batch, length, capacity):
    operands = normal(batch, length, 64), *several(2, batch, length, 32), *several(2, batch, 2, capacity, 16)
    lengths = int32([0] * batch), onnx_nodes.Fixed(int32(capacity))
    caches = several(2, capacity + 50, 8)
    return contrib("GroupQueryAttention", *operands, *lengths, *caches, num_heads=4, kv_num_heads=2, do_rotary=1)[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model", "name", "most"),
    [
        (attending(1, 1, 400), "x5", 399),
        (attending(4, 6, 400), "x5", 399),
        (node("Attention", *several(3, 4, 2, 300, 8), None, None, None, np.zeros(4, int), opset=24)[0], "x6", 300),
        (contrib("MultiHeadAttention", *several(3, 4, 300, 8), None, int32([0] * 4), num_heads=1)[0], "x4", 300),
        (node("TensorScatter", normal(4, 300, 8), normal(4, 10, 8), np.zeros(4, int), opset=24)[0], "x2", 290),
    ],
)
def test_made_up_lengths_span_the_cache(model, name, most, seed):
    lengths = made_up(model, seed)[name]
    assert 0.85 * most < lengths.max() <= most
    assert lengths.size == 1 or 0 <= lengths.min() < 0.3 * most


def test_made_up_positions_leave_room_for_the_tokens_after_them():
    model, _ = contrib("RotaryEmbedding", normal(1, 60, 8), np.array([0]), *several(2, 64, 4))
    assert {made_up(model, seed)["x1"].item() for seed in range(30)} == {0, 1, 2, 3, 4}


def test_made_up_indices_span_a_scatter_s_rows_and_bytes_span_their_type():
    inputs = made_up(node("ScatterND", codes(np.int8, 5, 900), np.zeros((40, 1), int), codes(np.int8, 40, 900))[0])
    assert set(inputs["x1"].flat) == set(range(5))
    assert (inputs["x0"].min(), inputs["x0"].max()) == (-128, 127)
