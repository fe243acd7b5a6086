"""The body of a kernel as it is written: symbolic indices, loops, guards and memory."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import count
from math import gcd
from typing import ClassVar

from mlir import ir
from mlir.dialects import arith, memref, scf, vector

from nibble.graph.index import Atom, Clamp, Index, Quotient, Variable
from nibble.lowering.emit.ssa import Val, binary, bits_of, constant, from_lanes, select, type_of, unify
from nibble.targets import Machine
from nibble_runtime.errors import Error
from nibble_runtime.executable import LEAST_ALIGNMENT, TensorMap

LANE = "lane"


def lane(lanes: int) -> Index:
    """Gives the lane variable. Added to an index, it makes `lanes` neighbours, and what depends on them a vector."""
    return Index.below(LANE, lanes)


def lanes_of(index: Index) -> int:
    return next((name.high + 1 for name in index.variables if name.name == LANE), 1)


def window(start: Index, lanes: int, extent: int) -> Index:
    """Gives `lanes` indices from `start` on. Those past `extent` are moved back inside it, if possible all together."""
    if gcd(extent, start.divisor) % lanes == 0:
        return (start // lanes).clamp(0, extent // lanes - 1) * lanes + lane(lanes)
    return (start + lane(lanes)).clamp(0, extent - 1)


@dataclass(frozen=True)
class LaunchConfig:
    """How a kernel is launched: its workgroups or tasks, their threads, dynamic shared memory and tensor maps."""

    grid: int
    block: int = 1
    shared: int = 0
    maps: tuple[TensorMap, ...] = ()


class Frame(ABC):
    """The body of one kernel. A subclass for each kind of machine shares out the work, and sets `launch` as it does."""

    function: ir.OpView
    launch: LaunchConfig

    mx_lanes: ClassVar[int]
    """The numbers that one thread quantises in `kernel.store_mxfp4`."""

    table_space: ClassVar[int | None] = None
    """The address space of a kernel's constant tables."""

    def __init__(self, target: Machine, module: ir.Module) -> None:
        self.target, self.module = target, module
        self._names = count()
        self._emitted: ChainMap[Index, Val] = ChainMap()

    @staticmethod
    def container(module: ir.Module) -> ir.Block:
        """Gives the block in which the module's kernels are to stand."""
        return module.body

    @abstractmethod
    def kernel(self, name: str, buffers: Sequence[ir.Type]) -> AbstractContextManager[list[ir.Value]]:
        """Creates `function`. Its body is written inside this context, which gives its buffers."""

    @abstractmethod
    def items(self, extent: int, cost: int) -> Iterator[Index]:
        """Shares out `extent` independent work items, each of which handles about `cost` elements, and yields one."""

    def combine_across(self, value: Val, threads: int, combine: Callable[[Val, Val], Val]) -> Val:
        """Combines `value` over each group of `threads` neighbouring work items."""
        assert threads == 1
        return value

    def after_previous_kernel(self) -> AbstractContextManager[None]:
        """Waits for the kernel ahead, where launches overlap. Global memory may be touched only inside this."""
        return nullcontext()

    def guarded_operands(self, op: ir.Operation, operands: list[Val]) -> list[Val]:
        """Hides those operands of a scalar function's op that would lead LLVM into a fault on this machine."""
        return operands

    def convert_to_fp4(self, numbers: Val, scale: Val) -> Val | None:
        """Divides by the E8M0 `scale` and packs the nibbles, if the machine has an instruction for that."""
        return None

    def variable(self, value: Val, extent: int) -> Index:
        """Wraps `value`, which is known to be below `extent`, as a symbolic index."""
        index = Index.below(f"v{next(self._names)}", extent)
        if index.terms:
            self._emitted[index] = value.cast(self._type_for(index))
        return index

    def _type_for(self, index: Index) -> str:
        return "i64" if max(index.high, -index.low) >> self.target.index_bits - 1 else "index"

    def emit(self, index: Index | Atom) -> Val:
        """Emits an offset or a counter, which must fit MLIR's `index`. It is a vector if its lanes differ."""
        index = Index.of(index)
        if self._type_for(index) != "index":
            raise Error(f"an index of {index.high} does not fit in the {self.target.index_bits} bits of {self.target}")
        return self.exact(index)

    def exact(self, index: Index | Atom) -> Val:
        """Emits any index, in `i64` if it needs that: a position in a broadcast or a pad may pass every offset."""
        index = Index.of(index)
        if index not in self._emitted:
            self._emitted[index] = self._evaluate(index).cast(self._type_for(index), signed=True)
        return self._emitted[index]

    def _evaluate(self, index: Index) -> Val:
        """Emits the terms of an index. The constant is added last, where addressing can fold it."""

        def combined(build: Callable[..., ir.Value], *operands: Index | Atom | int) -> Val:
            values = same_width(*(self.exact(Index.of(x)) for x in operands), wide=self._type_for(index) == "i64")
            no_overflow = ir.Attribute.parse("#arith.overflow<nsw>")
            return Val(build(*(x.ir for x in unify(*values)), overflow_flags=no_overflow))

        match index.terms, index.constant:
            case [], number:
                return constant(number, self._type_for(index))
            case terms, number if number:
                return combined(arith.addi, Index(terms), number)
            case [(atom, 1)], _:
                return self._atom(atom)
            case [(atom, k)], _:
                return combined(arith.muli, atom, k)
        return combined(arith.addi, Index(index.terms[:-1]), Index(index.terms[-1:]))

    def _atom(self, atom: Atom) -> Val:
        if isinstance(atom, Variable):
            assert atom.name == LANE, f"{atom} is not in scope"
            return from_lanes([self.emit(Index.of(number)) for number in range(atom.high + 1)])
        operand = self.exact(atom.operand)
        if not isinstance(atom, Clamp):
            return binary(arith.divui if isinstance(atom, Quotient) else arith.remui, operand, atom.divisor)
        operand = binary(arith.maxsi, operand, atom.low) if atom.operand.low < atom.low else operand
        return binary(arith.minsi, operand, atom.high) if atom.operand.high > atom.high else operand

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        self._emitted = self._emitted.new_child()
        with ir.InsertionPoint(block):
            yield
        self._emitted = self._emitted.parents

    def loop(self, extent: int) -> Iterator[Index]:
        """Emits a loop. Use it in a `for` statement, whose body runs once and writes the loop's."""
        if extent == 1:
            yield Index()
        elif extent:
            op = scf.ForOp(*(self.emit(Index.of(number)).ir for number in (0, extent, 1)))
            with self._inside(op.body):
                yield self.variable(Val(op.induction_variable), extent)
                scf.yield_([])

    def fold(self, extent: int, carried: list[Val], step: Callable[[Index, list[Val]], list[Val]]) -> list[Val]:
        """Emits a loop that hands values on from each step to the next."""
        if extent < 2:
            return step(Index(), carried) if extent else carried
        op = scf.ForOp(*(self.emit(Index.of(number)).ir for number in (0, extent, 1)), [x.ir for x in carried])
        with self._inside(op.body):
            results = step(self.variable(Val(op.induction_variable), extent), list(map(Val, op.inner_iter_args)))
            scf.yield_([x.ir for x in results])
        return list(map(Val, op.results))

    def when_below(self, *limits: tuple[Index, int]) -> Iterator[None]:
        """Guards the body of a `for` statement: it runs where every index is below its limit, if that can be."""
        if any(index.low >= limit for index, limit in limits):
            return
        if not (tests := [self.emit(index) < limit for index, limit in limits if index.high >= limit]):
            yield
            return
        with self._inside(scf.IfOp(reduce(Val.__and__, tests).ir).then_block):
            yield
            scf.yield_([])

    def either(self, condition: Val) -> Iterator[bool]:
        """Emits a branch. Use it in a `for` statement, whose body writes the side for true and then that for false."""
        op = scf.IfOp(condition.ir, has_else=True)
        for truth, block in ((True, op.then_block), (False, op.else_block)):
            with self._inside(block):
                yield truth
                scf.yield_([])

    def choose(self, condition: Val, like: list[Val], branch: Callable[[bool], list[Val]]) -> list[Val]:
        """Emits a branch whose sides give values of the types in `like`."""
        op = scf.IfOp(condition.ir, [x.ir.type for x in like], has_else=True)
        for truth, block in ((True, op.then_block), (False, op.else_block)):
            with self._inside(block):
                scf.yield_([x.ir for x in branch(truth)])
        return list(map(Val, op.results))

    def vectors(self, number: Index, lanes: int, extent: int) -> Iterator[Index]:
        """Yields the indices in vector `number` of an axis: a full one or the shorter last, each under its guard."""
        full, rest = divmod(extent, lanes)
        for _ in self.when_below((number, full)):
            yield number * lanes + lane(lanes)
        for _ in self.when_below((number, full + 1), (full - number, 1)) if rest else ():
            yield lane(rest) + full * lanes

    def unless_past(self, index: Index, limit: int, value: Val, otherwise: float) -> Val:
        """Selects `value` where `index` is below `limit`, and `otherwise` elsewhere."""
        if index.high < limit:
            return value
        lanes = lanes_of(index)
        start, _ = index.partition(lambda atom, _: lanes_of(Index.of(atom)) == 1)
        together = limit % lanes == 0 and (start + index.constant).divisor % lanes == 0
        return select(self.emit(start + index.constant if together else index) < limit, value, otherwise)

    def load(self, buffer: ir.Value, offset: Index) -> Val:
        """Emits one load if the lanes lie close together, and one for each otherwise."""
        if (pattern := self._pattern(offset)) and (span := max(pattern[1]) + 1) <= 2 * len(pattern[1]):
            start, places = pattern
            if span == 1:
                return Val(memref.load(buffer, [self.emit(start).ir]))
            type = type_of(str(buffer.type.element_type), span)
            alignment = _alignment(buffer, start)
            if span & span - 1:  # LLVM widens such a load as far as it is aligned, which must not pass the end.
                alignment = gcd(alignment, _alignment(buffer, Index.of(buffer.type.shape[0])))
            loaded = vector.load(type, buffer, [self.emit(start).ir], alignment=alignment)
            return Val(loaded).shuffle(places)
        return from_lanes([Val(memref.load(buffer, [place.ir])) for place in self._each_lane(offset)])

    def store(self, value: Val, buffer: ir.Value, offset: Index) -> None:
        match self._pattern(offset):
            case start, [0]:
                memref.store(value[0].ir, buffer, [self.emit(start).ir])
            case start, places if places == list(range(len(places))):
                stored = value.splat(len(places)).ir
                vector.store(stored, buffer, [self.emit(start).ir], alignment=_alignment(buffer, start))
            case _:
                for number, place in enumerate(self._each_lane(offset)):
                    memref.store(value[number].ir, buffer, [place.ir])

    def _is_gathered(self, offset: Index) -> bool:
        return any(name.name != LANE and self.exact(name).lanes for name in offset.variables)

    def _pattern(self, offset: Index) -> tuple[Index, list[int]] | None:
        """Finds the least of the lanes' offsets and each lane's distance from it, if those distances are constants."""
        varying, uniform = offset.partition(lambda atom, _: lanes_of(Index.of(atom)) > 1)
        if self._is_gathered(offset) or len(varying.variables) > 1:
            return None
        places = [index.constant for index in _per_lane(varying)]
        return uniform + min(places), [place - min(places) for place in places]

    def _each_lane(self, offset: Index) -> list[Val]:
        if self._is_gathered(offset):
            offsets = self.emit(offset)
            return [offsets[number] for number in range(offsets.lanes or 1)]
        return list(map(self.emit, _per_lane(offset)))


def _per_lane(index: Index) -> Sequence[Index]:
    names = lane(lanes_of(index)).variables
    return [index.substitute(dict.fromkeys(names, Index.of(number))) for number in range(lanes_of(index))]


def same_width(*indices: Val, wide: bool = False) -> list[Val]:
    """Casts values from `Frame.exact` to one type: `i64` if any has it or if `wide`, and otherwise `index`."""
    wide = wide or any(x.element == "i64" for x in indices)
    return [x.cast("i64", signed=True) if wide else x for x in indices]


def _alignment(buffer: ir.Value, offset: Index) -> int:
    size = bits_of(str(buffer.type.element_type)) // 8
    return gcd(offset.divisor * size, LEAST_ALIGNMENT)


def distinct(count: int) -> list[ir.Attribute]:
    """Gives the attributes of a kernel's buffers: no result overlaps another buffer, and inputs are only read."""
    return [ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})] * count
