"""`kernel.store_mxfp4`: quantises what a map or a row has computed, and stores its elements and its scales.

A GPU thread has eight neighbours, which make one word, and four neighbouring threads have a block. A core has a block.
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
from nibble.lowering.kernel.forms import mx_lanes
from nibble.targets import Machine
from nibble.targets.description import AmdGpu
from nibble_runtime.errors import Error

_NAN = 0xFF


def store_mxfp4(
    frame: Frame, numbers: Val, elements: ir.Value, position: Index, scales: ir.Value, block: Index
) -> None:
    """Stores the nibbles of `numbers` from the flat `position` on, and their block's scale at the offset `block`."""
    lanes = mx_lanes(frame.target)
    first, threads = position - lane(lanes), MX_BLOCK // lanes
    if numbers.element != "f32" or lanes_of(first) > 1 or first.divisor % lanes:
        raise Error(f"needs {lanes} lanes of f32 on {frame.target}, which are neighbours")
    numbers = numbers.splat(lanes)
    magnitudes, larger = abs(numbers).bitcast("i32"), partial(binary, arith.maxui)  # As bits, NaN is the largest.
    largest = reduce(larger, (magnitudes[i] for i in range(lanes)))
    exponent = (frame.combine_across(largest, threads, larger) if threads > 1 else largest) >> F32.mantissa_bits
    scale = maximum(exponent - FP4_MAX_EXPONENT, 0)
    in_hardware = isinstance(frame.target, AmdGpu) and frame.target.converts_fp4
    words = _convert(numbers, scale) if in_hardware else _divide_and_round(frame.target, numbers, scale)
    is_nan = exponent.equals(_NAN)
    frame.store(select(is_nan, 0, words).bitcast("i8"), elements, first // 2 + lane(lanes // 2))
    for _ in frame.when_below((first % MX_BLOCK, 1)):
        block = block.substitute(dict.fromkeys(lane(lanes).variables, Index()))
        frame.store(select(is_nan, _NAN, scale).cast("i8"), scales, block)


def _convert(numbers: Val, scale: Val) -> Val:
    """Each instruction divides two numbers by the scale, which it reads from an exponent, and fills one byte."""
    word, divisor = constant(0, "i32").ir, (scale << F32.mantissa_bits).bitcast("f32").ir
    for byte in range(4):
        pair = numbers[2 * byte].ir, numbers[2 * byte + 1].ir
        word = rocdl.cvt_scalef32_pk_fp4_f32(type_of("i32"), word, *pair, divisor, byte)
    return Val(word)


def _divide_and_round(target: Machine, numbers: Val, scale: Val) -> Val:
    reciprocal = (2 * F32.bias - scale << F32.mantissa_bits).bitcast("f32")
    codes = numerics.narrow(numbers * reciprocal, "f4E2M1FN", target)
    words = from_lanes([codes[i] | codes[i + 1] << 4 for i in range(0, mx_lanes(target), 2)]).bitcast("i32")
    return words if words.lanes and words.lanes > 1 else words[0]
