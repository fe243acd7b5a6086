"""f32 programs with their products in 16 bits."""

import numpy as np
import pytest

import nibble
from nibble.graph import ElementType, ops, reference
from nibble.graph.value import literal
from nibble.passes.pipeline import fuse_for
from nibble.passes.precision import narrow_floats
from nibble.plan.launches import launches_of
from nibble.targets import get_target
from support.running import TOLERANCE, assert_close, module_of, random_inputs, run, tensor

F16, BF16, F32 = ElementType.F16, ElementType.BF16, ElementType.F32


def weights(*lens, scale=1.0):
    return literal(np.random.default_rng(lens).standard_normal(lens) * scale, F32)


def linear(x, n, scale=1.0):
    return ops.Dot()(x, weights(x.lens[1], n, scale=scale / x.lens[1] ** 0.5)) + weights(n)


def norm(x):
    deviations = x - ops.ReduceMean((1,))(x)
    variance = ops.ReduceMean((1,))(ops.Pow()(deviations, x.filled(2)))
    return deviations / ops.Sqrt()(variance + 1e-12) * weights(x.lens[1]) + weights(1, x.lens[1])


def gelu(x):
    return x * (ops.Erf()(x / 2**0.5) + 1) * 0.5


def block(scale=1.0):
    x = norm(linear(tensor("x", "float", 8, 32), 64, scale))
    return module_of(norm(x + linear(gelu(linear(x, 128)), 64)))


def types_of(kind, module):
    return [value.type for value in module.values if isinstance(value.op, kind)]


def assert_keeps_values(module, type, target="cpu", **given):
    inputs = random_inputs(module, **given)
    wanted = reference.run(module, list(inputs.values()))
    for got, want in zip(run(narrow_floats(module, type), target, inputs), wanted, strict=True):
        assert_close(got, want, TOLERANCE[type.dtype.name])


@pytest.mark.parametrize("type", [F16, BF16])
def test_a_norm_of_numbers_whose_squares_overflow(type):
    assert types_of(ops.Dot, narrow_floats(block(), type)) == [type] * 3
    assert_keeps_values(block(scale=3000), type)


def test_norms_stay_one_kernel_and_gelu_an_epilogue():
    calls = launches_of(fuse_for(narrow_floats(block(), F16), get_target("gfx950")))
    assert [call.results[0].type for call in calls] == [F16, F16, F16, F16, F16, F32]  # The first converts the input.


@pytest.mark.parametrize("type", [F16, BF16])
def test_a_row_that_is_wholly_masked_stays_uniform(type):
    scores, mask = linear(tensor("x", "float", 2, 8), 4), tensor("mask", "int64", 2, 4)
    masked = scores + (1 - mask.convert(F32)) * float(np.finfo(np.float32).min)
    assert_keeps_values(module_of(ops.Softmax(1)(masked)), type, mask=np.array([[1, 1, 0, 1], [0, 0, 0, 0]]))


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_weights_out_of_range_keep_their_product_in_f32(scale):
    module = module_of(linear(tensor("x", "float", 2, 8), 4, scale))
    assert types_of(ops.Dot, narrow_floats(module, F16)) == [F32]
    assert types_of(ops.Dot, narrow_floats(module, BF16)) == [BF16]


def test_positions_keep_their_digits():
    angles = ops.Dot()(tensor("positions", "int64", 4, 1).convert(F32), weights(1, 8))
    assert types_of(ops.Dot, narrow_floats(module_of(angles), F16)) == [F32]


def sum_and_product():
    program = nibble.program()
    main = program.get_main_module()
    x = main.add_parameter("x", nibble.shape(type="float", lens=[2, 2]))
    main.add_instruction(nibble.op("dot"), [main.add_instruction(nibble.op("add"), [x, x]), x])
    return program


@pytest.mark.parametrize(
    ("quantize", "names", "add", "dot"),
    [
        (nibble.quantize_fp16, ["all"], "float_type", "half_type"),
        (nibble.quantize_bf16, ["dot"], "float_type", "bf16_type"),
        (nibble.quantize_fp16, ["add"], "half_type", "float_type"),
    ],
)
def test_the_api_works_in_place_on_the_operators_named(quantize, names, add, dot):
    quantize(program := sum_and_product(), ins_names=names)
    types = {x.name(): x.shape().type_string() for x in program.get_main_module()}
    assert (types["add"], types["dot"]) == (add, dot)
    assert program.get_output_shapes() == sum_and_product().get_output_shapes()


@pytest.mark.parametrize(("names", "message"), [(["dott"], "not 'dott'"), ("dot", "must be a list")])
def test_bad_names(names, message):
    with pytest.raises(nibble.Error, match=message):
        nibble.quantize_fp16(sum_and_product(), names)
