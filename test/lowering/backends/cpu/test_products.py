"""The CPU's own kernels, for each vector width."""

import numpy as np
import pytest

from nibble.compilation import stages
from nibble.compilation.compiler import compile_module
from nibble.graph import ElementType, mx, ops, reference
from nibble.graph.value import literal
from nibble.targets import get_target
from nibble_runtime import processor
from nibble_runtime.session import Session
from support.running import assert_close, module_of, random_inputs, tensor

V2, V3, V4 = (f"cpu:x86-64-v{level}" for level in (2, 3, 4))


def packed_weights(n, k, constant=True):
    """Every code, and scales over a wide range. One column has a NaN for a scale."""
    rng = np.random.default_rng(n)
    exponents = rng.integers(120, 135, (n, k // 32), np.uint8)
    exponents[n // 2, -1] = 255
    codes = literal(rng.integers(256, size=(n, k // 2), dtype=np.uint8), ElementType.FP4X2)
    scales = mx.repeat_blocks(literal(exponents.view(ElementType.E8M0.dtype)), 1, k)
    elements = ops.UnpackFp4(1)(codes if constant else tensor("w", "fp4x2", *codes.lens))
    return ops.DequantizeLinear()(elements, scales).transpose((1, 0))


def assert_right(target, result):
    module, target = module_of(result), get_target(target)
    executable, inputs = compile_module(module, target), random_inputs(module)
    if not processor.features().issuperset(target.needs):
        pytest.skip(f"compiled, but this processor cannot run {target}")
    assert_close(*Session(executable).run(inputs), *reference.run(module, list(inputs.values())))


@pytest.mark.parametrize("target", [V2, V3, V4])
def test_a_few_rows_times_mxfp4_weights(target):
    assert_right(target, ops.Relu()(ops.Dot()(tensor("x", "float", 5, 96), packed_weights(75, 96))))


@pytest.mark.parametrize(("type", "k", "constant"), [("bf16", 8192 + 64, True), ("float", 64, False)])
def test_mxfp4_weights_in_several_slabs_or_as_an_input(type, k, constant):
    x = tensor("x", type, 1, k)
    assert_right(V3, ops.Dot()(x, packed_weights(40, k, constant).convert(x.type)))


@pytest.mark.parametrize("target", [V3, V4])
@pytest.mark.parametrize(("channels", "window", "dilation"), [(3, 7, 1), (72, 3, 1), (9, 3, 2)])
def test_patches_are_read_in_place(target, channels, window, dilation):
    filters = literal(np.random.default_rng(0).standard_normal((20, channels, window, window), np.float32))
    result = ops.Convolution((1, 1), (2, 1), (dilation,) * 2)(tensor("x", "float", 2, channels, 9, 10), filters)
    assert 'load = "staged"' not in stages.emit(module_of(result), get_target(target), "kernel")
    assert_right(target, result)


def test_the_tricks_reach_the_machine_code():
    weights = literal(np.ones((768, 96), np.float32))
    tall = ops.Dot()(tensor("x", "float", 64, 768), weights)
    skinny = ops.Dot()(tensor("x", "float", 1, 64), packed_weights(32, 64))
    assert "prefetcht1" in stages.emit(module_of(tall), get_target(V3), "asm")
    assert "vpshufb" in stages.emit(module_of(skinny), get_target(V3), "asm")


def test_windows_of_few_channels_are_read_in_place():
    filters = literal(np.random.default_rng(0).standard_normal((64, 3, 7, 7), np.float32))
    result = ops.Convolution((3, 3), (2, 2))(tensor("x", "float", 1, 3, 18, 20), filters)
    assert '"staged"' not in stages.emit(module_of(result), get_target(V4), "kernel")
    assert_right(V4, result)
