"""`kernel.store_mxfp4`: quantises what a map or a row has computed, and stores its elements and its scales.

A thread has eight neighbours, which make one word, and four neighbouring threads have a block.
"""

from functools import partial, reduce

from mlir import ir
from mlir.dialects import arith, rocdl

from nibble.graph.index import Index
from nibble.graph.ops import FP4_MAX_EXPONENT, MX_BLOCK
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import Frame, lane, lanes_of
from nibble.lowering.emit.numerics.formats import F32
from nibble.lowering.emit.ssa import Val, binary, constant, from_lanes, maximum, select, type_of
from nibble.lowering.kernel.forms import MX_LANES
from nibble.targets import Gpu
from nibble.targets.description import AmdGpu
from nibble_runtime.errors import Error

_NAN = 0xFF


def store_mxfp4(frame: Frame, numbers: Val, buffer: ir.Value, position: Index) -> None:
    """`position` counts numbers. The buffer holds 16 bytes of pairs for each block, and after those a byte for each."""
    first, threads = position - lane(MX_LANES), MX_BLOCK // MX_LANES
    if not isinstance(frame.target, Gpu) or numbers.element != "f32" or lanes_of(first) > 1 or first.divisor % MX_LANES:
        raise Error(f"needs a GPU, each of whose threads has {MX_LANES} neighbours of f32")
    numbers = numbers.splat(MX_LANES)
    magnitudes, larger = abs(numbers).bitcast("i32"), partial(binary, arith.maxui)  # As bits, NaN is the largest.
    largest = frame.combine_across(reduce(larger, (magnitudes[i] for i in range(MX_LANES))), threads, larger)
    exponent = largest >> F32.mantissa_bits
    scale = maximum(exponent - FP4_MAX_EXPONENT, 0)
    in_hardware = isinstance(frame.target, AmdGpu) and frame.target.converts_fp4
    word = _convert(numbers, scale) if in_hardware else _divide_and_round(frame.target, numbers, scale)
    is_nan, blocks = exponent.equals(_NAN), buffer.type.shape[0] // (MX_BLOCK // 2 + 1)
    frame.store(select(is_nan, 0, word).bitcast("i8"), buffer, first // 2 + lane(MX_LANES // 2))
    for _ in frame.when_below((first % MX_BLOCK, 1)):
        frame.store(select(is_nan, _NAN, scale).cast("i8"), buffer, first // MX_BLOCK + blocks * MX_BLOCK // 2)


def _convert(numbers: Val, scale: Val) -> Val:
    """Each instruction divides two numbers by the scale, which it reads from an exponent, and fills one byte."""
    word, divisor = constant(0, "i32").ir, (scale << F32.mantissa_bits).bitcast("f32").ir
    for byte in range(MX_LANES // 2):
        pair = numbers[2 * byte].ir, numbers[2 * byte + 1].ir
        word = rocdl.cvt_scalef32_pk_fp4_f32(type_of("i32"), word, *pair, divisor, byte)
    return Val(word)


def _divide_and_round(target: Gpu, numbers: Val, scale: Val) -> Val:
    reciprocal = (2 * F32.bias - scale << F32.mantissa_bits).bitcast("f32")
    codes = numerics.narrow(numbers * reciprocal, "f4E2M1FN", target)
    return from_lanes([codes[i] | codes[i + 1] << 4 for i in range(0, MX_LANES, 2)]).bitcast("i32")[0]
