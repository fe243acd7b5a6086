"""Compares a result with the one that is right."""

from dataclasses import dataclass

import numpy as np

from nibble.graph import Array, ElementType, Module, Value, ops
from nibble.graph.shape import braces
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite


@dataclass(frozen=True)
class Tolerance:
    """The end-to-end tolerances, after MIGraphX's. `atol` and `rtol` count only if `elementwise`."""

    rms: float
    atol: float
    rtol: float
    reason: str
    elementwise: bool = False

    @staticmethod
    def of(module: Module) -> "Tolerance":
        values = rewrite(module, inline_kernel).values
        types = {value.type for value in values}
        if ElementType.FP4X2 in types:
            return Tolerance(0.8, 0.4, 0.4, "the program holds fp4x2")
        if not types.isdisjoint({ElementType.F16, ElementType.BF16}):
            return Tolerance(0.08, 0.04, 0.04, "the program holds 16-bit floats")
        if any(map(_rounds_to_a_byte, values)):
            return Tolerance(0.08, 0.04, 0.04, "the program quantises to 8 bits")
        return Tolerance(0.001, 0.001, 0.001, "the default")

    def __str__(self) -> str:
        unused = "" if self.elementwise else "; atol and rtol count only if one is given"
        return f"rms_tol {self.rms:g}, atol {self.atol:g}, rtol {self.rtol:g} ({self.reason}{unused})"


@dataclass(frozen=True)
class Verdict:
    error: float
    """The root mean square of the differences, over the largest magnitude on either side."""
    problem: str | None = None


def _rounds_to_a_byte(value: Value) -> bool:
    converts = isinstance(value.op, ops.QuantizeLinear | ops.Convert) and value.inputs[0].type.is_float
    return converts and value.type.size == 1 and value.type is not ElementType.BOOL


def numbers(array: Array, type: ElementType) -> Array:
    """The elements in f64. The two numbers of an fp4x2 byte lie along a new last axis."""
    if type is ElementType.FP4X2:
        array = ops.UnpackFp4(array.ndim).evaluate(array[..., None])
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def root_mean_square(x: Array) -> float:
    largest = np.abs(x).max(initial=0)  # Dividing by this keeps the squares finite.
    return float(largest * np.sqrt(np.mean(np.square(x / largest)))) if 0 < largest < np.inf else float(largest)


def finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


def rms_error(got: Array, want: Array) -> float:
    got, want = finite(got), finite(want)
    largest = max(np.abs(got).max(initial=0), np.abs(want).max(initial=0))
    return root_mean_square(got / largest - want / largest) if largest else 0.0


def beyond(allowed: Array, got: Array, want: Array) -> Array:
    """Where the two differ by more than is allowed. NaN and infinities match only themselves."""
    with np.errstate(all="ignore"):
        return ~((got == want) | (np.isnan(got) & np.isnan(want)) | (np.abs(got - want) <= finite(allowed)))


def describe(wrong: Array, got: Array, want: Array, how: str) -> str | None:
    if not wrong.any():
        return None
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    found = f"{got[first]:.7g} where {want[first]:.7g} is right"
    return f"{wrong.sum()} of {wrong.size} elements {how}, first at {braces(first)}: {found}"


def special_mismatch(got: Array, want: Array) -> str | None:
    special = ~np.isfinite(got) | ~np.isfinite(want)
    return describe(special & beyond(np.zeros(()), got, want), got, want, "are NaN or infinite on one side")


def compare(got: Array, want: Array, tolerance: Tolerance) -> Verdict:
    """The end-to-end comparison, of arrays from `numbers`."""
    if got.shape != want.shape:
        return Verdict(np.inf, f"the lengths are {braces(got.shape)} where {braces(want.shape)} is right")
    error = rms_error(got, want)
    if problem := special_mismatch(got, want):
        return Verdict(error, problem)
    if error > tolerance.rms:
        return Verdict(error, f"the rms error {error:.3g} is over {tolerance.rms:g}")
    if 0 < root_mean_square(finite(want)) <= root_mean_square(finite(got) - finite(want)):
        return Verdict(error, "it is no closer to the reference than zeros are")
    if not tolerance.elementwise:
        return Verdict(error)
    wrong = beyond(tolerance.atol + tolerance.rtol * np.abs(finite(want)), got, want)
    return Verdict(error, describe(wrong, got, want, "are outside atol and rtol"))
