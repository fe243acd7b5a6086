"""Shows that a batch may be padded: that the results for a small batch are the first rows of those for a larger one.

It takes two things. In both graphs, each row of the outputs must come from the same row of the inputs alone. And
what is done to one row must be the same in both, which it is not if the model divides by its batch size, say.

So one row of the outputs is followed back to the inputs, and the graph that computes just that row is summed up as a
digest. An operator that is not known here counts as mixing rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from nibble.graph import Array, Module, Value, ops

Axes = tuple[int | None, ...]


class RowsMix(Exception):
    """Raised with a value at which a row may depend on other rows, or on which row it is."""


@dataclass(frozen=True)
class BatchRows:
    """A tensor's batch rows: row `r` is every element whose index on `axis` has `index // run % size == r`."""

    axis: int
    run: int
    size: int

    def on(self, axis: int) -> "BatchRows":
        return BatchRows(axis, self.run, self.size)


ValueRows = tuple[Value, BatchRows | None]
"""One row of a value, or with None, all of it."""


def growing_axes(small: Module, large: Module) -> Axes:
    """Finds, for each output, the first axis that is longer in `large`."""
    return tuple(
        next((axis for axis, (m, n) in enumerate(zip(x.lens, y.lens, strict=False)) if m != n), None)
        for x, y in zip(small.outputs, large.outputs, strict=True)
    )


def row_digest(module: Module, size: int, input_axes: Mapping[str, int | None], output_axes: Axes) -> list[bytes]:
    """Digests what a graph does to one row: equal only for graphs that treat rows alike. Raises `RowsMix`."""
    wanted = [(y, _leading(y, axis, size)) for y, axis in zip(module.outputs, output_axes, strict=True)]
    needs: dict[Value, dict[BatchRows | None, list[ValueRows]]] = {value: {} for value in module.values}
    for value, rows in wanted:
        needs[value][rows] = []
    for value in reversed(module.values):
        for rows in needs[value]:
            if isinstance(value.op, ops.Parameter) and rows != _leading(value, input_axes[value.op.parameter], size):
                raise RowsMix(value)
            needs[value][rows] = list(zip(value.inputs, _sources(value, rows), strict=True))
            for operand, operand_rows in needs[value][rows]:
                needs[operand].setdefault(operand_rows, [])

    digests: dict[ValueRows, bytes] = {}
    for value in module.values:
        for rows, operands in needs[value].items():
            digests[value, rows] = _digest((value, rows), operands, digests)
    return [digests[part] for part in wanted]


