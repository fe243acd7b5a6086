"""Lowers `kernel.store_mxfp4`, which quantises what a map or a row has computed into elements and scales.

A thread holds `Frame.mx_lanes` neighbouring numbers. If that is less than a block, neighbouring threads share one.
"""

from functools import partial, reduce

from mlir import ir
from mlir.dialects import arith

from nibble.graph.index import Index
from nibble.graph.ops import FP4_MAX_EXPONENT, MX_BLOCK
from nibble.lowering.emit import numerics
from nibble.lowering.emit.frame import Frame, lane, lanes_of
from nibble.lowering.emit.numerics.formats import F32
from nibble.lowering.emit.ssa import Val, binary, from_lanes, maximum, select
from nibble_runtime.errors import Error

_NAN = 0xFF


def store_mxfp4(
    frame: Frame, numbers: Val, elements: ir.Value, position: Index, scales: ir.Value, block: Index
) -> None:
    """Stores the nibbles of `numbers` from the flat `position` on, and their block's scale at the offset `block`."""
    lanes = frame.mx_lanes
    first, threads = position - lane(lanes), MX_BLOCK // lanes
    if numbers.element != "f32" or lanes_of(first) > 1 or first.divisor % lanes:
        raise Error(f"needs {lanes} lanes of f32 on {frame.target}, which are neighbours")
    numbers = numbers.splat(lanes)
    magnitudes, larger = abs(numbers).bitcast("i32"), partial(binary, arith.maxui)  # As bits, NaN is the largest.
    largest = reduce(larger, (magnitudes[i] for i in range(lanes)))
    exponent = frame.combine_across(largest, threads, larger) >> F32.mantissa_bits
    scale = maximum(exponent - FP4_MAX_EXPONENT, 0)
    if (words := frame.convert_to_fp4(numbers, scale)) is None:
        words = _divide_and_round(frame, numbers, scale)
    is_nan = exponent.equals(_NAN)
    frame.store(select(is_nan, 0, words).bitcast("i8"), elements, first // 2 + lane(lanes // 2))
    for _ in frame.when_below((first % MX_BLOCK, 1)):
        block = block.substitute(dict.fromkeys(lane(lanes).variables, Index()))
        frame.store(select(is_nan, _NAN, scale).cast("i8"), scales, block)


def _divide_and_round(frame: Frame, numbers: Val, scale: Val) -> Val:
    reciprocal = (2 * F32.bias - scale << F32.mantissa_bits).bitcast("f32")
    codes = numerics.narrow(numbers * reciprocal, "f4E2M1FN", frame.target)
    words = from_lanes([codes[i] | codes[i + 1] << 4 for i in range(0, frame.mx_lanes, 2)]).bitcast("i32")
    return words if words.lanes and words.lanes > 1 else words[0]
