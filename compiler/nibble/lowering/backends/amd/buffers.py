"""AMD's buffer loads, for operands that are only read.

An address is a descriptor, an offset for the lane and an offset for the wave. The step along K goes into the last, so
a loop computes no addresses in its vector registers. A lane whose offset is past the buffer's end gets zeros, which
serves for padding and for the end of K.
"""

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import rocdl

from nibble.graph.index import Index
from nibble.lowering.backends.amd.packing import LARGEST_BUFFER
from nibble.lowering.backends.gpu.staging import CHUNKS, OperandSource, StagedTile
from nibble.lowering.backends.gpu.workgroup import require_runs
from nibble.lowering.emit.ssa import Val, bits_of, constant, pointer_to, select, type_of
from nibble.lowering.schedules.schedule import Functions, require
from nibble.targets.description import AmdGpu
from nibble_dialects.kernel import forms
from nibble_runtime.sizes import proved


@dataclass(frozen=True)
class BufferAddress:
    descriptor: ir.Value
    by_lane: Val
    by_wave: Val


def verify_buffer_loads(name: str, operand: forms.Operand, functions: Functions) -> None:
    require_runs(name, operand, functions)
    for function in map(functions, (operand.element, *operand.scales)):
        size = function.loaded_buffer.type.shape[0] * bits_of(function.element) // 8
        require(size <= LARGEST_BUFFER, f"at most {LARGEST_BUFFER} bytes in {name}, unless it is staged", size)


def locate(source: OperandSource, step: Index, depth: int, row: Index, k: Index) -> BufferAddress:
    """Addresses the run at `k` within `step`, which is `depth` deep. Where it is zeros, it is out of bounds."""
    frame = source.element.frame
    assert isinstance(frame.target, AmdGpu)
    step = frame.variable(frame.emit(step), step.high + 1)  # Opaque, so that none of it moves to the lane's offset.
    point = source.batch, row, step * depth + k
    buffer, offset = source.element.source(*point)
    element_bytes = bits_of(source.element.element) // 8
    by_wave, rest = (offset * element_bytes).partition(lambda atom, _: Index.of(atom).variables <= step.variables)
    if not (proved(by_wave.low >= 0) and proved(rest.low >= 0)):
        by_wave, rest = Index(), by_wave + rest
    size = buffer.type.shape[0] * element_bytes
    by_lane, valid = frame.emit(rest).cast("i32"), constant(size, "i64")
    if source.depth % depth:
        by_lane = frame.unless_past(point[2], source.depth, by_lane, LARGEST_BUFFER)
    else:  # K ends for all lanes at once, so the buffer is made empty instead.
        valid = frame.unless_past(step, source.depth // depth, valid, 0)
    if (is_loaded := source.element.condition(*point)) is not None:
        by_lane = select(is_loaded, by_lane, LARGEST_BUFFER)
    fields = constant(0, "i16"), valid, constant(frame.target.buffer_format, "i32")
    descriptor = rocdl.make_buffer_rsrc(type_of("!llvm.ptr<8>"), pointer_to(buffer), *(x.ir for x in fields))
    return BufferAddress(descriptor, by_lane, frame.emit(by_wave).cast("i32"))


class BufferedTile(StagedTile):
    """A tile that reaches the registers by buffer loads."""

    def _fetch_slab(self, step: Index, slab: int) -> list[Val]:
        k = (self.thread % CHUNKS + slab * CHUNKS) * self.chunk
        rows = [self.source.row(self._row(i)) for i in range(self.share)]
        return [_load_chunk(locate(self.source, step, self.depth, row, k)) for row in rows]


def _load_chunk(address: BufferAddress) -> Val:
    offsets, cached = (address.by_lane.ir, address.by_wave.ir), constant(0, "i32").ir
    return Val(rocdl.raw_ptr_buffer_load(type_of("i32", 4), address.descriptor, *offsets, cached))
