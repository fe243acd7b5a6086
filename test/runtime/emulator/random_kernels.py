"""Random LLVM IR, built side by side with the values that NumPy says it computes."""

import operator
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np

GROUPS, THREADS = 24, 4
INTEGERS = [np.dtype(f"u{size}") for size in (1, 2, 4, 4, 8)]
FLOATS = [np.dtype(f"f{size}") for size in (2, 4, 4, 8)]
BOOL = np.dtype(bool)
SLOT = 32  # Bytes that each thread has for each input and output.


@dataclass(frozen=True, eq=False)
class Value:
    text: str
    data: np.ndarray  # (threads, elements)

    @property
    def dtype(self):
        return self.data.dtype


def signed(a):
    return a.view(f"i{a.itemsize}")


def bits(a):
    return a.dtype.itemsize * 8


def exactly(function, *arrays):
    """`function` on Python's integers, wrapped to the unsigned type of the first array."""
    exact = np.frompyfunc(function, len(arrays), 1)(*(a.astype(object) for a in arrays))
    return (exact % (1 << bits(arrays[0]))).astype(f"u{arrays[0].itemsize}")


def nearest(exact, dtype):
    """A fraction, rounded once."""
    info = np.finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = max(exponent, info.minexp) - info.nmant
    return dtype.type(np.ldexp(float(round(abs(exact) / Fraction(2) ** step)), step) * (-1 if exact < 0 else 1))


def fused(a, b, c):
    result = (a.astype(np.longdouble) * b + c).astype(a.dtype)
    for i in zip(*np.nonzero(np.isfinite(a) & np.isfinite(b) & np.isfinite(c)), strict=True):
        if exact := Fraction(float(a[i])) * Fraction(float(b[i])) + Fraction(float(c[i])):
            result[i] = nearest(exact, a.dtype)
    return result


def ordered(function, sign):
    """`function`, with -0 below +0."""
    return lambda a, b: np.where(a == b, np.where(np.signbit(a) == sign, a, b), function(a, b))


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def saturated(function, view):
    def apply(a, b):
        limits = np.iinfo(view(a).dtype)
        return exactly(lambda x, y: min(max(function(x, y), limits.min), limits.max), view(a), view(b))

    return apply


BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
FLOAT_BINARY = {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fdiv": np.divide}
SHIFTS = {"shl": np.left_shift, "lshr": np.right_shift, "ashr": lambda a, n: signed(a) >> signed(n)}
DIVISIONS = {
    "udiv": np.floor_divide,
    "urem": np.remainder,
    "sdiv": lambda a, b: exactly(quotient, signed(a), signed(b)),
    "srem": lambda a, b: np.fmod(signed(a), signed(b)),
}
# Name: the number of operands, the meaning, and any further argument.
INTEGER_INTRINSICS = {
    "umin": (2, np.minimum, ""),
    "umax": (2, np.maximum, ""),
    "smin": (2, lambda a, b: np.minimum(signed(a), signed(b)), ""),
    "smax": (2, lambda a, b: np.maximum(signed(a), signed(b)), ""),
    "uadd.sat": (2, saturated(operator.add, np.asarray), ""),
    "usub.sat": (2, saturated(operator.sub, np.asarray), ""),
    "sadd.sat": (2, saturated(operator.add, signed), ""),
    "ssub.sat": (2, saturated(operator.sub, signed), ""),
    "abs": (1, lambda a: np.abs(signed(a)), ", i1 false"),
    "ctpop": (1, np.bitwise_count, ""),
    "ctlz": (1, lambda a: exactly(lambda x: bits(a) - x.bit_length(), a), ", i1 false"),
    "cttz": (1, lambda a: exactly(lambda x: (x & -x).bit_length() - 1 if x else bits(a), a), ", i1 false"),
    "bitreverse": (1, lambda a: exactly(lambda x: int(f"{x:0{bits(a)}b}"[::-1], 2), a), ""),
    "fshr": (3, lambda a, b, n: exactly(lambda x, y, z: (x << bits(a) | y) >> z % bits(a), a, b, n), ""),
}
FLOAT_INTRINSICS = {
    **{name: (1, getattr(np, name), "") for name in ("sqrt", "floor", "ceil", "trunc", "rint", "fabs")},
    "fma": (3, fused, ""),
    "minimum": (2, ordered(np.minimum, True), ""),
    "maximum": (2, ordered(np.maximum, False), ""),
    "minimumnum": (2, ordered(np.fmin, True), ""),
    "maximumnum": (2, ordered(np.fmax, False), ""),
}
RELATIONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


class RandomKernel:
    """A kernel `(inputs, outputs)` of random operations on scalars or short vectors, some uniform across the wave."""

    def __init__(self, seed, steps):
        self.random = np.random.default_rng(seed)
        self.length = self.choose([1, 1, 2, 4])
        self.uniform_share = self.choose([0, 0.3, 1])
        self.lines, self.inputs, self.values, self.used = [], [], [], set()
        moves = [self.arithmetic] * 4 + [self.intrinsic, self.conversion] * 3 + [self.logic, self.shift] * 2
        moves += [self.division, self.comparison, self.selection, self.negation, self.shuffle, self.branch]
        moves += [self.bitcast, self.scaling, self.classification, self.sign_copy, self.through_bfloat]
        with np.errstate(all="ignore"):
            for _ in range(steps):
                self.values.append(self.choose(moves)())
        self.outputs = [self.stored(value) for value in self.values if value not in self.used]

    def ir(self):
        body = "\n".join(self.lines)
        stores = "\n".join(
            f"%to{i} = getelementptr i8, ptr addrspace(1) %out.own, i32 {i * SLOT * GROUPS * THREADS}\n"
            f"store {self.typed(value)}, ptr addrspace(1) %to{i}"
            for i, value in enumerate(self.outputs)
        )
        return f"""
            define amdgpu_kernel void @random(ptr addrspace(1) noalias %in, ptr addrspace(1) noalias %out) {{
              %group = call i32 @llvm.amdgcn.workgroup.id.x()
              %lane = call i32 @llvm.amdgcn.workitem.id.x()
              %first = mul i32 %group, {THREADS}
              %thread = add i32 %first, %lane
              %in.shared = getelementptr [{SLOT} x i8], ptr addrspace(1) %in, i32 %first
              %in.own = getelementptr [{SLOT} x i8], ptr addrspace(1) %in, i32 %thread
              %out.own = getelementptr [{SLOT} x i8], ptr addrspace(1) %out, i32 %thread
              {body}
              {stores}
              ret void
            }}"""

    def input_bytes(self):
        rows = [data.view(np.uint8) for data in self.inputs]
        return np.stack([np.pad(row, ((0, 0), (0, SLOT - row.shape[1]))) for row in rows])

    def choose(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def type_of(self, dtype):
        floats = {2: "half", 4: "float", 8: "double"}
        name = "i1" if dtype == BOOL else floats[dtype.itemsize] if dtype.kind == "f" else f"i{dtype.itemsize * 8}"
        return name if self.length == 1 else f"<{self.length} x {name}>"

    def typed(self, value):
        self.used.add(value)
        return f"{self.type_of(value.dtype)} {value.text}"

    def emit(self, text, data, dtype=None):
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Value(name, np.asarray(data).astype(dtype or data.dtype))

    def numbers(self, dtype, shape):
        """A mixture of any bits, small numbers and edge cases."""
        anything = self.random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
        if dtype.kind == "f":
            info = np.finfo(dtype)
            anything = np.where(np.isnan(anything), np.nan, anything)
            small = self.random.normal(0, 8, shape)
            edges = [0, -0.0, 1, -1, 0.5, 2, -4, 2.5, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]
        else:
            top = np.iinfo(dtype).max
            small = self.random.integers(-20, 70, shape)
            edges = [n & top for n in (0, 1, 8, 16, 24, 255, 0xFF00, 0xFFFF, 0xFFFFFF, -(1 << 31), 1 << 31, top)]
            edges += [top // 2, top // 2 + 1]
        sources = [anything, small.astype(dtype), self.random.choice(np.array(edges, dtype), shape)]
        return np.choose(self.random.integers(3, size=shape), sources)

    def load(self, dtype):
        uniform = self.random.random() < self.uniform_share
        data = self.numbers(dtype, (GROUPS * THREADS, self.length))
        data = np.repeat(data[::THREADS], THREADS, axis=0) if uniform else data
        pointer, offset = "%in.shared" if uniform else "%in.own", len(self.inputs) * SLOT * GROUPS * THREADS
        address = self.emit(f"getelementptr i8, ptr addrspace(1) {pointer}, i32 {offset}", data)
        self.inputs.append(data)
        return self.emit(f"load {self.type_of(dtype)}, ptr addrspace(1) {address.text}, align {SLOT}", data)

    def constant(self, dtype, numbers):
        row = np.resize(np.array(numbers, dtype), self.length)
        texts = [f"0x{n:016X}" for n in row.astype("f8").view("u8")] if dtype.kind == "f" else list(map(str, row))
        element = self.type_of(dtype).strip("<>").split()[-1]
        text = texts[0] if self.length == 1 else f"<{', '.join(f'{element} {text}' for text in texts)}>"
        return Value(text, np.tile(row, (GROUPS * THREADS, 1)))

    def operand(self, dtype):
        known = [value for value in self.values if value.dtype == dtype][-3:]
        if known and self.random.random() < 0.6:
            return self.choose(known)
        return self.comparison() if dtype == BOOL else self.load(dtype)

    def operand_or_constant(self, dtype):
        if dtype == BOOL or self.random.random() < 0.7:
            return self.operand(dtype)
        return self.constant(dtype, self.numbers(dtype, (self.choose([1, self.length]),)))

    def binary(self, name, function, a, b, dtype=None):
        self.used.add(b)
        return self.emit(f"{name} {self.typed(a)}, {b.text}", function(a.data, b.data), dtype or a.dtype)

    def from_table(self, table, dtype):
        return self.binary(*self.choose(table.items()), self.operand(dtype), self.operand_or_constant(dtype))

    def arithmetic(self):
        dtype = self.choose(INTEGERS + FLOATS)
        return self.from_table(FLOAT_BINARY if dtype.kind == "f" else BINARY, dtype)

    def logic(self):
        return self.from_table(LOGIC, self.choose([*INTEGERS, BOOL]))

    def shift(self):
        a = self.operand(self.choose(INTEGERS))
        mask = self.constant(a.dtype, bits(a) - 1)
        count = self.binary("and", operator.and_, self.operand_or_constant(a.dtype), mask)
        return self.binary(*self.choose(SHIFTS.items()), a, count)

    def division(self):
        """The divisor is kept from 0 and -1."""
        a = self.operand(self.choose(INTEGERS))
        b = self.binary("or", operator.or_, self.operand_or_constant(a.dtype), self.constant(a.dtype, 1))
        b = self.binary("and", operator.and_, b, self.constant(a.dtype, np.iinfo(a.dtype).max - 4))
        return self.binary(*self.choose(DIVISIONS.items()), a, b)

    def intrinsic(self):
        dtype = self.choose(INTEGERS + FLOATS)
        table = FLOAT_INTRINSICS if dtype.kind == "f" else INTEGER_INTRINSICS
        name, (count, function, extra) = self.choose(table.items())
        operands = [self.operand(dtype), *(self.operand_or_constant(dtype) for _ in range(count - 1))]
        text = f"call {self.type_of(dtype)} @llvm.{name}({', '.join(map(self.typed, operands))}{extra})"
        return self.emit(text, function(*(value.data for value in operands)), dtype)

    def negation(self):
        a = self.operand(self.choose(FLOATS))
        return self.emit(f"fneg {self.typed(a)}", -a.data)

    def comparison(self):
        dtype = self.choose(INTEGERS + FLOATS)
        name, relation = self.choose(RELATIONS.items())
        if dtype.kind == "f":
            variants = {
                f"fcmp o{name}": lambda a, b: relation(a, b) & ~np.isnan(a) & ~np.isnan(b),
                f"fcmp u{name}": lambda a, b: relation(a, b) | np.isnan(a) | np.isnan(b),
            }
        elif name in ("eq", "ne"):
            variants = {f"icmp {name}": relation}
        else:
            variants = {f"icmp u{name}": relation, f"icmp s{name}": lambda a, b: relation(signed(a), signed(b))}
        return self.binary(*self.choose(variants.items()), self.operand(dtype), self.operand_or_constant(dtype), BOOL)

    def selection(self):
        dtype = self.choose(INTEGERS + FLOATS)
        flag, a, b = self.operand(BOOL), self.operand(dtype), self.operand_or_constant(dtype)
        text = f"select {self.typed(flag)}, {self.typed(a)}, {self.typed(b)}"
        return self.emit(text, np.where(flag.data, a.data, b.data))

    def conversion(self):
        a, dtype = self.operand(self.choose([*INTEGERS, *FLOATS, BOOL])), self.choose(INTEGERS + FLOATS)
        if a.dtype == dtype:
            return self.conversion()
        is_signed = self.random.random() < 0.5
        if a.dtype.kind == "f" and dtype.kind == "u":
            return self.to_integer(a, dtype, is_signed)
        data = a.data
        if a.dtype.kind == "f":
            name = "fpext" if dtype.itemsize > a.dtype.itemsize else "fptrunc"
        else:
            data = data if not is_signed else -signed(data) if a.dtype == BOOL else signed(data)
            if dtype.kind == "f":
                name = "sitofp" if is_signed else "uitofp"
            else:
                name = "trunc" if dtype.itemsize < a.dtype.itemsize else "sext" if is_signed else "zext"
        return self.emit(f"{name} {self.typed(a)} to {self.type_of(dtype)}", data, dtype)

    def to_integer(self, a, dtype, is_signed):
        limits = np.iinfo(f"{'i' if is_signed else 'u'}{dtype.itemsize}")
        finite = np.nan_to_num(a.data.astype("f8"))
        data = np.frompyfunc(lambda x: min(max(int(x), limits.min), limits.max) % (1 << limits.bits), 1, 1)(finite)
        name = "fptosi" if is_signed else "fptoui"
        return self.emit(f"call {self.type_of(dtype)} @llvm.{name}.sat({self.typed(a)})", data, dtype)

    def bitcast(self):
        """The bits of a NaN are not specified, so none is read, and none that signals is made."""
        real = self.choose(FLOATS)
        whole = np.dtype(f"u{real.itemsize}")
        if self.random.random() < 0.5:
            a, dtype = self.without_nan(self.operand(real)), whole
        else:
            quiet = self.constant(whole, 1 << np.finfo(real).nmant - 1)
            a, dtype = self.binary("or", operator.or_, self.operand(whole), quiet), real
        return self.emit(f"bitcast {self.typed(a)} to {self.type_of(dtype)}", a.data.view(dtype))

    def without_nan(self, a):
        flag, one = self.binary("fcmp ord", np.equal, a, a, BOOL), self.constant(a.dtype, 1)
        return self.emit(
            f"select {self.typed(flag)}, {self.typed(a)}, {self.typed(one)}", np.where(flag.data, a.data, 1)
        )

    def scaling(self):
        a, n = self.operand(self.choose(FLOATS)), self.operand_or_constant(np.dtype("u4"))
        text = f"call {self.type_of(a.dtype)} @llvm.ldexp({self.typed(a)}, {self.typed(n)})"
        return self.emit(text, np.ldexp(a.data, signed(n.data)))

    def classification(self):
        a = self.operand(self.choose(FLOATS))
        size, negative = np.abs(a.data), np.signbit(a.data)
        subnormal = (size > 0) & (size < np.finfo(a.dtype).smallest_normal)
        kinds = [np.isinf(size), np.isfinite(size) & (size > 0) & ~subnormal, subnormal, size == 0]
        classes = {3: np.isnan(size)}
        classes |= {4 << i: kind & negative for i, kind in enumerate(kinds)}
        classes |= {512 >> i: kind & ~negative for i, kind in enumerate(kinds)}
        chosen = self.random.choice(list(classes), 4, replace=False)
        text = f"call {self.type_of(BOOL)} @llvm.is.fpclass({self.typed(a)}, i32 {sum(chosen)})"
        return self.emit(text, np.any([classes[mask] for mask in chosen], axis=0))

    def sign_copy(self):
        a = self.operand(self.choose(FLOATS))
        sign = self.without_nan(self.operand(a.dtype))
        text = f"call {self.type_of(a.dtype)} @llvm.copysign({self.typed(a)}, {self.typed(sign)})"
        return self.emit(text, np.copysign(a.data, sign.data))

    def through_bfloat(self):
        a = self.operand(np.dtype("f4"))
        wide = self.type_of(a.dtype)
        narrow = wide.replace("float", "bfloat")
        rounded = self.emit(f"fptrunc {self.typed(a)} to {narrow}", a.data.astype(ml_dtypes.bfloat16))
        return self.emit(f"fpext {narrow} {rounded.text} to {wide}", rounded.data, a.dtype)

    def shuffle(self):
        if self.length == 1:
            return self.arithmetic()
        dtype = self.choose(INTEGERS + FLOATS)
        a, b, picks = self.operand(dtype), self.operand(dtype), self.random.integers(2 * self.length, size=self.length)
        mask = self.constant(np.dtype("u4"), picks)
        text = f"shufflevector {self.typed(a)}, {self.typed(b)}, {self.typed(mask)}"
        return self.emit(text, np.hstack([a.data, b.data])[:, picks])

    def branch(self):
        """A choice made by control flow, which a side effect on one arm keeps from becoming a select."""
        dtype, n = self.choose(INTEGERS + FLOATS), len(self.lines)
        flags, a, b = self.operand(BOOL), self.operand(dtype), self.operand_or_constant(dtype)
        self.used |= {flags, a, b}
        flag = flags if self.length == 1 else self.emit(f"extractelement {self.typed(flags)}, i32 0", flags.data)
        self.lines += [
            f"br i1 {flag.text}, label %then{n}, label %else{n}",
            f"then{n}: call void @llvm.amdgcn.s.sleep(i32 0) br label %join{n}",
            f"else{n}: br label %join{n}",
            f"join{n}:",
        ]
        text = f"phi {self.type_of(dtype)} [{a.text}, %then{n}], [{b.text}, %else{n}]"
        return self.emit(text, np.where(flags.data[:, :1], a.data, b.data))

    def stored(self, value):
        byte = np.dtype("u1")
        if value.dtype != BOOL:
            return value
        return self.emit(f"zext {self.typed(value)} to {self.type_of(byte)}", value.data, byte)
