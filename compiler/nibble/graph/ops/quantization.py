"""Linear quantisation, and the MXFP4 operators: blocks of 32 E2M1 numbers that share one E8M0 scale."""

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import Elementwise, check_computable, check_same_lens, precise, saturate
from nibble.graph.shape import Shape, ShapeError, braces
from nibble_runtime.element_type import Array, ElementType

MX_BLOCK = 32

FP4_MAX_EXPONENT = 2
"""The exponent of fp4's top binade. E2M1 reaches 6, so a block's largest magnitude is scaled into [4, 8)."""


def _e2m1() -> np.dtype:
    import ml_dtypes  # Slow to import, and a saved program runs without it.

    return np.dtype(ml_dtypes.float4_e2m1fn)


def _scaled_type(scale: Shape) -> ElementType:
    """The type in which a scale is applied."""
    if not scale.type.is_float:
        raise ShapeError(f"a scale must be a float, not {scale.type}")
    return ElementType.F32 if scale.type is ElementType.E8M0 else scale.type


class QuantizeLinear(Elementwise, name="quantizelinear"):
    """`x / scale + zero_point`, held within the result's finite range. For integers the quotient is rounded first."""

    out_type: ElementType | None = None

    def shape(self, x: Shape, scale: Shape, zero_point: Shape | None = None) -> Shape:
        check_same_lens(x, scale, zero_point or x)
        if x.type is not _scaled_type(scale):
            raise ShapeError(f"{x.type} cannot be divided by a scale of {scale.type}")
        check_computable(result := x.standard(zero_point.type if zero_point else self.out_type or ElementType.U8))
        return result

    def evaluate(self, *inputs: Array) -> Array:
        x, scale, *zero_point = inputs
        result = ElementType.of(*zero_point) if zero_point else self.out_type or ElementType.U8
        quotient = precise((precise(x) / precise(scale)).astype(x.dtype))
        quotient = quotient if result.is_float else np.rint(quotient)
        shifted = quotient + precise(*zero_point) if zero_point else quotient
        return np.clip(shifted, *result.limits) if result.is_float else saturate(shifted, result)


class DequantizeLinear(Elementwise, name="dequantizelinear"):
    """`(x - zero_point) * scale`, in the type of the scale; an E8M0 scale gives f32."""

    def shape(self, x: Shape, scale: Shape, zero_point: Shape | None = None) -> Shape:
        check_same_lens(x, scale)
        return self.common(x, zero_point or x).standard(_scaled_type(scale))

    def evaluate(self, *inputs: Array) -> Array:
        x, scale, *zero_point = (array.astype(np.float64) for array in inputs)
        return (x - zero_point[0] if zero_point else x) * scale


class MxScale(Elementwise, name="mx_scale", takes=float):
    """The E8M0 scale of a block whose largest magnitude is the input. Infinity and NaN give NaN. Ours."""

    def shape(self, largest: Shape) -> Shape:
        return self.common(largest).standard(ElementType.E8M0)

    def evaluate(self, *inputs: Array) -> Array:
        exponent = inputs[0].astype(np.float32).view(np.int32) >> 23 & 0xFF
        scale = np.where(exponent == 0xFF, exponent, np.maximum(exponent - FP4_MAX_EXPONENT, 0))
        return scale.astype(np.uint8).view(ElementType.E8M0.dtype)


