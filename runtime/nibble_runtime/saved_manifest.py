"""An executable as the JSON of a saved program's manifest, and back. What is read is checked before it is believed."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TypeVar

import numpy as np

from nibble_runtime.buffers import size_of
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.errors import Error
from nibble_runtime.executable import (
    ALIGNMENT,
    Batch,
    Buffer,
    Executable,
    Kernel,
    Launch,
    Platform,
    Space,
    Tensor,
    TensorMap,
)

T = TypeVar("T")
Choice = TypeVar("Choice", bound=StrEnum)

Store = Callable[[Array], str]
"""Puts bytes in the archive, and gives the member's name."""

Fetch = Callable[[str], Array]


def describe(executable: Executable, store: Store) -> dict[str, object]:
    launches = zip(executable.launches, executable.kernel_numbers, strict=True)
    return {
        "platform": executable.platform.value,
        "chip": executable.chip,
        "features": executable.features,
        "inputs": list(map(_describe_tensor, executable.inputs)),
        "outputs": list(map(_describe_tensor, executable.outputs)),
        "constants": list(map(store, executable.constants)),
        "arena": executable.arena,
        "kernels": [_describe_kernel(kernel, store) for kernel in executable.kernels],
        "launches": [_describe_launch(launch, number - 1) for launch, number in launches],
        "batch": executable.batch and asdict(executable.batch),
    }


def _describe_tensor(tensor: Tensor) -> dict[str, object]:
    return {
        "name": tensor.name,
        "type": tensor.type.spelling,
        "lens": tensor.lens,
        "strides": tensor.strides,
        "index_limit": tensor.index_limit,
    }


def _describe_kernel(kernel: Kernel, store: Store) -> dict[str, object]:
    code = store(np.frombuffer(kernel.code, np.uint8))
    described = asdict(kernel) | {"code": code}
    if not kernel.maps_by_value:
        del described["maps_by_value"]  # The key is not in version 1.
    return described


def _describe_launch(launch: Launch, kernel: int) -> dict[str, object]:
    arguments = [{"space": b.space.value, "place": b.place, "size": b.size} for b in launch.arguments]
    results = {"results": launch.results} if launch.results > 1 else {}  # The key is not in version 1.
    return {"kernel": kernel, "arguments": arguments, "origins": launch.origins, **results}


@dataclass(frozen=True)
class Field:
    """A JSON value that knows its place in the manifest, and refuses to be read as what it is not."""

    value: object
    path: str = "manifest"

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            raise self.error("an object")
        return Field(self.value.get(key), f"{self.path}.{key}")

    def each(self, read: Callable[["Field"], T]) -> tuple[T, ...]:
        if not isinstance(self.value, list):
            raise self.error("a list")
        return tuple(read(Field(item, f"{self.path}[{place}]")) for place, item in enumerate(self.value))

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("a string")
        return self.value

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.error("true or false")
        return self.value

    def count(self, below: int = 1 << 63) -> int:
        if type(self.value) is not int or not 0 <= self.value < below:
            raise self.error(f"a whole number from 0 to {below - 1}")
        return self.value

    def choice(self, options: type[Choice]) -> Choice:
        if self.value not in list(options):
            raise self.error(f"one of {', '.join(options)}")
        return options(self.text())

    def error(self, wanted: str) -> Error:
        return Error(f"{self.path} must be {wanted}, not {self.value!r:.80}")


def restore(field: Field, fetch: Fetch) -> Executable:
    inputs, outputs = field["inputs"].each(_tensor), field["outputs"].each(_tensor)
    constants = field["constants"].each(lambda name: fetch(name.text()))
    arena = field["arena"].count()
    kernels = field["kernels"].each(lambda kernel: _kernel(kernel, fetch))
    sizes = {
        Space.INPUT: list(map(size_of, inputs)),
        Space.OUTPUT: list(map(size_of, outputs)),
        Space.CONSTANT: [constant.nbytes for constant in constants],
    }

    def launch(entry: Field) -> Launch:
        arguments = entry["arguments"].each(lambda buffer: _buffer(buffer, arena, sizes))
        if (results := entry["results"].optional(lambda field: field.count(len(arguments) + 1))) == 0:
            raise entry["results"].error("positive")
        kernel = kernels[entry["kernel"].count(len(kernels))]
        return Launch(kernel, arguments, entry["origins"].each(Field.text), results or 1)

    return Executable(
        platform=field["platform"].choice(Platform),
        chip=field["chip"].text(),
        features=field["features"].each(Field.text),
        inputs=inputs,
        outputs=outputs,
        constants=constants,
        arena=arena,
        launches=field["launches"].each(launch),
        batch=field["batch"].optional(lambda batch: _batch(batch, inputs, outputs)),
    )


def _batch(field: Field, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Batch:
    if not (size := field["size"].count()):
        raise field["size"].error("positive")
    if 0 in (pads := field["pads"].each(lambda smaller: smaller.count(size))):
        raise field["pads"].error("positive")
    return Batch(size, _axes(field["input_axes"], inputs), _axes(field["output_axes"], outputs), pads)


def _axes(field: Field, tensors: tuple[Tensor, ...]) -> tuple[int | None, ...]:
    if len(axes := field.each(lambda axis: axis)) != len(tensors):
        raise field.error(f"a list of {len(tensors)}")
    ranks = [len(tensor.lens) for tensor in tensors]
    return tuple(None if axis.value is None else axis.count(rank) for axis, rank in zip(axes, ranks, strict=True))


def _tensor(field: Field) -> Tensor:
    lens, strides = field["lens"].each(Field.count), field["strides"].each(Field.count)
    if len(strides) != len(lens):
        raise field["strides"].error(f"a list of {len(lens)}")
    type = ElementType.parse(field["type"].text())
    return Tensor(field["name"].text(), type, lens, strides, field["index_limit"].optional(Field.count))


def _kernel(field: Field, fetch: Fetch) -> Kernel:
    code = fetch(field["code"].text()).tobytes()
    sizes = field["grid"].count(), field["block"].count(), field["shared"].count()
    maps = field["maps"].optional(lambda maps: maps.each(_tensor_map)) or ()
    return Kernel(field["symbol"].text(), code, *sizes, maps, field["maps_by_value"].optional(Field.flag) or False)


def _tensor_map(field: Field) -> TensorMap:
    lens, strides, box = (field[key].each(Field.count) for key in ("lens", "strides", "box"))
    if not 0 < len(lens) == len(strides) == len(box):
        raise field.error("a tensor map with a length, a stride and a box side for each axis")
    return TensorMap(field["argument"].count(), field["start"].count(), lens, strides, box)


def _buffer(field: Field, arena: int, sizes: dict[Space, list[int]]) -> Buffer:
    space = field["space"].choice(Space)
    if space is Space.ARENA:
        place = field["place"].count(arena + 1)
        if place % ALIGNMENT:
            raise field["place"].error(f"a multiple of {ALIGNMENT}")
        room = arena - place
    else:
        place = field["place"].count(len(sizes[space]))
        room = sizes[space][place]
    return Buffer(space, place, field["size"].count(room + 1))
