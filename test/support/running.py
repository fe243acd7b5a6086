"""Compiles graphs, runs them, and compares them with the reference."""

import numpy as np
import pytest

from nibble.compilation.compiler import compile_module
from nibble.graph import ElementType, Module, Shape, ops, reference
from nibble.graph.module import in_order
from nibble.graph.value import parameter
from nibble.targets import default_target, get_target
from nibble_runtime.devices import installed_gpu
from nibble_runtime.session import Session

TARGETS = list(dict.fromkeys(["cpu", "gfx950", "sm_90", default_target().name]))

on_every_target = pytest.mark.parametrize("target", TARGETS)

# Relative to the largest value. Sums may be reordered; a 16-bit result may then round the other way.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def tensor(name, type, *lens):
    return parameter(name, Shape(ElementType.parse(type), lens))


def module_of(*outputs):
    return Module(tuple(value for value in in_order(outputs) if isinstance(value.op, ops.Parameter)), outputs)


def random_array(rng, type, lens):
    if type.is_float:
        return rng.standard_normal(lens).astype(type.dtype)
    low, high = (0, 255) if type is ElementType.FP4X2 else type.limits
    return rng.integers(max(low, -100), min(high, 255), lens, endpoint=True).astype(type.dtype)


def random_inputs(module, **given):
    rng = np.random.default_rng(0)
    return {name: random_array(rng, x.type, x.lens) for name, x in module.named_parameters.items()} | given


def require_device(target):
    """To be called after compiling, so that a machine without the GPU still tests that much."""
    if target == "sm_90" and installed_gpu() != target:
        pytest.skip("compiled, but there is no sm_90 GPU to run on")


def run(module, target, inputs):
    executable = compile_module(module, get_target(target))
    require_device(target)
    return Session(executable).run(inputs)


def assert_close(got, want, tolerance=None):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    tolerance = TOLERANCE.get(want.dtype.name, 0) if tolerance is None else tolerance
    if want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want)
    else:
        got, want = got.astype(np.float64), want.astype(np.float64)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * largest)


def assert_matches_reference(target, *outputs, tolerance=None, **given):
    """Inputs that are not given are random."""
    module = module_of(*outputs)
    inputs = random_inputs(module, **given)
    wanted = reference.run(module, list(inputs.values()))
    for got, want in zip(run(module, target, inputs), wanted, strict=True):
        assert_close(got, want, tolerance)
