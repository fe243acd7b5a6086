"""Runs a dynamic model, compiling it for each new shape unless a batch can be padded to a size that was asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from threading import RLock
from weakref import WeakValueDictionary

from nibble.graph import Array
from nibble.programs.batches import plan_batches, prove_padding
from nibble.programs.dynamic import Dynamic, Lengths
from nibble.programs.runners import MAX_SPECIALIZATIONS, Native, Output, Runner, Specializing
from nibble.programs.sources import Source
from nibble_runtime import batching
from nibble_runtime.errors import Error
from nibble_runtime.executable import Batch, Executable


@dataclass(frozen=True)
class Padded:
    """A runner that pads a batch of `size` to run it on the program for a larger one."""

    source: Source
    size: int
    batch: Batch
    larger: Runner

    def run(self, inputs: Mapping[str, object]) -> list[Output]:
        arrays = self.source.checked(inputs)
        outputs = self.larger.run(dict(zip(arrays, batching.padded(self.batch, arrays.values()), strict=True)))
        trimmed = batching.trimmed(self.batch, [output.array for output in outputs], self.size)
        return [output._replace(array=array) for output, array in zip(outputs, trimmed, strict=True)]


class Resizing:
    """A runner with a program for each recent shape. If only the batch is open, optimal sizes are compiled at once."""

    def __init__(self, source: Dynamic, compile: Callable[[Source], Runner]) -> None:
        self.source, self.compile = source, compile
        self._runners: dict[tuple[tuple[int, ...], ...], Runner] = {}
        self._constants: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        self._lock = RLock()
        if len(source.ranges) == 1 and None not in source.dims.values():
            for size in source.ranges[0].optimals:
                self._runner(source.with_batch(source.lens(lambda _: 1), size))

    def run(self, inputs: Mapping[str, object]) -> list[Output]:
        return self._runner(self.source.lens_of(inputs)).run(inputs)

    def _runner(self, lens: Lengths) -> Runner:
        key = tuple(lens.values())
        with self._lock:
            self._runners[key] = runner = self._runners.pop(key, None) or self._padded(lens) or self._exact(lens)
            if len(self._runners) > MAX_SPECIALIZATIONS:
                del self._runners[next(iter(self._runners))]
            return runner

    def _padded(self, lens: Lengths) -> Padded | None:
        if not (size := self.source.batch_size(lens)):
            return None
        larger = min((n for n in self.source.ranges[0].optimals if n >= size), default=size)
        if larger == size or not (batch := prove_padding(self.source, lens, larger, [size])).pads:
            return None
        return Padded(self.source.at(lens), size, batch, self._runner(self.source.with_batch(lens, larger)))

    def _exact(self, lens: Lengths) -> Runner:
        """Compiles for exactly these lengths. Programs for different lengths share their equal constants."""
        if not isinstance(runner := self.compile(self.source.at(lens)), Native):
            return runner
        constants = (self._constants.setdefault(sha256(x.data).digest(), x) for x in runner.executable.constants)
        return replace(runner, executable=replace(runner.executable, constants=tuple(constants)))

    def executables(self) -> tuple[Executable, ...]:
        """Compiles the executables that a saved program needs to serve the range without the compiler."""
        return tuple(map(self._executable, plan_batches(self.source)))

    def _executable(self, batch: Batch) -> Executable:
        lens = self.source.lens(lambda _: batch.size)
        with self._lock:
            held = self._runners.get(tuple(lens.values()))
            runner = held if isinstance(held, Native) else self._exact(lens)
        if isinstance(runner, Specializing):
            raise Error(f"the model cannot be saved: {runner.source}")
        if not isinstance(runner, Native):
            raise Error("several shapes can be saved only as machine code, which target ref does not have")
        added = len(runner.executable.inputs) - len(batch.input_axes)  # The outputs of skipped operators.
        return replace(runner.executable, batch=replace(batch, input_axes=batch.input_axes + (None,) * added))
