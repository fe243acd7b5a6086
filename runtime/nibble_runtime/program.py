"""A saved program, ready to run."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from nibble_runtime import batching, saved, selection
from nibble_runtime.arguments import check_arguments
from nibble_runtime.devices.choice import checked_device
from nibble_runtime.element_type import Array
from nibble_runtime.errors import Error
from nibble_runtime.executable import Executable, Tensor
from nibble_runtime.session import Session
from nibble_runtime.sizes import symbols_in

_MOST_LISTED = 1 << 16


def load(filename: str | PathLike[str], target: str | None = None, *, device: int | None = None) -> "Program":
    """Reads a saved program. It holds machine code: trust the file as you would a library.

    Without `target`, it takes the first one in the file that this machine runs natively. `device` is the number
    of the GPU to run on.
    """
    executables = saved.load(Path(filename)).executables
    if not executables:
        raise Error(f"{filename}: the file holds a graph and no machine code; compile it with `nibble compile`")
    try:
        return Program(executables, target, device=device)
    except Error as error:
        raise Error(f"{filename}: {error}") from None


class Program:
    """A loaded program, which several threads may run at once. A device is opened only when a run first needs it."""

    def __init__(
        self, executables: Sequence[Executable], target: str | None = None, *, device: int | None = None
    ) -> None:
        self._device = checked_device(device)
        self._executables = selection.for_target(executables, target, self._device)
        self._sessions: dict[Executable, Session] = {}
        self._lock = Lock()

    @property
    def target(self) -> str:
        return self._executables[-1].target

    @property
    def batch_sizes(self) -> list[int]:
        """Every batch size that can be run. Empty unless the inputs have one open length, of a short range."""
        match list(symbols_in([x.lens for x in self.inputs])):
            case [batch] if batch.max <= _MOST_LISTED:
                return list(range(batch.min, batch.max + 1))
        batches = [executable.batch for executable in self._executables if executable.batch]
        return sorted({size for batch in batches for size in (batch.size, *batch.pads)})

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs, each with a `name`, a `type` with its `dtype`, and `lens`: symbolic, or of the largest batch."""
        return self._executables[-1].inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._executables[-1].outputs

    def run(self, inputs: Mapping[str, Any]) -> list[Array]:
        """Runs the program, and returns its outputs in order, each in memory of its own."""
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict from input names to arrays, not {type(inputs).__name__}")
        executable, size = selection.for_batch(self._executables, {name: np.shape(x) for name, x in inputs.items()})
        if size is None or not (batch := executable.batch) or size == batch.size:
            return self._session(executable).run(inputs)
        arrays = batching.padded(batch, check_arguments(batching.inputs_at(executable, size), inputs))
        filled = {tensor.name: array for tensor, array in zip(executable.inputs, arrays, strict=True)}
        return batching.trimmed(batch, self._session(executable).run(filled), size)

    def _session(self, executable: Executable) -> Session:
        with self._lock:
            if executable not in self._sessions:
                self._sessions[executable] = Session(executable, self._device)
            return self._sessions[executable]