class PackFp4(Op, name="pack_fp4"):
    """Rounds to E2M1, ties to even and saturating, and puts neighbours along `axis` in one byte. NaN gives 0."""

    axis: int = -1

    def shape(self, x: Shape) -> Shape:
        check_computable(x)
        if x.lens[self.axis] % 2:
            raise ShapeError(f"axis {self.axis} of {braces(x.lens)} must have an even length")
        return x.with_length(self.axis, x.lens[self.axis] // 2).standard(ElementType.FP4X2)

    def evaluate(self, x: Array) -> Array:
        finite = np.clip(np.nan_to_num(x.astype(np.float32), nan=0), -6, 6)
        codes = np.moveaxis(finite.astype(_e2m1()).view(np.uint8), self.axis, -1)
        return np.moveaxis(codes[..., 0::2] | codes[..., 1::2] << 4, -1, self.axis)


class Mxfp4Half(Op):
    """One of the two results of quantising f32 to MXFP4, in blocks of 32 along the last axis. Ours."""

    def twin(self) -> Op:
        return Mxfp4Scales() if isinstance(self, Mxfp4Elements) else Mxfp4Elements()


def _blocks(x: Shape) -> int:
    """The number of MX blocks along the last axis."""
    if x.type is not ElementType.F32 or not x.rank or x.lens[-1] % MX_BLOCK:
        raise ShapeError(f"takes {ElementType.F32} whose last length is a multiple of {MX_BLOCK}, not {x}")
    return x.lens[-1] // MX_BLOCK


class Mxfp4Scales(Mxfp4Half, name="mxfp4_scales"):
    """The E8M0 scale of each block."""

    def shape(self, x: Shape) -> Shape:
        return Shape(ElementType.E8M0, (*x.lens[:-1], _blocks(x)))

    def evaluate(self, x: Array) -> Array:
        return MxScale().evaluate(np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // MX_BLOCK, MX_BLOCK).max(-1))


class Mxfp4Elements(Mxfp4Half, name="mxfp4_elements"):
    """Each number divided by its block's scale and rounded to E2M1, two to a byte."""

    def shape(self, x: Shape) -> Shape:
        return Shape(ElementType.FP4X2, (*x.lens[:-1], _blocks(x) * MX_BLOCK // 2))

    def evaluate(self, x: Array) -> Array:
        return PackFp4(x.ndim - 1).evaluate(x / Mxfp4Scales().evaluate(x).astype(np.float32).repeat(MX_BLOCK, -1))


class PackMxfp4(Op, name="pack_mxfp4"):
    """The bytes of `mxfp4_elements`, then those of `mxfp4_scales`. No pass makes it, but stored programs hold it."""

    def shape(self, x: Shape) -> Shape:
        return Shape(ElementType.U8, (Mxfp4Elements().shape(x).elements + Mxfp4Scales().shape(x).elements,))

    def evaluate(self, x: Array) -> Array:
        return np.concatenate([half.evaluate(x).view(np.uint8).ravel() for half in (Mxfp4Elements(), Mxfp4Scales())])


class Unpack(Op):
    """The two numbers in each byte, low nibble first, which doubles `axis`."""

    axis: int = -1


class UnpackUint4(Unpack, name="unpack_uint4"):
    """The nibbles of each uint8, as integers from 0 to 15. Ours."""

    def shape(self, x: Shape) -> Shape:
        if x.type is not ElementType.U8:
            raise ShapeError(f"takes {ElementType.U8}, not {x.type}")
        return x.with_length(self.axis, x.lens[self.axis] * 2).standard()

    def evaluate(self, x: Array) -> Array:
        return np.stack([x & 0xF, x >> 4], self.axis + 1).reshape(self.shape(Shape(ElementType.U8, x.shape)).lens)


class UnpackFp4(Unpack, name="unpack_fp4"):
    """The numbers in each byte, low nibble first, as fp8, which holds them all exactly."""

    def shape(self, x: Shape) -> Shape:
        if x.type is not ElementType.FP4X2:
            raise ShapeError(f"takes {ElementType.FP4X2}, not {x.type}")
        return x.with_length(self.axis, x.lens[self.axis] * 2).standard(ElementType.E4M3FN)

    def evaluate(self, x: Array) -> Array:
        numbers = np.arange(16, dtype=np.uint8).view(_e2m1()).astype(np.float32)
        codes = np.stack([x & 0xF, x >> 4], self.axis + 1)
        lens = self.shape(Shape(ElementType.FP4X2, x.shape)).lens
        return numbers.astype(ElementType.E4M3FN.dtype)[codes].reshape(lens)
