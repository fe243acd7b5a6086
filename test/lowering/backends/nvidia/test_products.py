"""Sizes that reach each path of Hopper's own kernels."""

import json
from io import BytesIO
from zipfile import ZipFile

import numpy as np
import pytest

from nibble.graph import ElementType, Module, mx, ops, reference
from nibble.graph.value import literal
from nibble.plan.calling_convention import MlirFunction
from nibble.programs.runners import compile_graph
from nibble.targets import get_target
from nibble_runtime import saved
from nibble_runtime.session import Session
from support.running import (
    assert_close,
    assert_matches_reference,
    module_of,
    random_inputs,
    require_device,
    run,
    tensor,
)


def weights(type, *lens):
    return literal(np.random.default_rng(1).standard_normal(lens), ElementType.parse(type))


@pytest.mark.parametrize(("m", "n", "k"), [(8, 8, 8), (200, 328, 520), (2100, 2300, 200), (6144, 1024, 1024)])
def test_boxes_at_ragged_edges_and_over_several_rounds(m, n, k):
    product = ops.Dot()(tensor("a", "half", m, k), weights("half", k, n))
    assert_matches_reference("sm_90", ops.Relu()(product + weights("half", n)))


def test_boxes_that_run_across_k_or_have_batch_axes():
    a = tensor("a", "bf16", 2, 136, 3, 72).transpose((0, 2, 3, 1))
    b = tensor("b", "bf16", 2, 136, 3, 200).transpose((0, 2, 1, 3))
    assert_matches_reference("sm_90", ops.Dot()(a, b))


def test_boxes_of_int8():
    assert_matches_reference(
        "sm_90", ops.QuantDot()(tensor("a", "int8", 70, 400), tensor("b", "int8", 50, 400).transpose((1, 0)))
    )


@pytest.mark.parametrize(("batch", "channels", "filters", "stride"), [(2, 24, 40, 2), (40, 64, 256, 1)])
def test_patches_are_copied_in_chunks(batch, channels, filters, stride):
    image = tensor("x", "half", batch, 20, 21, channels).transpose((0, 3, 1, 2))
    convolution = ops.Convolution((1, 1), (stride, stride))(image, weights("half", filters, channels, 3, 3))
    assert_matches_reference("sm_90", convolution.transpose((0, 2, 3, 1)))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 6200, 2048), (13, 50, 1190), (40, 72, 96), (130, 256, 512)])
def test_mxfp4_weights_for_few_rows_and_for_many(m, n, k):
    packed = mx.fake_quantize(weights("bf16", k, n), 0)
    assert_matches_reference("sm_90", ops.Dot()(tensor("a", "bf16", m, k), packed) + weights("bf16", n))


def test_every_code_times_every_scale_is_exact():
    """Column j has the scale 2^(j - 127), and the rows pick out single weights. Past 2^125 a weight could overflow."""
    exponents = np.arange(256, dtype=np.uint8).repeat(2).reshape(256, 2)
    exponents[253:255] = 252
    codes = literal(np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (256, 4)), ElementType.FP4X2)
    scales = mx.repeat_blocks(literal(exponents.view(ElementType.E8M0.dtype)), 1, 64)
    widened = ops.DequantizeLinear()(ops.UnpackFp4(1)(codes), scales).convert(ElementType.BF16)
    module = module_of(ops.Dot()(tensor("a", "bf16", 16, 64), widened.transpose((1, 0))))
    rows = np.eye(16, 64, dtype=ElementType.BF16.dtype)
    [got], [want] = run(module, "sm_90", {"a": rows}), reference.run(module, [rows])
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("target", ["sm_90"])
@pytest.mark.parametrize(("kind", "version"), [(Module, 2), (MlirFunction, 1)])
def test_tensor_maps_reach_a_saved_kernel_by_value_and_by_pointer(target, kind, version):
    a, b = tensor("a", "half", 200, 128), tensor("b", "half", 128, 96)
    module = kind((a, b), (ops.Dot()(a, b),))
    content = saved.dumps(saved.SavedProgram((compile_graph(module, get_target(target), True).executable,)))
    assert json.loads(ZipFile(BytesIO(content)).read(saved.MANIFEST))["version"] == version
    [executable], inputs = saved.loads(content).executables, random_inputs(module)
    assert [launch.kernel.maps_by_value for launch in executable.launches] == [kind is Module]
    require_device(target)
    assert_close(*Session(executable).run(inputs), *reference.run(module, list(inputs.values())))
