"""Inlines a scalar function at several points at once, and joins their neighbouring loads into vectors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import gcd

from mlir import ir

from nibble.graph.index import Index
from nibble.lowering.emit.frame import lane, lanes_of, per_lane
from nibble.lowering.emit.inlining import Inliner, Known
from nibble.lowering.emit.scalar_function import index_result
from nibble.lowering.emit.ssa import Val, bits_of, from_lanes
from nibble_dialects.kernel.operations import UNLESS_EMPTY
from nibble_runtime.errors import Error
from nibble_runtime.executable import LEAST_ALIGNMENT
from nibble_runtime.sizes import is_fixed


class CoalescingInliner(Inliner):
    """Loads ahead what a function would gather one element at a time, at `points` that give its indices.

    Where the points read an aligned run between them, that is one load. Calls then take their elements from registers.
    """

    def __init__(self, function: Inliner, points: Iterable[Sequence[Index]]) -> None:
        super().__init__(function.frame, function.function, function.buffers)
        self.held: dict[tuple[ir.Value, Index], Val] = {}
        wanted: defaultdict[tuple[ir.Value, Index], set[int]] = defaultdict(set)
        for buffer, offset in (load for point in points for load in self._loads(point)):
            is_vector = lanes_of(offset) > 1 and lanes_of(offset - lane(lanes_of(offset))) == 1
            for element in () if is_vector else per_lane(offset):
                if is_fixed(element.constant):
                    wanted[buffer, Index(element.terms)].add(element.constant)
        for (buffer, base), distances in wanted.items():
            self._hold(buffer, base, distances)

    def _loads(self, point: Sequence[Index]) -> Iterator[tuple[ir.Value, Index]]:
        """Lists the buffer and the offset of each unconditional load whose offset needs no data."""
        known = dict(zip(self.block.arguments, [*self.buffers, *point], strict=False))
        for op in (op.operation for op in self.block.operations):
            if not all(operand in known for operand in op.operands):
                continue
            operands = [known[operand] for operand in op.operands]
            if op.name == "memref.load" and len(operands) == 2 and UNLESS_EMPTY not in op.attributes:
                yield operands[0], operands[1]
            elif len(op.results) == 1 and isinstance(op.result.type, ir.IndexType):
                with suppress(Error):  # Inlining reports it, at its place.
                    known[op.result] = index_result(op, operands, self.symbols)

    def _hold(self, buffer: ir.Value, base: Index, distances: set[int]) -> None:
        widest = gcd(base.divisor, LEAST_ALIGNMENT * 8 // bits_of(str(buffer.type.element_type)))
        for start in sorted(distances):
            if (buffer, base + start) not in self.held:
                width = gcd(widest, start)
                while not distances.issuperset(range(start, start + width)):
                    width //= 2
                run = self.frame.load(buffer, base + start + lane(width))
                self.held |= {(buffer, base + start + i): run[i] for i in range(width)}

    def _step(self, op: ir.Operation, operands: list[Known]) -> Known | None:
        match op.name, operands:
            case "memref.load", [buffer, Index() as offset] if (buffer, per_lane(offset)[0]) in self.held:
                elements = [self.held[buffer, x] for x in per_lane(offset) if (buffer, x) in self.held]
                if len(elements) == lanes_of(offset):
                    return from_lanes(elements) if len(elements) > 1 else elements[0]
        return super()._step(op, operands)
