"""Binary floating-point formats, as data."""

from dataclasses import dataclass
from enum import Enum, auto


class Specials(Enum):
    """Which codes are not finite numbers."""

    IEEE = auto()  # The largest exponent holds the infinities and the NaNs.
    NAN_ON_TOP = auto()  # The largest magnitude is NaN.
    NAN_FOR_NEGATIVE_ZERO = auto()
    NONE = auto()


@dataclass(frozen=True)
class Format:
    """From the top: a sign bit, the exponent, the mantissa. The exponent 0 marks the subnormals."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def integer(self) -> str:
        """The type that carries the bits."""
        return f"i{max(self.bits, 8)}"

    @property
    def precision(self) -> int:
        """Significant bits, with the implicit one."""
        return self.mantissa_bits + 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def sign_mask(self) -> int:
        return 1 << self.bits - 1

    @property
    def mantissa_mask(self) -> int:
        return (1 << self.mantissa_bits) - 1

    @property
    def exponent_mask(self) -> int:
        return self.sign_mask - 1 - self.mantissa_mask

    @property
    def overflow_code(self) -> int:
        """What too large a magnitude becomes: infinity, failing that NaN, failing that the largest number."""
        if self.specials is Specials.IEEE:
            return self.exponent_mask
        return self.sign_mask if self.specials is Specials.NAN_FOR_NEGATIVE_ZERO else self.sign_mask - 1

    @property
    def nan_code(self) -> int:
        """The usual NaN, in a format that has one."""
        if self.specials is Specials.IEEE:
            return self.exponent_mask | 1 << self.mantissa_bits - 1
        return self.overflow_code


FORMATS = {
    "f64": Format(11, 52, bias=1023),
    "f32": Format(8, 23, bias=127),
    "f16": Format(5, 10, bias=15),
    "bf16": Format(8, 7, bias=127),
    "f8E5M2": Format(5, 2, bias=15),
    "f8E5M2FNUZ": Format(5, 2, bias=16, specials=Specials.NAN_FOR_NEGATIVE_ZERO),
    "f8E4M3FN": Format(4, 3, bias=7, specials=Specials.NAN_ON_TOP),
    "f8E4M3FNUZ": Format(4, 3, bias=8, specials=Specials.NAN_FOR_NEGATIVE_ZERO),
    "f4E2M1FN": Format(2, 1, bias=1, specials=Specials.NONE),
}
"""By MLIR's spelling. f8E8M0FNU is not of this family: it has no sign, no mantissa and no zero."""

F32, F16 = FORMATS["f32"], FORMATS["f16"]
