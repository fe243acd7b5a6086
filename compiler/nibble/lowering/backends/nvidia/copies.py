"""TMA and `cp.async`, by which an operand's tile reaches shared memory without passing through registers.

Either way the tile is made of rows of 128 bytes, whose chunks of 16 are permuted by the row's number.
"""

from dataclasses import dataclass

from nibble.graph.index import Index, variables
from nibble.lowering.backends.gpu.staging import CHUNK_BYTES, CHUNKS, ROW_BYTES
from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.backends.nvidia.instructions import STEP_BYTES, WARPGROUP
from nibble.lowering.emit.inlining import Inliner
from nibble.lowering.emit.scalar_function import ScalarFunction
from nibble.lowering.emit.ssa import Val, bits_of, constant, select, type_of
from nibble_runtime.executable import TENSOR_MAP_BYTES, TensorMap
from nibble_runtime.sizes import proved

Extents = tuple[int, int, int]
"""The batch, the rows and k of an operand."""

MOST_TMA_AXES = 5
TMA_ALIGNMENT = 16


@dataclass(frozen=True)
class TmaTensor:
    """The operand as a strided tensor, innermost axis first: k and the rows in either order, then the batch's."""

    along_k: bool
    start: int
    """The offset of the first element, in elements as the strides are."""
    strides: tuple[int, ...]
    batch: tuple[Index, ...]
    """The coordinates on the batch's axes."""


def tma_tensor(offset: Index, row: Index, k: Index, element_bytes: int) -> TmaTensor | None:
    """Recovers the tensor from the `offset` of its element at the variables `row` and `k`, if TMA can walk it."""
    inner, outer = offset.partition(lambda atom, _: bool(Index.of(atom).variables & (row + k).variables))
    coefficients = {Index.of(atom): stride for atom, stride in inner.terms}
    along_k = coefficients.get(k) == 1
    first, second = (k, row) if along_k else (row, k)
    unit = TMA_ALIGNMENT // element_bytes
    matrix = coefficients.pop(first, 0), coefficients.pop(second, 0 if second.terms else unit)
    strides = (*matrix, *(stride for _, stride in outer.terms))
    aligned = (
        all(stride and proved(stride >= 0) and stride % unit == 0 for stride in strides[1:])
        and outer.constant % unit == 0
    )
    if coefficients or strides[0] != 1 or not aligned or len(strides) > MOST_TMA_AXES:
        return None
    return TmaTensor(along_k, outer.constant, strides, tuple(Index.of(atom) for atom, _ in outer.terms))


def loaded_tensor(function: ScalarFunction, extents: Extents) -> TmaTensor | None:
    """Recovers the tensor that a scalar function loads from. Its batch is that of `variables("p", extents)`."""
    if not function.only_loads or function.is_conditional:
        return None
    _, row, k = point = variables("p", extents)
    return tma_tensor(function.offset(*point), row, k, bits_of(function.element) // 8)


@dataclass
class AsyncCopy:
    """Copies `rows` rows at a time, of an operand with these `extents`."""

    frame: NvidiaFrame
    element: Inliner
    extents: Extents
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
        """Builds a `wgmma` descriptor for each 32 bytes of k, in the tile or its part from `address` on."""
        first = instructions.descriptor(address, self.depth * ROW_BYTES)
        stride = STEP_BYTES if self.along_k else self.depth * STEP_BYTES
        return [first + step * stride // CHUNK_BYTES for step in range(ROW_BYTES // STEP_BYTES)]


@dataclass
class TmaCopy(AsyncCopy):
    """One thread asks TMA for boxes of the operand. Past the operand's edges they hold zeros."""

    def __post_init__(self) -> None:
        tensor = loaded_tensor(self.element, self.extents)
        assert tensor
        self.batch, self.along_k = tensor.batch, tensor.along_k
        size, (_, rows, depth) = ROW_BYTES // self.depth, self.extents
        lens = (*((depth, rows) if self.along_k else (rows, depth)), *(index.high + 1 for index in self.batch))
        box = (self.depth, self.rows if self.along_k else self.depth, *[1] * len(self.batch))
        strides, argument = tuple(stride * size for stride in tensor.strides), self.element.loaded_buffer.arg_number
        table, number = self.frame.tensor_map(TensorMap(argument, tensor.start * size, lens, strides, box))
        self.map = instructions.advance(table, number * TENSOR_MAP_BYTES, type_of("i8"))

    def start(self, address: Val, batch: Index, row: Index, k: Index, barrier: Val) -> None:
        batches = [index.substitute(dict.fromkeys(index.variables, batch)) for index in self.batch]
        for first in range(0, self.rows, self.rows if self.along_k else self.depth):
            corner = [*((k, row) if self.along_k else (row + first, k)), *batches]
            instructions.copy_tensor(address + first * ROW_BYTES, self.map, list(map(self.frame.emit, corner)), barrier)


class ChunkCopy(AsyncCopy):
    """Each thread of a warpgroup copies chunks with `cp.async` from its own addresses, as a convolution needs."""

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
