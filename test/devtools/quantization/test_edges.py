"""Packing and scales against `ml_dtypes`, on every tie, zero, subnormal, saturation and NaN, on every target."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nibble.frontends.onnx.model import load
from nibble.graph import ElementType, mx, ops, reference
from support import running
from support.microscaling import E4M3, E5M2, E8M0, FP4, rounded, scales_of, to_element
from support.running import module_of, tensor

pytestmark = pytest.mark.parametrize("target", ["ref", *running.TARGETS])

ELEMENTS = {FP4: ElementType.FP4X2, E4M3: ElementType.E4M3FN, E5M2: ElementType.E5M2}
F32 = np.finfo(np.float32)


def run(target, x, build):
    return run_module(target, module_of(*build(tensor("x", "float", *x.shape))), x)


def run_module(target, module, x):
    return reference.run(module, [x]) if target == "ref" else running.run(module, target, {"x": x})


def with_neighbours(x):
    """Each number, and the f32 on either side of it, with both signs."""
    x = np.asarray(x, np.float32)
    magnitudes = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, F32.max)])
    return np.concatenate([magnitudes, -magnitudes])


def landmarks(element):
    """Every value of the type, every tie between two, and the tie with the value that would come next."""
    values = np.arange(2 ** (ml_dtypes.finfo(element).bits - 1), dtype=np.uint8).view(element).astype(np.float32)
    values = values[np.isfinite(values)]
    ties = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    return with_neighbours([*values, *ties])


def edge_blocks(element):
    top = 2.0 ** (ml_dtypes.finfo(element).maxexp - 1)
    marks = landmarks(element)
    marks = np.resize(marks[np.abs(marks) < 2 * top], (-(-len(marks) // 31), 31))
    pinned = np.insert(marks, 7, top, axis=1)  # These blocks have the scale 1.
    rescaled = [np.ldexp(pinned, exponent) for exponent in (-140, -127, -126, 0, 127 - int(np.log2(top)))]
    binades = with_neighbours(np.exp2(np.arange(-149.0, 128)))[:, None] * np.linspace(-1, 1, 32, dtype=np.float32)
    plain = np.full((5, 32), [[0], [-0.0], [F32.max], [F32.smallest_subnormal], [F32.tiny]], np.float32)
    return np.concatenate([*rescaled, binades[: len(binades) // 2], plain])


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{want.itemsize}"), strict=True)


def test_packing(target):
    x = np.append(landmarks(FP4), with_neighbours([F32.smallest_subnormal, F32.tiny, 8, 1e30, F32.max]))
    x = np.append(x, np.array([np.inf, -np.inf, np.nan, -np.nan], np.float32))
    x = np.stack([x, np.roll(x, 1)])  # Each number is tried in both nibbles.
    codes = np.where(np.isnan(x), np.uint8(0), x.astype(FP4).view(np.uint8))
    [packed] = run(target, x, lambda x: [ops.PackFp4(1)(x)])
    assert_same_bits(packed, codes[:, 0::2] | codes[:, 1::2] << 4)


@pytest.mark.parametrize("element", ELEMENTS)
def test_scales_and_values(target, element):
    finite = edge_blocks(element)
    spoilt = np.tile(to_element(np.linspace(-9, 9, 32), element).astype(np.float32), (4, 1))
    spoilt[range(4), [0, 13, 16, 31]] = np.nan, np.inf, -np.inf, -np.nan
    x, type = np.concatenate([finite, spoilt]), ELEMENTS[element]

    def build(x):
        return mx.block_scales(x, 1, type), mx.fake_quantize(x, 1, type), mx.fake_quantize_finite(x, 1, type)

    scales, in_a_product, alone = run(target, x, build)
    assert_same_bits(scales, scales_of(x, 1, element).astype(E8M0))
    for values in (in_a_product, alone):
        assert_same_bits(values[: len(finite)], rounded(finite, 1, element))
    assert np.isnan(in_a_product[len(finite) :]).all()
    others = rounded(np.nan_to_num(spoilt, posinf=0, neginf=0), 1, element)
    np.testing.assert_array_equal(alone[len(finite) :], np.where(np.isfinite(spoilt), others, spoilt))


def test_quark_s_own_results(target):
    case = Path(__file__).parents[2] / "Inputs" / "quark" / "edge"
    [y] = run_module(target, load(case / "model.onnx").module(), np.load(case / "input_0.npy"))
    np.testing.assert_array_equal(y, np.load(case / "output_0.npy"), strict=True)
