"""The meaning of the scalar and vector ALU instructions, apart from their encodings and modifiers.

A signature lists sources, an arrow, and results. Each is `type` or `field:type`. Sources come from `src0` onward,
and a result goes to `dst`, unless a field is named. `mask` has a bit for each lane. `T` stands for each of the
types that a definition is made for, and `scc` is short for `scc:u32`. A result is cast to its type.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from nibble_runtime.emulator.access import Array
from nibble_runtime.emulator.faults import Unimplemented
from nibble_runtime.emulator.isa import floats, integers
from nibble_runtime.emulator.isa.operands import F16, F32, U8, U16, U32, DType, dtype_of, join

Function = Callable[..., Any]


@dataclass(frozen=True)
class Slot:
    field: str
    dtype: DType | None  # None for a mask.


@dataclass(frozen=True)
class Operation:
    sources: tuple[Slot, ...]
    results: tuple[Slot, ...]
    function: Function


_operations: dict[str, Operation] = {}


def find_operation(name: str) -> Operation:
    if name not in _operations:
        raise Unimplemented(name)
    return _operations[name]


def define(names: str, signature: str, function: Function, types: str = "") -> None:
    """Defines an operation under each of its names, which differ between families, and for each of `types`."""
    for suffix in types.split() or [""]:
        sources, results = (side.split() for side in signature.replace("T", suffix).split("->"))
        operation = Operation(
            tuple(_slot(text, f"src{i}") for i, text in enumerate(sources)),
            tuple(_slot(text, "dst") for text in results),
            function,
        )
        _operations.update(dict.fromkeys(names.replace("T", suffix).split(), operation))


def _slot(text: str, default_field: str) -> Slot:
    field, _, kind = ("scc:u32" if text == "scc" else text).rpartition(":")
    return Slot(field or default_field, None if kind == "mask" else dtype_of(kind))


def _same(a: Array) -> Array:
    return a


def _swapped(function: Function) -> Function:
    return lambda a, b, *rest: function(b, a, *rest)


def _chained(first: Function, second: Function) -> Function:
    return lambda a, b, c: second(first(a, b), c)


def _negated(function: Function) -> Function:
    return lambda a, b: ~function(a, b)


def _twice(function: Function) -> Function:
    return lambda a, b: (function(a, b),) * 2


def _nonzero(function: Function) -> Function:
    """Extends an operation to set SCC if its result is not zero."""
    return lambda *sources: (result := function(*sources), result != 0)


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": _negated(operator.and_),
    "nor": _negated(operator.or_),
    "xnor": _negated(operator.xor),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
    **dict.fromkeys(("andn1", "and_not0"), lambda a, b: ~a & b),
    **dict.fromkeys(("orn1", "or_not0"), lambda a, b: ~a | b),
}
_ORDERINGS: dict[str, Function] = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
_ORDERINGS["lg"] = lambda a, b: (a < b) | (a > b)
_COMPARISONS: dict[str, Function] = {
    **_ORDERINGS,
    **{f"n{name}": _negated(function) for name, function in _ORDERINGS.items()},
    "ne": operator.ne,
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}
_INTEGERS = "i16 u16 i32 u32 i64 u64"
_FLOATS = "f16 f32 f64"


def _define_comparisons() -> None:
    for name, compare in _COMPARISONS.items():
        define(f"v_cmp_{name}_T", "T T -> mask", compare, f"{_INTEGERS} {_FLOATS}")
        define(f"v_cmpx_{name}_T", "T T -> mask exec:mask", _twice(compare), f"{_INTEGERS} {_FLOATS}")
        define(f"s_cmp_{name}_T", "T T -> scc", compare, "i32 u32 u64 f16 f32")
        define(f"s_cmpk_{name}_i32", "dst:i32 constant:i16 -> scc", compare)
        define(f"s_cmpk_{name}_u32", "dst:u32 constant:u16 -> scc", compare)
    for kind, classes in (("f16", "u16"), ("f32", "u32"), ("f64", "u32")):
        define("v_cmp_class_T", f"T {classes} -> mask", floats.is_in_class, kind)
        define("v_cmpx_class_T", f"T {classes} -> mask exec:mask", _twice(floats.is_in_class), kind)
    define("s_bitcmp0_T", "T u32 -> scc", lambda a, n: integers.shift_right(a, n) & 1 == 0, "b32 b64")
    define("s_bitcmp1_T", "T u32 -> scc", lambda a, n: integers.shift_right(a, n) & 1 == 1, "b32 b64")


def _define_scalar_arithmetic() -> None:
    define("s_mov_T", "T -> T", _same, "b32 b64")
    define("s_movk_i32", "constant:i16 -> i32", _same)
    define("s_cmov_T", "T dst:T scc -> T", lambda a, old, scc: np.where(scc, a, old), "b32 b64")
    define("s_cmovk_i32", "constant:i16 dst:i32 scc -> i32", lambda a, old, scc: np.where(scc, a, old))
    define("s_cselect_T", "T T scc -> T", lambda a, b, scc: np.where(scc, a, b), "b32 b64")
    define("s_add_u32 s_add_co_u32", "u32 u32 -> u32 scc", integers.add_with_carry)
    define("s_sub_u32 s_sub_co_u32", "u32 u32 -> u32 scc", integers.subtract_with_borrow)
    define("s_addc_u32 s_add_co_ci_u32", "u32 u32 scc -> u32 scc", integers.add_with_carry)
    define("s_subb_u32 s_sub_co_ci_u32", "u32 u32 scc -> u32 scc", integers.subtract_with_borrow)
    define("s_add_i32 s_add_co_i32", "i32 i32 -> i32 scc", lambda a, b: integers.with_overflow(a.astype("i8") + b))
    define("s_sub_i32 s_sub_co_i32", "i32 i32 -> i32 scc", lambda a, b: integers.with_overflow(a.astype("i8") - b))
    define("s_addk_i32 s_addk_co_i32", "dst:i32 constant:i16 -> i32 scc", _operations["s_add_i32"].function)
    define("s_add_nc_u64", "u64 u64 -> u64", operator.add)
    define("s_sub_nc_u64", "u64 u64 -> u64", operator.sub)
    define("s_mul_T", "T T -> T", operator.mul, "i32 u64")
    define("s_mulk_i32", "dst:i32 constant:i16 -> i32", operator.mul)
    define("s_mul_hi_T", "T T -> T", integers.multiply_high, "i32 u32")
    define("s_min_T", "T T -> T scc", lambda a, b: (np.minimum(a, b), a < b), "i32 u32")
    define("s_max_T", "T T -> T scc", lambda a, b: (np.maximum(a, b), a >= b), "i32 u32")
    define("s_abs_i32", "i32 -> i32 scc", _nonzero(np.abs))
    define("s_absdiff_i32", "i32 i32 -> i32 scc", _nonzero(lambda a, b: np.abs(a - b)))
    for n in range(1, 5):
        define(f"s_lshl{n}_add_u32", "u32 u32 -> u32 scc", partial(_shift_and_add, n))


def _shift_and_add(count: int, a: Array, b: Array) -> tuple[Array, Array]:
    return integers.add_with_carry(a.astype(np.uint64) << count, b)


def _save_exec(logic: Function, a: Array, mask: Array) -> tuple[Array, Array, Array]:
    result = logic(a, mask)
    return mask.copy(), result, result != 0


def _write_exec(logic: Function, a: Array, mask: Array) -> tuple[Array, Array, Array]:
    result = logic(a, mask)
    return result, result, result != 0


def _bit(a: Array, position: Array) -> Array:
    return integers.shift_left(np.ones_like(a), position)


def _field_mask(count: Array, offset: Array) -> Array:
    return integers.shift_left(_bit(count, count) - 1, offset)


def _define_scalar_bits() -> None:
    for name, logic in _LOGIC.items():
        define(f"s_{name}_T", "T T -> T scc", _nonzero(logic), "b32 b64")
        define(f"s_{name}_saveexec_T", "T exec:T -> T exec:T scc", partial(_save_exec, logic), "b32 b64")
        define(f"s_{name}_wrexec_T", "T exec:T -> T exec:T scc", partial(_write_exec, logic), "b32 b64")
    define("s_not_T", "T -> T scc", _nonzero(operator.invert), "b32 b64")
    define("s_lshl_T", "T u32 -> T scc", _nonzero(integers.shift_left), "b32 b64")
    define("s_lshr_T s_ashr_T", "T u32 -> T scc", _nonzero(integers.shift_right), "b32 b64 i32 i64")
    extract = _nonzero(lambda a, field: integers.extract(a, field, field >> 16 & 0x7F))
    define("s_bfe_T", "T u32 -> T scc", extract, "u32 i32 u64 i64")
    define("s_bfm_b32 v_bfm_b32", "u32 u32 -> u32", _field_mask)
    define("s_bfm_b64", "u32 u32 -> u64", lambda count, offset: _field_mask(count.astype(np.uint64), offset))
    define("s_bitset0_T", "u32 dst:T -> T", lambda n, a: a & ~_bit(a, n), "b32 b64")
    define("s_bitset1_T", "u32 dst:T -> T", lambda n, a: a | _bit(a, n), "b32 b64")
    define("s_brev_T v_bfrev_T", "T -> T", integers.reverse, "b32 b64")
    define("s_bcnt0_i32_T", "T -> i32 scc", _nonzero(lambda a: np.bitwise_count(~a)), "b32 b64")
    define("s_bcnt1_i32_T", "T -> i32 scc", _nonzero(np.bitwise_count), "b32 b64")
    define("s_ff0_i32_T", "T -> i32", lambda a: integers.trailing_zeros(~a), "b32 b64")
    define("s_ff1_i32_T s_ctz_i32_T v_ffbl_T v_ctz_i32_T", "T -> i32", integers.trailing_zeros, "b32 b64")
    define("s_flbit_i32_T s_clz_i32_T v_ffbh_T v_clz_i32_T", "T -> i32", integers.leading_zeros, "b32 b64 u32 u64")
    define("s_flbit_i32 s_cls_i32 v_ffbh_i32 v_cls_i32", "i32 -> i32", integers.leading_signs)
    define("s_flbit_i32_i64 s_cls_i32_i64", "i64 -> i32", integers.leading_signs)
    define("s_sext_i32_i8", "i32 -> i32", lambda a: a.astype(np.int8))
    define("s_sext_i32_i16", "i32 -> i32", lambda a: a.astype(np.int16))
    define("s_pack_ll_b32_b16", "u32 u32 -> u32", lambda a, b: a & 0xFFFF | b << 16)
    define("s_pack_lh_b32_b16", "u32 u32 -> u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
    define("s_pack_hl_b32_b16", "u32 u32 -> u32", lambda a, b: a >> 16 | b << 16)
    define("s_pack_hh_b32_b16", "u32 u32 -> u32", lambda a, b: a >> 16 | b & 0xFFFF0000)


def _multiply24(a: Array, b: Array) -> Array:
    return integers.low24(a).astype(np.int64) * integers.low24(b)


def _define_vector_arithmetic() -> None:
    narrow = "i16 u16 i32 u32"
    define("v_add_T v_add_nc_T", "T T -> T", operator.add, narrow)
    define("v_sub_T v_sub_nc_T", "T T -> T", operator.sub, narrow)
    define("v_subrev_T v_subrev_nc_T", "T T -> T", _swapped(operator.sub), narrow)
    for name, with_carry, function in (
        ("add", "addc", integers.add_with_carry),
        ("sub", "subb", integers.subtract_with_borrow),
        ("subrev", "subbrev", _swapped(integers.subtract_with_borrow)),
    ):
        define(f"v_{name}_co_u32", "u32 u32 -> u32 sdst:mask", function)
        define(f"v_{with_carry}_co_u32 v_{name}_co_ci_u32", "u32 u32 mask -> u32 sdst:mask", function)
    define("v_add3_u32", "u32 u32 u32 -> u32", lambda a, b, c: a + b + c)
    define("v_mul_lo_T", "T T -> T", operator.mul, "u16 u32")
    define("v_mul_hi_T", "T T -> T", integers.multiply_high, "i32 u32")
    define("v_mad_T v_mad_legacy_T", "T T T -> T", lambda a, b, c: a * b + c, "i16 u16")
    for s in "iu":
        define(f"v_mul_T_{s}24", "T T -> T", _multiply24, f"{s}32")
        define(f"v_mul_hi_T_{s}24", "T T -> T", lambda a, b: _multiply24(a, b) >> 32, f"{s}32")
        define(f"v_mad_T_{s}24", "T T T -> T", _chained(_multiply24, operator.add), f"{s}32")
        define(f"v_mad_T_{s}16", f"{s}16 {s}16 T -> T", lambda a, b, c: a.astype(c.dtype) * b + c, f"{s}32")
        wide = f"{s}32 {s}32 T -> T sdst:mask"
        define(f"v_mad_T_{s}32 v_mad_co_T_{s}32", wide, integers.multiply_add_wide, f"{s}64")
        define(f"v_cvt_T_{s}16", f"{s}16 -> T", _same, f"{s}32")
    _define_extremes(np.minimum, np.maximum, integers.median, narrow)
    define("v_sad_u32", "u32 u32 u32 -> u32", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)


def _define_extremes(low: Function, high: Function, median: Function, types: str, suffix: str = "") -> None:
    for name, function in (("min", low), ("max", high)):
        define(f"v_{name}{suffix}_T", "T T -> T", function, types)
        define(f"v_{name}3{suffix}_T", "T T T -> T", _chained(function, function), types)
    define(f"v_minmax{suffix}_T", "T T T -> T", _chained(low, high), types)
    define(f"v_maxmin{suffix}_T", "T T T -> T", _chained(high, low), types)
    define(f"v_med3{suffix}_T", "T T T -> T", median, types)


def _shift_and_pack(dtype: type, a: Array, b: Array, count: Array) -> Array:
    limits: np.iinfo[Any] = np.iinfo(dtype)
    low, high = (np.clip(integers.shift_right(x, count), limits.min, limits.max).astype(U8) for x in (a, b))
    return high.astype(U16) << 8 | low


def _pack_saturated(dtype: type, a: Array, b: Array) -> Array:
    limits: np.iinfo[Any] = np.iinfo(dtype)
    return integers.pack(*(np.clip(x, limits.min, limits.max).astype(dtype) for x in (a, b)))


def _saturate_to_bytes(a: Array) -> Array:
    return _shift_and_pack(np.uint8, a << 16 >> 16, a >> 16, np.zeros_like(a))


def _define_vector_bits() -> None:
    define("v_mov_T", "T -> T", _same, "b16 b32 b64")
    define("v_cndmask_T", "T T mask -> T", lambda a, b, mask: np.where(mask, b, a), "b16 b32")
    define("v_not_T", "T -> T", operator.invert, "b16 b32")
    for name in ("and", "or", "xor", "xnor"):
        define(f"v_{name}_T", "T T -> T", _LOGIC[name], "b16 b32")
    for count, bits in (("u16", 16), ("u32", 32), ("u32", 64)):
        define("v_lshlrev_T", f"{count} T -> T", _swapped(integers.shift_left), f"b{bits}")
        define("v_lshrrev_T v_ashrrev_T", f"{count} T -> T", _swapped(integers.shift_right), f"b{bits} i{bits}")
    for name, first, second in (
        ("or3_b32", operator.or_, operator.or_),
        ("xor3_b32", operator.xor, operator.xor),
        ("and_or_b32", operator.and_, operator.or_),
        ("xad_u32", operator.xor, operator.add),
        ("lshl_or_b32", integers.shift_left, operator.or_),
        ("lshl_add_u32", integers.shift_left, operator.add),
        ("add_lshl_u32", operator.add, integers.shift_left),
    ):
        define(f"v_{name}", "u32 u32 u32 -> u32", _chained(first, second))
    define("v_lshl_add_u64", "u64 u32 u64 -> u64", lambda a, n, b: (a << (n & 7)) + b)
    define("v_bfe_T", "T u32 u32 -> T", lambda a, offset, count: integers.extract(a, offset, count & 31), "u32 i32")
    define("v_bfi_b32", "u32 u32 u32 -> u32", lambda mask, a, b: mask & a | ~mask & b)
    define("v_alignbit_b32", "u32 u32 u32 -> u32", lambda high, low, n: join(low, high) >> (n & 31))
    define("v_alignbyte_b32", "u32 u32 u32 -> u32", lambda high, low, n: join(low, high) >> (n & 3) * 8)
    define("v_perm_b32", "u32 u32 u32 -> u32", integers.permute_bytes)
    define("v_bcnt_u32_b32", "u32 u32 -> u32", lambda a, b: np.bitwise_count(a) + b)
    define("v_ashr_pk_i8_i32", "i32 i32 u32 -> u16", partial(_shift_and_pack, np.int8))
    define("v_ashr_pk_u8_i32", "i32 i32 u32 -> u16", partial(_shift_and_pack, np.uint8))
    define("v_sat_pk_u8_i16", "i32 -> u16", _saturate_to_bytes)
    define("v_cvt_pk_i16_i32", "i32 i32 -> u32", partial(_pack_saturated, np.int16))
    define("v_cvt_pk_u16_u32", "u32 u32 -> u32", partial(_pack_saturated, np.uint16))


def _define_float_arithmetic() -> None:
    scalar = "f16 f32"
    for name, function in (("add", operator.add), ("sub", operator.sub), ("mul", operator.mul)):
        define(f"v_{name}_T", "T T -> T", function, _FLOATS)
        define(f"s_{name}_T", "T T -> T", function, scalar)
    define("v_subrev_T", "T T -> T", _swapped(operator.sub), _FLOATS)
    for fused, unfused, signature in (
        ("v_fma_T v_fma_legacy_T", "v_mad_T", "T T T -> T"),
        ("v_fmac_T s_fmac_T", "v_mac_T", "T T dst:T -> T"),
        ("v_fmaak_T s_fmaak_T", "v_madak_T", "T T constant:T -> T"),
        ("v_fmamk_T s_fmamk_T", "v_madmk_T", "T constant:T src1:T -> T"),
    ):
        define(fused, signature, floats.fma, _FLOATS)
        define(unfused, signature, floats.unfused_multiply_add, "f32")
    low, high = floats.in_ieee_mode(floats.min_number), floats.in_ieee_mode(floats.max_number)
    _define_extremes(low, high, partial(floats.median, least=low), _FLOATS)
    _define_extremes(floats.min_number, floats.max_number, floats.median, _FLOATS, "_num")
    define("s_min_T s_min_num_T", "T T -> T", floats.min_number, scalar)
    define("s_max_T s_max_num_T", "T T -> T", floats.max_number, scalar)
    for name, extreme in (("minimum", floats.minimum), ("maximum", floats.maximum)):
        define(f"v_{name}_T s_{name}_T", "T T -> T", extreme, _FLOATS)
        define(f"v_{name}3_T", "T T T -> T", _chained(extreme, extreme), scalar)
    define("v_minimummaximum_T", "T T T -> T", _chained(floats.minimum, floats.maximum), scalar)
    define("v_maximumminimum_T", "T T T -> T", _chained(floats.maximum, floats.minimum), scalar)
    define("v_div_scale_T", "T T T -> T sdst:mask", floats.division_scale, "f32 f64")
    define("v_div_fmas_T", "T T T vcc:mask -> T", floats.division_fma, "f32 f64")
    define("v_div_fixup_T v_div_fixup_legacy_T", "T T T -> T", floats.division_fixup, _FLOATS)


def _define_float_functions() -> None:
    for name, rounding in (("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc), ("rndne", np.rint)):
        define(f"v_{name}_T s_{name}_T", "T -> T", rounding, _FLOATS)
    define("v_fract_T", "T -> T", floats.fraction, _FLOATS)
    define("v_frexp_mant_T", "T -> T", lambda a: np.frexp(a)[0], _FLOATS)
    for kind, exponent in (("f16", "i16"), ("f32", "i32"), ("f64", "i32")):
        define("v_ldexp_T", f"T {exponent} -> T", np.ldexp, kind)
        define(f"v_frexp_exp_{exponent}_T", f"T -> {exponent}", lambda a: np.frexp(a)[1] * np.isfinite(a), kind)
    functions: dict[str, Function] = {
        "exp": np.exp2,
        "log": np.log2,
        "sqrt": np.sqrt,
        "rcp": np.reciprocal,
        "rcp_iflag": np.reciprocal,
        "rsq": lambda a: 1 / np.sqrt(a),
        "sin": lambda turns: np.sin(np.fmod(turns, 1) * 2 * np.pi),
        "cos": lambda turns: np.cos(np.fmod(turns, 1) * 2 * np.pi),
    }
    for name, function in functions.items():
        define(f"v_{name}_T v_s_{name}_T", "T -> T", floats.transcendental(function), _FLOATS)


def _pack_converted(convert: Function, a: Array, b: Array) -> Array:
    return integers.pack(convert(a), convert(b))


def _byte(index: int, a: Array) -> Array:
    return a >> 8 * index & 0xFF


def _define_conversions() -> None:
    for real, whole in (("f16", "i16 u16"), ("f32", "i32 u32"), ("f64", "i32 u32")):
        define(f"v_cvt_{real}_T s_cvt_{real}_T", f"T -> {real}", _same, whole)
        for kind in whole.split():
            to_integer = partial(floats.to_integer, dtype=dtype_of(kind))
            define(f"v_cvt_T_{real} s_cvt_T_{real}", f"{real} -> T", to_integer, kind)
    define("v_cvt_f32_T s_cvt_f32_T", "T -> f32", _same, "f16 f64")
    define("v_cvt_T_f32 s_cvt_T_f32", "f32 -> T", _same, "f16 f64")
    define("s_cvt_hi_f32_f16", "u32 -> f32", lambda a: (a >> 16).astype(U16).view(F16))
    define("v_cvt_f32_bf16", "u16 -> f32", lambda a: (a.astype(U32) << 16).view(F32))
    for index in range(4):
        define(f"v_cvt_f32_ubyte{index}", "u32 -> f32", partial(_byte, index))
    i32 = dtype_of("i32")
    define("v_cvt_flr_i32_f32 v_cvt_floor_i32_f32", "f32 -> i32", lambda a: floats.to_integer(np.floor(a), i32))
    define("v_cvt_rpi_i32_f32 v_cvt_nearest_i32_f32", "f32 -> i32", lambda a: floats.to_integer(np.floor(a + 0.5), i32))
    define("v_pack_b32_f16", "f16 f16 -> u32", integers.pack)
    for names, convert in (
        ("v_cvt_pk_f16_f32", lambda a: a.astype(F16)),
        ("v_cvt_pk_bf16_f32", lambda a: a.astype(ml_dtypes.bfloat16)),
        ("v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32", floats.to_half_toward_zero),
    ):
        define(names, "f32 f32 -> u32", partial(_pack_converted, convert))


_define_comparisons()
_define_scalar_arithmetic()
_define_scalar_bits()
_define_vector_arithmetic()
_define_vector_bits()
_define_float_arithmetic()
_define_float_functions()
_define_conversions()
