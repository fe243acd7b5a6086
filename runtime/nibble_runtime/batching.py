"""Fits a batch to a program for a larger one: rows are added to its inputs, and cut from its outputs."""

from collections.abc import Iterable
from dataclasses import replace

from nibble_runtime.element_type import Array
from nibble_runtime.executable import Batch, Executable, Tensor


def inputs_at(executable: Executable, size: int | None) -> tuple[Tensor, ...]:
    """The inputs as a user gives them for a batch of `size`."""
    if size is None or not executable.batch or size == executable.batch.size:
        return executable.inputs
    return tuple(
        tensor if axis is None else replace(tensor, lens=(*tensor.lens[:axis], size, *tensor.lens[axis + 1 :]))
        for tensor, axis in zip(executable.inputs, executable.batch.input_axes, strict=True)
    )


def padded(batch: Batch, inputs: Iterable[Array]) -> list[Array]:
    """Pads inputs to the batch's size by repeating the last row, which is known to be valid, as zeros might not be."""
    return [
        array if axis is None else array.take(range(batch.size), axis, mode="clip")
        for array, axis in zip(inputs, batch.input_axes, strict=True)
    ]


def trimmed(batch: Batch, outputs: Iterable[Array], size: int) -> list[Array]:
    return [
        array if axis is None else array.take(range(array.shape[axis] // batch.size * size), axis)
        for array, axis in zip(outputs, batch.output_axes, strict=True)
    ]
