import numpy as np
import pytest

import nibble
from nibble.compilation.compiler import compile_module
from nibble.graph import ElementType, mx, ops
from nibble.graph.value import literal
from nibble.targets import get_target
from support.running import (
    assert_close,
    assert_matches_reference,
    module_of,
    on_every_target,
    require_device,
    run,
    tensor,
)


def gaussian(seed, *lens):
    return np.random.default_rng(seed).standard_normal(lens, np.float32)


def fake_quantized(m, x):
    """As MIGraphX spells it, with the scale from `log2`, `floor` and `pow`."""

    def add(name, *inputs, **attributes):
        return m.add_instruction(nibble.op(name, **attributes), list(inputs))

    def number(value, like):
        return add("multibroadcast", m.add_literal(np.array([value], np.float32)), out_lens=like.shape().lens())

    rows, depth = x.shape().lens()
    largest = add("reduce_max", add("abs", add("reshape", x, dims=[rows, depth // 32, 32])), axes=[2])
    power = add("pow", number(2, largest), add("floor", add("log2", largest)))
    scale = add("multibroadcast", add("div", power, number(4, largest)), out_lens=[rows, depth // 32, 32])
    scale = add("reshape", scale, dims=[rows, depth])
    quotient = add("quantizelinear", x, scale, out_type=nibble.shape.type_t.float_type)
    return add("dequantizelinear", add("unpack_fp4", add("pack_fp4", quotient, axis=1), axis=1), scale)


def gemm_program(x, weights, bias):
    program = nibble.program()
    m = program.get_main_module()
    a = fake_quantized(m, m.add_parameter("x1", nibble.shape(type="float_type", lens=list(x.shape))))
    b = m.add_instruction(nibble.op("transpose", permutation=[1, 0]), [fake_quantized(m, m.add_literal(weights))])
    product = m.add_instruction(nibble.op("dot"), [a, b])
    m.add_return([m.add_instruction(nibble.op("add"), [product, m.add_literal(bias)])])
    return program


def generated(seed, *lens):
    return np.asarray(nibble.generate_argument(nibble.shape(type="float_type", lens=list(lens)), seed))


@on_every_target
@pytest.mark.parametrize(("data", "m", "k", "n"), [(generated, 1, 2048, 1000), (gaussian, 256, 512, 256)])
def test_gemm_built_with_the_python_api(target, data, m, k, n):
    x, operands = data(1, m, k), (data(2, n, k), data(0, m, n))
    reference = gemm_program(x, *operands)
    reference.compile(nibble.get_target("ref"))
    program = gemm_program(x, *operands)
    program.compile(nibble.get_target(target))
    require_device(target)
    assert_close(np.asarray(program.run({"x1": x})[0]), np.asarray(reference.run({"x1": x})[0]), 1e-5)


@on_every_target
@pytest.mark.parametrize("k", [7, 32, 71, 600])
def test_the_last_block_may_be_short(target, k):
    a, b = mx.fake_quantize(tensor("a", "float", 19, k), 1), mx.fake_quantize(literal(gaussian(1, k, 21)), 0)
    assert_matches_reference(target, ops.Dot()(a, b))


@on_every_target
def test_blocks_that_do_not_run_along_k_keep_their_meaning(target):
    a, b = mx.fake_quantize(tensor("a", "float", 40, 64), 0), mx.fake_quantize(literal(gaussian(1, 64, 48)), 1)
    assert_matches_reference(target, ops.Dot()(a, b))


@on_every_target
@pytest.mark.parametrize(("type", "m"), [("float", 1), ("float", 33), ("bf16", 16)])
def test_weights_alone_may_be_quantised(target, type, m):
    weights = mx.fake_quantize(literal(gaussian(1, 256, 72), ElementType.parse(type)), 0)
    assert_matches_reference(target, ops.Dot()(tensor("a", type, m, 256), weights))


@on_every_target
def test_scales_that_are_not_powers_of_two_are_applied_exactly(target):
    a, b = (ops.UnpackFp4(1)(tensor(name, "fp4x2", 16, 32)) for name in "ab")
    scale_a, scale_b = (mx.repeat_blocks(tensor(name, "float", 16, 2), 1, 64) for name in ("sa", "sb"))
    assert_matches_reference(target, ops.QuantDot()(a, b.transpose((1, 0)), scale_a, scale_b.transpose((1, 0))))


@on_every_target
def test_an_infinity_spoils_its_own_row_of_a_product_and_zeros_stay_zero(target):
    x = gaussian(0, 4, 64)
    x[1, 40], x[2] = np.inf, 0
    a, b = mx.fake_quantize(tensor("x", "float", 4, 64), 1), mx.fake_quantize(literal(gaussian(1, 64, 8)), 0)
    [result] = run(module_of(ops.Dot()(a, b)), target, {"x": x})
    assert np.isnan(result[1]).all() and not result[2].any() and np.isfinite(result[[0, 3]]).all()


@on_every_target
def test_constant_weights_take_four_and_a_quarter_bits(target):
    n, k = 192, 256
    a, b = mx.fake_quantize(tensor("a", "float", 8, k), 1), mx.fake_quantize(literal(gaussian(1, k, n)), 0)
    executable = compile_module(module_of(ops.Dot()(a, b)), get_target(target))
    assert 8 * sum(constant.size for constant in executable.constants) == 4.25 * n * k
