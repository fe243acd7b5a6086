"""The inputs that the command line gives, from files or filled with one number."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nibble import Error
from nibble.frontends.migraphx import read_argument
from nibble.graph import Array, Shape
from nibble_tools.tensors import read_input, split_name

Shapes = Mapping[str, Shape]


class GivenInputs:
    """The inputs that options name, read in two steps: some fix open lengths, and others come of trimming the model."""

    def __init__(self, arguments: Namespace) -> None:
        self.arrays: dict[str, Array] = {}
        self._words: list[str] = list(getattr(arguments, "input", ()))
        self._saved: list[tuple[str, Path]] = list(getattr(arguments, "load_arg", ()))
        self._fills = [getattr(arguments, f"fill{number}", ()) for number in (0, 1)]

    def read_files_for(self, shapes: Shapes) -> dict[str, Array]:
        """Reads the files of the inputs in `shapes`, and leaves the others for later."""
        for word in [word for word in self._words if word.startswith(tuple(f"{name}=" for name in shapes))]:
            name, file_spec = split_name(word, shapes, "input")
            self._add(name, read_input(name, file_spec, shapes[name]))
            self._words.remove(word)
        for name, path in [entry for entry in self._saved if entry[0] in shapes]:
            self._add(name, _saved_argument(path, shapes[name]))
            self._saved.remove((name, path))
        return self.arrays

    def read_all(self, shapes: Shapes) -> dict[str, Array]:
        self.read_files_for(shapes)
        for word in self._words:
            split_name(word, shapes, "input")
        for name, _ in self._saved:
            _check_name("--load-arg", name, shapes)
        for number, names in enumerate(self._fills):
            for name in names:
                _check_name(f"--fill{number}", name, shapes)
                self._add(name, np.full(shapes[name].lens, number, shapes[name].type.dtype))
        return self.arrays

    def _add(self, name: str, array: Array) -> None:
        if self.arrays.setdefault(name, array) is not array:
            raise Error(f"input {name!r} is given twice")


def _check_name(option: str, name: str, shapes: Shapes) -> None:
    if name not in shapes:
        raise Error(f"{option}: there is no input {name!r}; the inputs are {', '.join(map(repr, shapes)) or 'none'}")


def _saved_argument(path: Path, wanted: Shape) -> Array:
    """Reads an argument that MIGraphX saved. It has no rank 0, so its scalars have one axis."""
    array = read_argument(path)
    return array.reshape(()) if not wanted.rank and array.shape == (1,) else array
