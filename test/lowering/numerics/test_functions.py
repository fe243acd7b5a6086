"""Compiled elementary functions against the reference."""

from fractions import Fraction

import numpy as np

from nibble.graph import ops
from nibble.lowering.emit.numerics.decimals import PI
from support.floats import in_f32_and_f64, on_every_kind_of_chip, run_beside_reference, with_neighbours

ULPS = {
    **dict.fromkeys([ops.Abs, ops.Floor, ops.Ceil, ops.Nearbyint, ops.Sqrt, ops.Fmod], 0),
    **dict.fromkeys([ops.Rsqrt, ops.Exp, ops.Log, ops.Log2], 1),
    **dict.fromkeys([ops.Pow, ops.Erf, ops.Sinh, ops.Cosh, ops.Sin, ops.Cos, ops.Asin, ops.Acos, ops.Atan], 2),
    **dict.fromkeys([ops.Tanh, ops.Asinh, ops.Acosh, ops.Atanh], 3),
    ops.Tan: 4,
}
SAMPLES = 1024

WORST_ANGLE = {np.float32: 16367173 * 2**72, np.float64: 6381956970095103 * 2**797}
"""Each is so near an odd multiple of π/2 that reducing it cancels more bits than the type has."""


def special_values(dtype):
    info = np.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, 1 - info.epsneg, 1 + info.eps, 2 / info.eps - 1, info.max]
    positive = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, np.inf, np.nan, *limits], dtype)
    return np.concatenate([positive, -positive])


def any_numbers(random, dtype):
    """Every binade is as likely as any other."""
    x = np.frombuffer(random.bytes(SAMPLES * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(x), dtype(0), x)


def arguments(random, dtype):
    info = np.finfo(dtype)
    thresholds = np.array([np.log(info.max), np.log(info.max) + np.log(2), np.log(info.smallest_subnormal)], dtype)
    groups = [
        special_values(dtype),
        with_neighbours(thresholds),
        with_neighbours((np.arange(-40, 40) * np.pi / 4).astype(dtype)),
        any_numbers(random, dtype),
        random.uniform(-1, 1, SAMPLES),
        random.uniform(-7, 7, SAMPLES),
        random.uniform(-1.2, 1.2, SAMPLES) * np.log(info.max),
        1 + random.normal(size=SAMPLES) * 2.0 ** -random.integers(info.nmant, size=SAMPLES),
    ]
    return np.concatenate(groups).astype(dtype)


def pairs(random, dtype):
    """Special with special; then any number with any, with a subnormal, a whole number and a moderate exponent."""
    special, x = special_values(dtype), arguments(random, dtype)[::3]
    groups = [
        (np.repeat(special, len(special)), np.tile(special, len(special))),
        (any_numbers(random, dtype), any_numbers(random, dtype)),
        (x, random.integers(1, 2**20, len(x)) * float(np.finfo(dtype).smallest_subnormal)),
        (x, random.integers(-20, 20, len(x))),
        (abs(x), random.uniform(-1.1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))),
    ]
    return np.concatenate(groups, axis=1).astype(dtype)


def within(ulps, got, wanted):
    """A zero, an infinity and a NaN must be matched exactly, and so must every sign."""
    steps = np.abs(np.abs(got).view(f"i{got.itemsize}") - np.abs(wanted).view(f"i{got.itemsize}"))
    allowed = np.where(np.isfinite(wanted) & (wanted != 0), ulps, 0)
    return np.where(np.isnan(wanted), np.isnan(got), (steps <= allowed) & (np.signbit(got) == np.signbit(wanted)))


@in_f32_and_f64
@on_every_kind_of_chip
def test_every_function_is_within_its_bound(target, dtype):
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        one, two = [arguments(random, dtype)], pairs(random, dtype)
    cases = [(op(), *(two if op in (ops.Pow, ops.Fmod) else one)) for op in ULPS]
    faults = {}
    for (op, *operands), (got, wanted) in zip(cases, run_beside_reference(target, cases), strict=True):
        if (wrong := ~within(ULPS[type(op)], got, wanted)).any():
            faults[op.name] = np.stack([*operands, got, wanted], 1)[wrong][:5].tolist()
    assert not faults, f"operands, result and reference: {faults}"


@in_f32_and_f64
@on_every_kind_of_chip
def test_mx_scales_are_exact_at_and_beside_every_power_of_two(target, dtype):
    def scale(largest):
        return ops.Pow()(largest.filled(2), ops.Floor()(ops.Log2()(largest)))

    info = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
    # In f32, the logarithm of a number up to 44 steps under a power of two may round up to a whole one.
    steps = np.arange(-48, 2, dtype=np.int32) if dtype is np.float32 else np.array([-400, -45, -3, -1, 0, 1])
    x = np.maximum(powers.view(steps.dtype)[:, None] + steps, 1).view(dtype).ravel()
    [(got, wanted)] = run_beside_reference(target, [(scale, x)])
    np.testing.assert_array_equal(got, wanted)


@in_f32_and_f64
@on_every_kind_of_chip
def test_the_cosine_of_the_worst_angle_keeps_its_digits(target, dtype):
    """The C library behind the reference may not, so the answer comes from exact arithmetic."""
    angle, pi = WORST_ANGLE[dtype], Fraction(PI)
    half_turns, past = divmod(angle, pi)
    wanted = np.array([float((-1) ** half_turns * (pi / 2 - past))], dtype)
    [(got, _)] = run_beside_reference(target, [(ops.Cos(), np.array([float(angle)], dtype))])
    assert within(1, got, wanted).all(), f"{got} should be {wanted}"
