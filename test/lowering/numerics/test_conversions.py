"""Compiled conversions against the reference: every code, every tie and every boundary."""

import ml_dtypes
import numpy as np

from nibble.graph import ElementType, ops
from support.floats import in_f32_and_f64, on_every_kind_of_chip, run_beside_reference, with_neighbours

NARROW = [type for type in ElementType if type.is_float and type.size < 4]


def every_code(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=f"u{size}").view(dtype)


def boundaries(narrow, wide):
    """Each narrow number and each tie, the one at overflow too, with their neighbours; then extremes and noise."""
    with np.errstate(all="ignore"):
        numbers = every_code(narrow).astype(np.float64)
        numbers = np.unique(abs(numbers[np.isfinite(numbers)]))
        numbers = np.append(numbers, 2 * numbers[-1] - numbers[-2])
        info = np.finfo(wide)
        extremes = [info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
        x = np.concatenate([numbers, (numbers[:-1] + numbers[1:]) / 2, extremes]).astype(wide)
        faintest_nan = (np.array([np.inf], wide).view(f"u{x.itemsize}") + 1).view(wide)
        noise = np.frombuffer(np.random.default_rng(0).bytes(1024 * x.itemsize), wide)
        x = np.concatenate([with_neighbours(x), faintest_nan, noise])
    return np.concatenate([x, -x])


def assert_exact(target, cases):
    """Bit for bit, but that any NaN is as good as another."""
    for (_, x), (got, wanted) in zip(cases, run_beside_reference(target, cases), strict=True):
        bits = f"u{got.itemsize}"
        with np.errstate(invalid="ignore"):
            wrong = (got.view(bits) != wanted.view(bits)) & ~(np.isnan(got) & np.isnan(wanted))
        assert not wrong.any(), f"from {x.dtype}: {got[wrong]!r} should be {wanted[wrong]!r}"


@on_every_kind_of_chip
def test_every_code_widens_exactly(target):
    def unpack(codes):
        return ops.UnpackFp4(0)(ops.BitCast(ElementType.FP4X2)(codes)).convert(ElementType.F32)

    cases = [(ops.Convert(ElementType.F32), every_code(type.dtype)) for type in NARROW]
    assert_exact(target, [*cases, (unpack, np.arange(256, dtype=np.uint8))])


@in_f32_and_f64
@on_every_kind_of_chip
def test_narrowing_rounds_once_to_nearest_even(target, dtype):
    cases = [(ops.Convert(type), boundaries(type.dtype, dtype)) for type in NARROW]
    assert_exact(target, [*cases, (ops.PackFp4(0), boundaries(ml_dtypes.float4_e2m1fn, dtype))])
