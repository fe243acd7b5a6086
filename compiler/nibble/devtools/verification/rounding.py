"""The tight comparison of one kernel: how far may a correct kernel be from the reference, given the same inputs?

Arithmetic may be off in its last bits. Where such a result is then rounded coarsely, or compared, those bits can tip a
decision, and the output jumps. So the kernel's reference is evaluated twice more, with the operand of every decision
nudged one way and then the other, and only what those nudges move is excused.
"""

from collections.abc import Sequence

import numpy as np

from nibble.devtools.verification.comparison import (
    Verdict,
    beyond,
    describe,
    finite,
    numbers,
    rms_error,
    root_mean_square,
    special_mismatch,
)
from nibble.graph import Array, ElementType, Module, Value, ops, reference

TOLERANCES = {ElementType.F64: 1e-6, ElementType.F32: 1e-4, ElementType.F16: 2e-2, ElementType.BF16: 8e-2}
FP8_TOLERANCE = 0.25

NUDGE = 0.1
"""How far a decision's operand is nudged, as a share of the tolerance."""

_STEPS = (ops.PackFp4, ops.MxScale, ops.Floor, ops.Ceil, ops.Nearbyint, ops.Sign, ops.Mod, ops.Fmod)
_COMPARISONS = (ops.Equal, ops.Greater, ops.Less, ops.ArgExtreme)
_CONVERSIONS = (ops.Convert, ops.QuantizeLinear)
_SELECTIONS = (ops.Abs, ops.Neg, ops.Relu, ops.Max, ops.Min, ops.Clip, ops.Where, ops.ReduceMax, ops.ReduceMin)
_MOVES = (ops.Parameter, ops.Literal, ops.View, ops.Pad, ops.Concat, ops.Gather, ops.BitCast, ops.Unpack)
_EXACT = (*_STEPS, *_COMPARISONS, *_CONVERSIONS, *_SELECTIONS, *_MOVES, ops.DequantizeLinear)


def judge(kernel: Module, inputs: Sequence[Array], got: Array, want: Array) -> Verdict:
    """Compares the target's result `got` with the reference's, `want`, for a kernel of one output."""
    type = kernel.outputs[0].type
    actual, right = numbers(got, type), numbers(want, type)
    if np.array_equal(got, want):
        return Verdict(0.0)
    error, tolerance = rms_error(actual, right), tolerance_of(kernel)
    if problem := special_mismatch(actual, right):
        return Verdict(error, problem)
    allowed = tolerance * _magnitudes(right) if type.is_float else np.zeros(right.shape)
    wrong = beyond(allowed, actual, right) if type.is_float or type is ElementType.FP4X2 else got != want
    if wrong.any():
        nudged = [numbers(_nudged(kernel, inputs, sign * NUDGE * tolerance), type) for sign in (1, -1)]
        slack = np.abs(finite(nudged[0] - right)) + np.abs(finite(nudged[1] - right))
        wrong &= (slack == 0) | beyond(allowed + slack, actual, right)
        if _within_spread(wrong, finite(actual - right), slack):
            return Verdict(error)
    return Verdict(error, describe(wrong, actual, right, "are off"))


def tolerance_of(kernel: Module) -> float:
    """The relative tolerance, which is set by the narrowest type that the kernel computes in."""
    floats = [value for value in kernel.values if value.type.is_float]
    computed = [value.type for value in floats if value.type in TOLERANCES or _is_arithmetic(value)]
    return max((TOLERANCES.get(type, FP8_TOLERANCE) for type in computed), default=0.0)


def _within_spread(wrong: Array, difference: Array, slack: Array) -> bool:
    """Tipped decisions that feed one sum can cancel, so there the slack is a bound only on the whole."""
    return bool(slack[wrong].all()) and root_mean_square(difference) <= root_mean_square(slack)


def _magnitudes(x: Array) -> Array:
    """Each element's own magnitude plus the typical one. Huge elements, such as a mask's, are not typical."""
    own = np.abs(finite(x))
    present = own[own > 0]
    return own + (root_mean_square(present[present / 1000 <= np.median(present)]) if present.size else 0)


def _is_arithmetic(value: Value) -> bool:
    return value.type.is_float and not isinstance(value.op, _EXACT)


def _is_decision(value: Value) -> bool:
    if isinstance(value.op, _CONVERSIONS):
        return value.type not in TOLERANCES
    return isinstance(value.op, _STEPS + _COMPARISONS)


def _nudged(kernel: Module, inputs: Sequence[Array], share: float) -> Array:
    """The output when each inexact operand of a decision is moved by `share`. Each element has its own direction."""
    directions = np.random.default_rng(0)
    held = dict(zip(kernel.parameters, inputs, strict=True))
    inexact: set[Value] = set()

    def nudge(x: Array) -> Array:
        wide = x.astype(np.float64)
        return (wide + share * _magnitudes(wide) * directions.choice([-1, 1], x.shape)).astype(x.dtype)

    for value in kernel.values[len(kernel.parameters) :]:
        tipping = inexact if _is_decision(value) else set()
        held[value] = reference.apply(value, [nudge(held[x]) if x in tipping else held[x] for x in value.inputs])
        if _is_arithmetic(value) or (value.type in TOLERANCES and not inexact.isdisjoint(value.inputs)):
            inexact.add(value)
    return held[kernel.outputs[0]]
