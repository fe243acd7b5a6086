"""The side file of an MLIR stage: the weights, and after them the text of the fused graph, which is the reference."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nibble import text
from nibble.graph import Array, Module, Shape
from nibble.plan.checks import within
from nibble.plan.fusing import graph_of_listing
from nibble.plan.ir import Constant, Plan
from nibble.targets import Target
from nibble.text.files import check_crc32, map_side_file, side_path, write_side_file
from nibble.text.literals import MAX_INLINE_ELEMENTS, DataBlock, slice_of_data
from nibble_runtime.errors import Error


@dataclass(frozen=True)
class SideFile:
    """How a text refers to its side file, which lies in the same folder."""

    file: str
    crc32: int
    graph: int
    """The offset of the fused graph's text, which runs to the end of the file."""


@dataclass(frozen=True, eq=False)
class SideData:
    """The contents of a side file."""

    block: DataBlock
    graph: int

    @staticmethod
    def of(fused: Module, target: Target) -> "SideData":
        lines, block = text.render(text.Listing(fused, "fused", str(target)))
        return SideData(block, block.add(np.frombuffer(lines.encode(), np.uint8)))

    def placing(self, plan: Plan) -> Plan:
        """`plan`, which is that of the same graph, with an offset in place of the data of each large constant."""

        def placed(x: Constant) -> Constant:
            if x.data is None or x.data.size <= MAX_INLINE_ELEMENTS:
                return x
            return replace(x, data=None, offset=self.block.add(x.data))

        return replace(plan, constants=tuple(map(placed, plan.constants)))

    @cached_property
    def _crc32(self) -> int:
        return self.block.checksum()

    def beside(self, path: Path) -> SideFile:
        """How the text in `path` refers to it."""
        return SideFile(side_path(path).name, self._crc32, self.graph)

    def write_beside(self, path: Path) -> None:
        write_side_file(self.block, path)


class MappedSideFile:
    """A side file whose checksum has matched."""

    def __init__(self, stated: SideFile, folder: Path) -> None:
        self.stated, self._bytes = stated, map_side_file(folder, stated.file)
        check_crc32(self._bytes, stated.crc32)

    def contents(self) -> SideData:
        (block := DataBlock()).add(self._bytes)
        return SideData(block, self.stated.graph)

    def reference(self) -> Module:
        """The fused graph from which the text was first made. It keeps its kernels for any target, as the text does."""
        lines = self._bytes[self.stated.graph :].tobytes().decode(errors="replace")
        return graph_of_listing(replace(text.parse(lines, self.stated.file, data=self._bytes), target=None))

    def constant(self, offset: int, shape: Shape) -> Array:
        return slice_of_data(self._bytes[: self.stated.graph], offset, shape)


def with_weights(plan: Plan, side: MappedSideFile | None) -> Plan:
    """`plan` with the data of every constant. Raises `PlanError`."""
    constants = list(plan.constants)
    for position, x in enumerate(constants):
        if x.offset is not None:
            with within("constants", position, subject=f"constant {x.name!r}:"):
                if side is None:
                    raise Error("its values are in a side file, and the text names none; write the text with -o")
                constants[position] = replace(x, data=side.constant(x.offset, x.shape))
    return replace(plan, constants=tuple(constants))
