"""A tree of maps, lists, numbers, strings and bytes, as MIGraphX puts it in JSON and in msgpack."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from nibble.text.files import decode
from nibble_runtime.errors import Error

T = TypeVar("T")
Tree = dict[str, Any]

MAX_CHUNK_BYTES = (1 << 32) - 2

_KINDS = {dict: "a map", list: "a list", str: "a string", int: "a whole number"}


@dataclass(frozen=True)
class Blob:
    data: memoryview

    def chunks(self) -> list[memoryview]:
        return [self.data[start : start + MAX_CHUNK_BYTES] for start in range(0, len(self.data) or 1, MAX_CHUNK_BYTES)]


def to_json(tree: Tree) -> str:
    try:
        return json.dumps(tree, default=lambda x: {"bytes": list(x.data)}, sort_keys=True, allow_nan=False) + "\n"
    except ValueError:
        raise Error("an attribute is infinite or NaN, which JSON cannot hold; write msgpack instead") from None


def to_msgpack(tree: Tree) -> bytes:
    import msgpack

    try:
        return msgpack.packb(tree, default=_chunks)
    except (OverflowError, UnicodeError) as error:
        raise Error(f"msgpack cannot hold a name or an attribute of this program: {error}") from None


def _chunks(item: object) -> list[memoryview]:
    if not isinstance(item, Blob):
        raise OverflowError(f"{item} has more than 64 bits")
    return item.chunks()


def from_json(content: bytes) -> Tree:
    try:
        return _root(json.loads(decode(content)))
    except RecursionError:
        raise Error("the JSON nests too deeply") from None
    except ValueError as error:
        raise Error(f"not valid JSON: {error}") from None


def from_msgpack(content: bytes) -> Tree:
    import msgpack

    try:
        return _root(msgpack.unpackb(content, ext_hook=_refuse_extension))
    except (ValueError, msgpack.UnpackException) as error:
        raise Error(f"not valid msgpack, or cut short: {str(error) or type(error).__name__}") from None


def _refuse_extension(code: int, data: bytes) -> None:
    raise Error(f"MIGraphX's msgpack has no extension types, but this holds one of type {code}")


def _root(tree: object) -> Tree:
    if not isinstance(tree, dict):
        raise Error(f"a file of MIGraphX's holds one map, not {type(tree).__name__}")
    return tree


def is_blank(item: object) -> bool:
    """Whether `item` is one of the things that MIGraphX writes for a field that holds nothing."""
    return item is None or item == [] or item == {}


def field(tree: Tree, key: str, kind: type[T]) -> T:
    """The entry `key`, which must be of type `kind`. A map or a list may be blank or missing."""
    item = tree.get(key)
    if kind in (dict, list) and is_blank(item):
        return kind()
    if not isinstance(item, kind):
        raise Error(f"{key!r} must be {_KINDS[kind]}, not {type(item).__name__ if key in tree else 'missing'}")
    return item


def items(tree: Tree, key: str, kind: type[T]) -> list[T]:
    listed = field(tree, key, list)
    if wrong := [item for item in listed if not isinstance(item, kind)]:
        raise Error(f"each of {key!r} must be {_KINDS[kind]}, not {type(wrong[0]).__name__}")
    return listed


def binary(tree: Tree, key: str) -> bytes:
    match tree.get(key):
        case bytes() as data:
            return data
        case list() as chunks if all(isinstance(chunk, bytes) for chunk in chunks):
            return b"".join(chunks)
        case {"bytes": list() as numbers}:
            try:
                return bytes(numbers)
            except (TypeError, ValueError):
                raise Error(f"the bytes of {key!r} must be whole numbers from 0 to 255") from None
        case item if is_blank(item):
            return b""
    raise Error(f"{key!r} must be binary data")
