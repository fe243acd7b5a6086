"""The two ways in which an operand's tile reaches shared memory without passing through registers.

Either way the tile is made of rows of 128 bytes, whose chunks of 16 are permuted by the row's number.
"""

from dataclasses import dataclass

from nibble.graph.index import Index, Point, variables
from nibble.lowering.backends.gpu.frame import GpuFrame
from nibble.lowering.backends.gpu.plan import ROW_BYTES
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.instructions import STEP_BYTES, WARPGROUP
from nibble.lowering.backends.nvidia.tma import Box, find_box
from nibble.lowering.emit.inlining import Inliner
from nibble.lowering.emit.ssa import Val, bits_of, constant, select, type_of
from nibble_runtime.errors import Error
from nibble_runtime.executable import TENSOR_MAP_BYTES, TensorMap


@dataclass
class Copy:
    """`rows` rows at a time, of an operand with these `extents`: batch, rows and k."""

    frame: GpuFrame
    element: Inliner
    extents: tuple[int, int, int]
    rows: int

    along_k = True

    @property
    def size(self) -> int:
        return self.rows * ROW_BYTES

    @property
    def depth(self) -> int:
        """The elements in 128 bytes."""
        return 8 * ROW_BYTES // bits_of(self.element.element)

    def descriptors(self, address: Val) -> list[Val]:
        """For each 32 bytes of k, in the tile or the part of it that starts at `address`."""
        first = instructions.descriptor(address, self.depth * ROW_BYTES)
        stride = STEP_BYTES if self.along_k else self.depth * STEP_BYTES
        return [first + step * stride // CHUNK_BYTES for step in range(ROW_BYTES // STEP_BYTES)]


class BoxCopy(Copy):
    """One thread asks the copy engine, which gives zeros past the operand's edges."""

    def describe(self, place: int, box: Box, point: Point) -> None:
        self.box, self.point, self.along_k = box, point, box.along_k
        size, (_, rows, depth) = ROW_BYTES // self.depth, self.extents
        lens = (*((depth, rows) if box.along_k else (rows, depth)), *(index.high + 1 for index in box.batch))
        shape = (self.depth, self.rows if box.along_k else self.depth, *[1] * len(box.batch))
        strides = tuple(stride * size for stride in box.strides)
        table, number = self.frame.tensor_map(TensorMap(place, box.start * size, lens, strides, shape))
        self.map = instructions.advance(table, number * TENSOR_MAP_BYTES, type_of("i8"))

    def start(self, address: Val, batch: Index, row: Index, k: Index, barrier: Val) -> None:
        batches = [index.substitute(dict.fromkeys(self.point[0].variables, batch)) for index in self.box.batch]
        for first in range(0, self.rows, self.rows if self.along_k else self.depth):
            corner = [*((k, row) if self.along_k else (row + first, k)), *batches]
            instructions.copy_box(address + first * ROW_BYTES, self.map, list(map(self.frame.emit, corner)), barrier)


class ChunkCopy(Copy):
    """Each thread of a warpgroup copies chunks from addresses of its own, as the patches of a convolution need."""

    def start(self, address: Val, batch: Index, row: Index, k: Index, thread: Index) -> None:
        frame, (_, rows, depth), chunk = self.frame, self.extents, self.depth // CHUNKS
        number, column = thread // CHUNKS, k // chunk + thread % CHUNKS
        swizzled = (frame.emit(thread % CHUNKS) ^ frame.emit(number % CHUNKS)) * CHUNK_BYTES
        for first in range(0, self.rows, WARPGROUP // CHUNKS):
            point = batch, (row + number + first).clamp(0, rows - 1), column.clamp(0, depth // chunk - 1) * chunk
            buffer, offset = self.element.source(*point)
            size = frame.unless_past(column, depth // chunk, constant(CHUNK_BYTES, "i32"), 0)
            if (inside := self.element.condition(*point)) is not None:
                size = select(inside, size, 0)
            destination = address + frame.emit((number + first) * ROW_BYTES) + swizzled
            instructions.copy_chunk(destination, instructions.global_pointer(buffer, frame.emit(offset)), size)


def copy_for(frame: GpuFrame, element: Inliner, extents: tuple[int, int, int], rows: int) -> BoxCopy | ChunkCopy:
    _, row, k = point = variables("p", extents)
    buffer, offset = element.source(*point)
    if element.is_conditional or not (box := find_box(offset, row, k, bits_of(element.element) // 8)):
        return ChunkCopy(frame, element, extents, rows)
    copy = BoxCopy(frame, element, extents, rows)
    if not box.along_k and rows % copy.depth:
        raise Error(f"an operand that runs across k needs a multiple of {copy.depth} rows in a tile, not {rows}")
    copy.describe(element.buffers.index(buffer), box, point)
    return copy
