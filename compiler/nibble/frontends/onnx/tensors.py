"""Turns stored tensors into literals. Raw bytes are viewed in place, and external files are memory-mapped."""

import mmap
from contextlib import suppress
from dataclasses import dataclass, field
from os import SEEK_CUR
from os.path import normpath, realpath
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper
from onnx.external_data_helper import set_external_data

from nibble.builders.limits import check_computed
from nibble.frontends.onnx.report import text_of
from nibble.frontends.onnx.types import CARRIERS, as_data_type, bit_width, element_type
from nibble.graph import Array, ElementType, Shape, Value, ops
from nibble.graph.value import literal
from nibble_runtime.errors import Error

MIN_HELD_BYTES = 1 << 16
"""The size from which `TensorReader.hold` takes a tensor's bytes out of its proto."""


@dataclass(frozen=True)
class TensorReader:
    folder: Path | None
    """Where external data lies; None for a model that came without a path."""

    link_folder: Path | None = None
    """Where the model's file really is, if it is a link. Download caches link a model and its data into one store."""

    _files: dict[Path, Array] = field(default_factory=dict)
    _held: dict[str, Array] = field(default_factory=dict)
    _spilled: list[mmap.mmap] = field(default_factory=list)

    def hold(self, tensor: TensorProto) -> None:
        """Takes the raw bytes out of a large tensor, which then names them as external data that only this can find."""
        if tensor.data_location != TensorProto.EXTERNAL and len(raw := tensor.raw_data) >= MIN_HELD_BYTES:
            location = f"\0{len(self._held)}"  # No file has such a name.
            self._held[location] = np.frombuffer(raw, np.uint8)
            set_external_data(tensor, location, length=len(raw))
            tensor.ClearField("raw_data")

    def spill(self) -> None:
        """Moves the held bytes to an unnamed file, and maps that. Where no file can be written, they stay."""
        with suppress(OSError), TemporaryFile() as file:
            starts = {}
            for location, data in self._held.items():
                starts[location] = file.seek(-file.tell() % mmap.PAGESIZE, SEEK_CUR)
                file.write(data.data)
            file.flush()
            if starts:
                self._spilled.append(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                for location, start in starts.items():
                    self._held[location] = np.frombuffer(mapping, np.uint8, self._held[location].size, start)

    def evict(self) -> None:
        """Gives up the memory of what was spilled, until it is next read."""
        for mapping in self._spilled:
            mapping.madvise(mmap.MADV_DONTNEED)

    def read(self, tensor: TensorProto) -> Value:
        shape = Shape(element_type(tensor.data_type), tensor.dims)
        if tensor.data_location == TensorProto.EXTERNAL:
            value = _from_bytes(self._external_bytes(tensor, shape), tensor.data_type, shape)
        elif tensor.HasField("raw_data"):
            value = _from_bytes(np.frombuffer(tensor.raw_data, np.uint8), tensor.data_type, shape)
        else:
            value = _from_numbers(tensor, shape)
        return as_data_type(value, tensor.data_type)

    def read_sparse(self, tensor: SparseTensorProto) -> Value:
        shape = Shape(element_type(tensor.values.data_type), tensor.dims)
        check_computed(shape.elements, "a sparse tensor")
        dense = np.zeros(shape.lens, shape.type.dtype)
        try:
            values, indices = map(numpy_helper.to_array, map(self.inline, (tensor.values, tensor.indices)))
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape.lens)] = values
        except (ValueError, IndexError, TypeError, KeyError) as error:
            raise Error(f"the sparse tensor is malformed: {error}") from None
        return as_data_type(literal(dense), tensor.values.data_type)

    def inline(self, tensor: TensorProto) -> TensorProto:
        """`tensor`, or a copy that holds its external data."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return tensor
        raw = self._external_bytes(tensor, Shape(element_type(tensor.data_type), tensor.dims)).tobytes()
        return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)

    def _external_bytes(self, tensor: TensorProto, shape: Shape) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = text_of(entries.get("location", ""))
        data = self._held[location] if location in self._held else self._map(location)
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", _byte_count(tensor.data_type, shape)))
        except ValueError:
            raise Error(f"the offset and length of external data must be numbers, not {entries}") from None
        if min(offset, length) < 0 or offset + length > data.size:
            raise Error(f"bytes {offset} to {offset + length} lie outside {location!r}, which has {data.size}")
        return data[offset : offset + length]

    def _map(self, location: str) -> Array:
        path = self._locate(location)
        if path not in self._files:
            try:
                if not path.is_file():
                    raise Error(f"the external data file {str(path)!r} does not exist")
                with path.open("rb") as file:
                    data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
            except OSError as error:
                raise Error(f"cannot read the external data file {str(path)!r}: {error.strerror}") from None
            self._files[path] = np.frombuffer(data, np.uint8)
        return self._files[path]

    def _locate(self, location: str) -> Path:
        if self.folder is None:
            raise Error(f"the data is in the file {location!r}; give external_data_path to say in which folder")
        if "\0" not in location and not Path(location).is_absolute() and not normpath(location).startswith("../"):
            path = Path(realpath(self.folder / location))
            if any(path.is_relative_to(realpath(home)) for home in (self.folder, self.link_folder) if home):
                return path
        raise Error(f"the external data path {location!r} leaves the model's folder")


def _byte_count(code: int, shape: Shape) -> int:
    return -(-shape.elements * bit_width(code) // 8)


def _from_bytes(data: Array, code: int, shape: Shape) -> Value:
    if data.size != (wanted := _byte_count(code, shape)):
        raise Error(f"lengths {list(shape.lens)} take {wanted} bytes, but the tensor holds {data.size}")
    if code == TensorProto.FLOAT4E2M1:
        return _packed_fp4(data, shape)
    if code in CARRIERS:
        return literal(_unpack_integers(data, bit_width(code), shape))
    array = data != 0 if shape.type is ElementType.BOOL else data.view(shape.type.dtype)
    return literal(np.require(array, requirements="A").reshape(shape.lens))


def _packed_fp4(data: Array, shape: Shape) -> Value:
    """An fp4 literal whose bytes stay packed. Rows of odd length share bytes, so are unpacked as one long row."""
    if shape.rank and shape.lens[-1] % 2 == 0:
        return ops.UnpackFp4()(literal(data.reshape(*shape.lens[:-1], shape.lens[-1] // 2), ElementType.FP4X2))
    return ops.UnpackFp4()(literal(data, ElementType.FP4X2)).slice(0, 0, shape.elements).reshape(shape.lens)


def _unpack_integers(data: Array, bits: int, shape: Shape) -> Array:
    """Unpacks sub-byte integers. Each moves to the top of its byte and back down, which extends its sign."""
    at_top = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (at_top.view(shape.type.dtype) >> 8 - bits).ravel()[: shape.elements].reshape(shape.lens)


def _from_numbers(tensor: TensorProto, shape: Shape) -> Value:
    if tensor.data_type in CARRIERS:
        return _from_bytes(np.array(tensor.int32_data).astype(np.uint8), tensor.data_type, shape)
    try:
        return literal(numpy_helper.to_array(tensor), shape.type)
    except ValueError:
        raise Error(f"the tensor does not hold the {shape.elements} values of lengths {list(shape.lens)}") from None
