"""MLIR values with Python's operators, so that a kernel reads like the arithmetic that it performs.

Types go by their MLIR spelling: `"f32"`, `"i8"`, `"index"`. A plain number takes the type of the other operand, and a
scalar that meets a vector is repeated over its lanes. Integers have no sign: `<` and `>` compare them as signed, `>>`
shifts zeros in, and the other readings have names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from mlir import ir
from mlir.dialects import arith, builtin, llvm, vector

from nibble.graph import ElementType

_FLOAT_NAMES = {
    ElementType.F16: "f16",
    ElementType.BF16: "bf16",
    ElementType.F32: "f32",
    ElementType.F64: "f64",
    ElementType.E4M3FN: "f8E4M3FN",
    ElementType.E4M3FNUZ: "f8E4M3FNUZ",
    ElementType.E5M2: "f8E5M2",
    ElementType.E5M2FNUZ: "f8E5M2FNUZ",
    ElementType.E8M0: "f8E8M0FNU",
}


def element_name(type: ElementType) -> str:
    """Spells a type of the graph in MLIR. Integers lose their sign; booleans and packed fp4 are bytes."""
    return _FLOAT_NAMES.get(type, f"i{8 * type.size}")


def type_of(element: str, lanes: int | None = None) -> ir.Type:
    return ir.Type.parse(f"vector<{lanes}x{element}>" if lanes else element)


def bits_of(element: str) -> int:
    return 64 if element == "index" else ir.Type.parse(element).width


class Val:
    """A scalar, or a vector of `lanes` elements."""

    def __init__(self, value: Any) -> None:
        self.ir: ir.Value = value if isinstance(value, ir.Value) else value.result
        type = self.ir.type
        is_vector = isinstance(type, ir.VectorType)
        self.lanes: int | None = type.shape[0] if is_vector else None
        self.element = str(type.element_type if is_vector else type)

    def __bool__(self) -> bool:
        raise TypeError("a Val is known only when the kernel runs; use `select`")

    @property
    def is_float(self) -> bool:
        return not self.element.startswith("i")

    @property
    def bits(self) -> int:
        """The width of one element."""
        return bits_of(self.element)

    def like(self, number: float) -> Val:
        return constant(number, self.element, self.lanes)

    def splat(self, lanes: int | None) -> Val:
        return self if self.lanes == lanes else Val(vector.broadcast(type_of(self.element, lanes), self.ir))

    def __getitem__(self, lane: int) -> Val:
        """Extracts one lane. Every lane of a scalar is the scalar."""
        return Val(vector.extract(self.ir, [], [lane])) if self.lanes else self

    def shuffle(self, lanes: Sequence[int]) -> Val:
        if not self.lanes or list(lanes) == list(range(self.lanes)):
            return self
        return Val(vector.shuffle(self.ir, self.ir, list(lanes)))

    def first(self, lanes: int) -> Val:
        """Takes the first lanes; a single one as a scalar."""
        return self.shuffle(range(lanes)) if lanes > 1 else self[0]

    def bitcast(self, element: str) -> Val:
        """Reinterprets the bits as elements of another type, and so perhaps as another number of lanes."""
        if element == self.element:
            return self
        if bits_of(element) == self.bits:
            return Val(arith.bitcast(type_of(element, self.lanes), self.ir))
        lanes = (self.lanes or 1) * self.bits // bits_of(element)
        return Val(vector.bitcast(type_of(element, lanes), self.splat(self.lanes or 1).ir))

    def cast(self, element: str, *, signed: bool = False) -> Val:
        """Converts the number to another native type. `signed` says how to read the integer side."""
        if element == self.element:
            return self
        to_float = not element.startswith("i")
        if "index" in (element, self.element):
            convert = arith.index_cast if signed else arith.index_castui
        elif self.is_float and to_float:
            convert = arith.extf if bits_of(element) > self.bits else arith.truncf
        elif self.is_float:
            convert = arith.fptosi if signed else arith.fptoui
        elif to_float:
            convert = arith.sitofp if signed else arith.uitofp
        else:
            convert = arith.trunci if bits_of(element) < self.bits else arith.extsi if signed else arith.extui
        return Val(convert(type_of(element, self.lanes), self.ir))

    def _arithmetic(self, other: Val | float, on_floats: Callable[..., Any], on_integers: Callable[..., Any]) -> Val:
        return binary(on_floats if self.is_float else on_integers, self, other)

    def __add__(self, other: Val | float) -> Val:
        return self._arithmetic(other, arith.addf, arith.addi)

    def __sub__(self, other: Val | float) -> Val:
        return self._arithmetic(other, arith.subf, arith.subi)

    def __rsub__(self, other: float) -> Val:
        return self.like(other) - self

    def __mul__(self, other: Val | float) -> Val:
        return self._arithmetic(other, arith.mulf, arith.muli)

    def __truediv__(self, other: Val | float) -> Val:
        return binary(arith.divf, self, other)

    def __rtruediv__(self, other: float) -> Val:
        return self.like(other) / self

    def __neg__(self) -> Val:
        return Val(arith.negf(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> Val:
        return intrinsic("llvm.fabs", self) if self.is_float else maximum(self, -self)

    def __and__(self, other: Val | int) -> Val:
        return binary(arith.andi, self, other)

    def __or__(self, other: Val | int) -> Val:
        return binary(arith.ori, self, other)

    def __xor__(self, other: Val | int) -> Val:
        return binary(arith.xori, self, other)

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Val | int) -> Val:
        return binary(arith.shli, self, other)

    def __rshift__(self, other: Val | int) -> Val:
        return binary(arith.shrui, self, other)

    def shift_right_signed(self, other: Val | int) -> Val:
        return binary(arith.shrsi, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def compare(self, predicate: str, other: Val | float) -> Val:
        """Compares by one of the predicates of `arith.cmpf` or `arith.cmpi`, such as `"ult"`."""
        a, b = unify(self, other)
        if self.is_float:
            return Val(arith.cmpf(arith.CmpFPredicate[predicate.upper()], a.ir, b.ir))
        return Val(arith.cmpi(arith.CmpIPredicate[predicate], a.ir, b.ir))

    def equals(self, other: Val | float) -> Val:
        return self.compare("oeq" if self.is_float else "eq", other)

    def __lt__(self, other: Val | float) -> Val:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: Val | float) -> Val:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: Val | float) -> Val:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: Val | float) -> Val:
        return self.compare("oge" if self.is_float else "sge", other)

    def is_nan(self) -> Val:
        return self.compare("uno", self)


def constant(number: float, element: str, lanes: int | None = None) -> Val:
    """Emits a constant. An integer may be given in its signed or its unsigned reading."""
    type = type_of(element)
    if element.startswith("i"):
        half = 1 << bits_of(element) - 1
        attribute = ir.IntegerAttr.get(type, (int(number) + half) % (2 * half) - half)
    else:
        attribute = ir.FloatAttr.get(type, float(number))
    if lanes:
        type = type_of(element, lanes)
        attribute = ir.DenseElementsAttr.get_splat(type, attribute)
    return Val(arith.ConstantOp(type, attribute))


def is_zero(value: ir.Value) -> bool:
    """Whether `value` is a scalar constant that equals zero, of either sign."""
    return isinstance(value.owner, arith.ConstantOp) and value.owner.value.value == 0


def unify(*operands: Val | float) -> list[Val]:
    """Broadcasts the operands to one number of lanes. A plain number takes the type of the last `Val` among them."""
    values = [operand for operand in operands if isinstance(operand, Val)]
    lanes = max(value.lanes or 0 for value in values) or None
    return [x.splat(lanes) if isinstance(x, Val) else constant(x, values[-1].element, lanes) for x in operands]


def binary(build: Callable[..., Any], a: Val | float, b: Val | float) -> Val:
    """Applies any two-operand builder of `arith`."""
    return Val(build(*(operand.ir for operand in unify(a, b))))


def select(condition: Val, a: Val | float, b: Val | float) -> Val:
    """Emits `arith.select`. At least one of `a` and `b` must be a `Val`."""
    return Val(arith.select(*(operand.ir for operand in unify(condition, a, b))))


def maximum(a: Val, b: Val | float) -> Val:
    """Emits a maximum that is one instruction on x86: integers are signed, and only `a` may be NaN, which gives NaN."""
    return select(a < b, b, a) if a.is_float else binary(arith.maxsi, a, b)


def minimum(a: Val, b: Val | float) -> Val:
    """Emits a minimum, under the rules of `maximum`."""
    return select(a > b, b, a) if a.is_float else binary(arith.minsi, a, b)


def multiply_add(a: Val | float, b: Val | float, c: Val | float) -> Val:
    """Emits `a * b + c`, rounded once where the chip has such an instruction and twice elsewhere."""
    x, y, z = unify(a, b, c)
    return intrinsic("llvm.fmuladd", x, y, z) if x.is_float else x * y + z


def intrinsic(name: str, *operands: Val | float, result: ir.Type | None = None) -> Val:
    """Calls an LLVM intrinsic, by default of its operands' type. The `math` dialect would call absent libraries."""
    values = list(operands) if result else unify(*operands)
    arguments = [value.ir for value in values if isinstance(value, Val)]
    return Val(llvm.call_intrinsic(result or arguments[0].type, name, arguments, [], []))


def from_lanes(lanes: Sequence[Val]) -> Val:
    return Val(vector.from_elements(type_of(lanes[0].element, len(lanes)), [lane.ir for lane in lanes]))


def lane_bits(mask: Val) -> Val:
    """Packs up to 32 conditions into an i32, the first into its lowest bit."""
    return mask.bitcast(f"i{mask.lanes or 1}")[0].cast("i32")


def concatenate(vectors: Sequence[Val]) -> Val:
    def join(a: Val, b: Val) -> Val:
        return Val(vector.shuffle(a.ir, b.ir, list(range((a.lanes or 1) + (b.lanes or 1)))))

    return reduce(join, vectors)


def pointer_to(buffer: ir.Value) -> ir.Value:
    """Takes a memref's pointer. `memref` gives one only as an index, which on a GPU has too few bits for an address."""
    pointer = "ptr<3>" if buffer.type.memory_space else "ptr"
    descriptor = type_of(f"!llvm.struct<({pointer}, {pointer}, i32, array<1 x i32>, array<1 x i32>)>")
    fields = builtin.unrealized_conversion_cast([descriptor], [buffer])
    return llvm.extractvalue(type_of(f"!llvm.{pointer}"), fields, [1])