def _leading(value: Value, axis: int | None, size: int) -> BatchRows | None:
    """Rows that lie one after another along `axis`. A batch of one is its own only row."""
    if axis is None or size == 1:
        return None
    if value.lens[axis] % size or not value.shape.elements:
        raise RowsMix(value)
    return BatchRows(axis, value.lens[axis] // size, size)


def _sources(value: Value, rows: BatchRows | None) -> Sequence[BatchRows | None]:
    """The rows of each input that one row of `value` reads."""
    if rows is None or not value.inputs:
        return [None] * len(value.inputs)
    x, axis = value.inputs[0], rows.axis
    match value.op:
        case ops.Transpose(permutation):
            return [rows.on(permutation[axis])]
        case ops.Reshaping():
            return [_before_reshaping(value, rows)]
        case ops.Broadcasting() as op:
            own = axis - op.placement(x.rank)[0]
            return [rows.on(own) if 0 <= own < x.rank and x.lens[own] > 1 else None]
        case ops.Gather(first):
            picked = value.inputs[1].rank
            if first <= axis < first + picked:
                return [None, rows.on(axis - first)]
            return [rows if axis < first else rows.on(axis - picked + 1), None]
        case ops.Dot() | ops.QuantDot():  # Scales follow the operands, in the same order.
            operands = [None if axis == value.rank - 1 else rows, None if axis == value.rank - 2 else rows]
            return operands * (len(value.inputs) // 2)
        case ops.Convolution() if axis == 0:
            return [rows, None]
        case _ if _leaves_alone(value, axis):
            return [rows] * len(value.inputs)
    raise RowsMix(value)


def _before_reshaping(value: Value, rows: BatchRows) -> BatchRows:
    """The rows of a reshape's input. They keep their row-major positions, but must still lie along a single axis."""
    lens, run = value.inputs[0].lens, rows.run * prod(value.lens[rows.axis + 1 :])
    for axis, length in enumerate(lens):
        stride = prod(lens[axis + 1 :])
        if run and stride and run % stride == 0 and length % (run // stride * rows.size) == 0:
            return BatchRows(axis, run // stride, rows.size)
    raise RowsMix(value)


def _leaves_alone(value: Value, axis: int) -> bool:
    """Whether each index on `axis` is computed from the same index of the inputs, and all in the same way."""
    x = value.inputs[0]
    match value.op:
        case ops.Elementwise():
            return all(operand.lens == value.lens for operand in value.inputs)
        case ops.Strided() as op:
            return op.picked(x.lens)[axis] == (0, x.lens[axis], 1)
        case ops.Windows(lengths):
            return axis < x.rank - len(lengths)
        case ops.Pad() as op:
            return op.widths()[axis] == (0, 0)
        case ops.Pooling():
            return axis < 2
        case ops.Reduce(axes):
            return axis not in axes
        case ops.Argsort():
            return axis != x.rank - 1
        case ops.Softmax(along) | ops.LogSoftmax(along) | ops.ArgExtreme(along) | ops.PrefixScanSum(along):
            return axis != along
        case ops.Concat(along) | ops.PackFp4(along) | ops.UnpackFp4(along):
            return axis != along
    return False


def _lens(part: ValueRows) -> tuple[int, ...]:
    value, rows = part
    return tuple(n // rows.size if rows and axis == rows.axis else n for axis, n in enumerate(value.lens))


def _digest(part: ValueRows, operands: list[ValueRows], digests: Mapping[ValueRows, bytes]) -> bytes:
    """Digests a part, skipping an operator that changes nothing in one row, as the importer does for a batch of one."""
    value, _ = part
    if isinstance(value.op, ops.Reshaping | ops.Broadcasting | ops.Slice) and _lens(part) == _lens(operands[0]):
        return digests[operands[0]]
    return sha256(repr((_action(part), value.type, _lens(part), [digests[x] for x in operands])).encode()).digest()


def _action(part: ValueRows) -> object:
    """The operator, less the attributes that only restate the result's lengths."""
    value, rows = part
    match value.op:
        case ops.Parameter(name):
            return name.encode()
        case ops.Literal(data):
            return _contents(_common_row(value, data, rows)) if rows else _whole_contents(value)
        case ops.Reshaping():
            return "reshape"
        case ops.Broadcasting() as op:
            return "broadcast", op.placement(value.inputs[0].rank)[0]
        case ops.Strided() as op:
            return "slice", [(picked.start, picked.step) for picked in op.picked(value.inputs[0].lens)]
    return value.op


def _common_row(value: Value, data: Array, rows: BatchRows) -> Array:
    bits = data.view(f"u{data.itemsize}").reshape(-1, rows.size, rows.run * prod(value.lens[rows.axis + 1 :]))
    if (bits != bits[:, :1]).any():
        raise RowsMix(value)
    return bits[:, 0]


_known_contents: WeakKeyDictionary[Value, str] = WeakKeyDictionary()


def _whole_contents(literal: Value) -> str:
    """Digests a literal's data, and caches that: a model's weights are the same values at every batch size."""
    if literal not in _known_contents:
        _known_contents[literal] = _contents(literal.op.evaluate())
    return _known_contents[literal]


def _contents(data: Array) -> str:
    return sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).hexdigest()
