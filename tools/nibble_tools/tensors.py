"""Tensors on the command line, `NAME=FILE[:DTYPE:SHAPE]`, and the files that hold them."""

import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from nibble import Error
from nibble.graph import Array, ElementType, Shape
from nibble.programs.documents import fetch

_LAYOUT = re.compile(r"(?P<path>.+):(?P<type>\w+):(?P<lens>(?:[0-9]{1,20}(?:[x,][0-9]{1,20})*)?)", re.DOTALL)
_NPY_MAGIC = b"\x93NUMPY"
_MAX_STEM = 100


def split_name(word: str, names: Collection[str], role: str) -> tuple[str, str]:
    """Splits `NAME=REST` at the longest of `names` that fits, since names and paths may both hold `=`."""
    fitting = [name for name in names if word.startswith(f"{name}=")]
    if not fitting:
        listed = ", ".join(map(repr, names)) or "none"
        raise Error(f"--{role} {word!r} must be NAME=FILE with the name of an {role}; the {role}s are {listed}")
    name = max(fitting, key=len)
    return name, word[len(name) + 1 :]


def read_input(name: str, file_spec: str, wanted: Shape) -> Array:
    """Reads the tensor that a `FILE[:DTYPE:SHAPE]` names. Raw bytes default to the `wanted` layout."""
    path, stated = _split_layout(file_spec)
    source = fetch(path)
    content = source.read_bytes() if isinstance(source, Path) else source
    try:
        if content.startswith(_NPY_MAGIC) or path.endswith((".npy", ".npz")):
            array = _from_numpy(content, name, wanted.type)
        elif path.endswith(".pb"):
            array = _from_protobuf(content)
        else:
            array = _from_raw(content, stated or wanted)
        if stated and (array.dtype.name, array.shape) != (stated.type.dtype.name, stated.lens):
            raise Error(
                f"it holds {describe(array.dtype, array.shape)}, not {describe(stated.type.dtype, stated.lens)}"
            )
    except Error as error:
        raise Error(f"input {name!r}: {path}: {error}") from None
    return array


def read_inputs(file_spec: str, wanted: Mapping[str, Shape]) -> dict[str, Array]:
    """Reads an array for each input, all from one file. Only a `.npz` can hold several."""
    if len(wanted) > 1 and (missing := [name for name in wanted if name not in _members(file_spec)]):
        raise Error(f"{file_spec}: it must be a .npz with an array for every input, but has none for {missing[0]!r}")
    return {name: read_input(name, file_spec, shape) for name, shape in wanted.items()}


def _members(path: str) -> list[str]:
    source = fetch(path)
    with suppress(BadZipFile), ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]
    return []


def describe(dtype: np.dtype, lens: Iterable[int]) -> str:
    return f"{dtype.name}{list(lens)}"


def _split_layout(file_spec: str) -> tuple[str, Shape | None]:
    """Splits `FILE[:DTYPE:SHAPE]` into a path and a layout. A file that exists under the whole name wins."""
    with suppress(OSError):
        if (found := _LAYOUT.fullmatch(file_spec)) and not Path(file_spec).exists():
            return found["path"], Shape(ElementType.parse(found["type"]), map(int, re.findall("[0-9]+", found["lens"])))
    return file_spec, None


def _from_raw(content: bytes, shape: Shape) -> Array:
    if len(content) != (size := shape.elements * shape.type.size):
        raise Error(f"it has {len(content)} bytes, but {describe(shape.type.dtype, shape.lens)} takes {size}")
    if shape.type is ElementType.BOOL:
        return np.frombuffer(content, np.uint8).reshape(shape.lens) != 0
    return np.frombuffer(content, shape.type.dtype).reshape(shape.lens)


def _from_numpy(content: bytes, name: str, type: ElementType) -> Array:
    if not content.startswith((_NPY_MAGIC, b"PK")):
        raise Error("not in NumPy's format; give raw bytes under another suffix")
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        array = loaded if isinstance(loaded, np.ndarray) else np.asarray(loaded[_member(loaded.files, name)])
    except (Error, MemoryError):
        raise
    except Exception as error:  # NumPy's readers raise anything from `BadZipFile` to `TokenError` for a damaged file.
        raise Error(f"damaged, or not an array of numbers: {error}") from None
    is_opaque = array.dtype.kind == "V" and array.itemsize == type.size and _is_foreign(type.dtype)
    return array.view(type.dtype) if is_opaque else array


def _member(members: list[str], name: str) -> str:
    if name not in members and len(members) != 1:
        raise Error(f"it has no array {name!r}, only {', '.join(map(repr, members)) or 'none'}")
    return name if name in members else members[0]


def _from_protobuf(content: bytes) -> Array:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from onnx import TensorProto, numpy_helper

    try:
        tensor = TensorProto.FromString(content)
        if tensor.data_location == TensorProto.EXTERNAL:
            raise Error("the tensor's data must be in the file, not external")
        return numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise Error(f"not an ONNX TensorProto, or a damaged one: {error}") from None


def _is_foreign(dtype: np.dtype) -> bool:
    """Whether NumPy's format has no name for the type, as for bf16 and fp8, and so holds it as opaque bytes."""
    return dtype.isbuiltin != 1


def encode(array: Array, filename: str) -> bytes:
    """Encodes an array in NumPy's format if the name ends in `.npy`, and otherwise as raw bytes."""
    if not filename.endswith(".npy"):
        return array.tobytes()
    with io.BytesIO() as file:
        np.save(file, array.view(f"V{array.itemsize}") if _is_foreign(array.dtype) else array, allow_pickle=False)
        return file.getvalue()


def safe_file_names(names: Iterable[str]) -> Iterator[str]:
    """A `.npy` name for each of `names`. They stay in their folder, and differ even where case is ignored."""
    taken: set[str] = set()
    for name in names:
        stem = unique = re.sub(r"^[.-]|[^A-Za-z0-9_.-]", "_", name)[:_MAX_STEM] or "_"
        repeats = 0
        while unique.lower() in taken:
            repeats += 1
            unique = f"{stem}_{repeats}"
        taken.add(unique.lower())
        yield f"{unique}.npy"
