"""Gives one kernel to launches that differ only in where their slices start, as those of a wide `Split` do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import gcd

from nibble.graph import Module, Value, ops
from nibble.plan.kernels import KernelSource
from nibble_runtime.sizes import Length, Symbol, is_fixed

LEAST_SHARING = 16
"""With fewer kernels than this, each keeps its offsets as constants, and a fixed program needs no tracing."""

Bindings = tuple[tuple[str, Length], ...]


def shared_by_offset(sources: Sequence[KernelSource]) -> list[tuple[KernelSource, Bindings]]:
    """For each of `sources`, the kernel to launch, and the values of the symbols that stand for its offsets."""
    shared: list[tuple[KernelSource, Bindings]] = [(source, ()) for source in sources]
    starts = {position: found for position, source in enumerate(sources) if (found := _starts(source.module))}
    families: defaultdict[str, list[int]] = defaultdict(list)
    for position in starts if len(starts) >= LEAST_SHARING else ():
        at_origin = _with_starts(sources[position].module, [0] * len(starts[position]))
        families[replace(sources[position], module=at_origin).structure].append(position)
    for members in families.values():
        if len({starts[position] for position in members}) >= LEAST_SHARING:
            launches = _generalised(sources[members[0]], [starts[position] for position in members])
            for position, launch in zip(members, launches, strict=True):
                shared[position] = launch
    return shared


def _is_movable(value: Value) -> bool:
    op = value.op
    return isinstance(op, ops.Slice) and is_fixed(*op.starts, *op.ends, *(value.inputs[0].lens[n] for n in op.axes))


def _starts(kernel: Module) -> tuple[int, ...]:
    """Where the kernel's slices start. A product's do not count: it is tuned for its constants."""
    if any(isinstance(value.op, ops.Product) for value in kernel.values):
        return ()
    return tuple(n for x in kernel.values if isinstance(x.op, ops.Slice) and _is_movable(x) for n in x.op.starts)


def _with_starts(kernel: Module, starts: Sequence[Length]) -> Module:
    left = iter(starts)

    def moved(old: Value, value: Value) -> Value:
        if not isinstance(op := value.op, ops.Slice) or not _is_movable(old):
            return value
        own = tuple(next(left) for _ in op.axes)
        ends = tuple(start + value.lens[axis] for start, axis in zip(own, op.axes, strict=True))
        return ops.Slice(op.axes, own, ends)(*value.inputs)

    return kernel.mapped(moved)


def _generalised(first: KernelSource, starts: Sequence[tuple[int, ...]]) -> Iterator[tuple[KernelSource, Bindings]]:
    """Each start becomes `least + step * symbol`, so that the kernel still knows how it is aligned."""
    taken = {symbol.name for symbol in first.module.symbols}
    names = (name for n in count() if (name := f"offset_{n}") not in taken)
    symbols: dict[tuple[int, ...], Symbol] = {}  # By their values in all the launches.
    general: list[Length] = []
    for column in zip(*starts, strict=True):
        least = min(column)
        if step := gcd(*(n - least for n in column)):
            if (values := tuple((n - least) // step for n in column)) not in symbols:
                symbols[values] = Symbol(next(names), 0, max(values))
            least += step * symbols[values].size
        general.append(least)
    source = replace(first, module=_with_starts(first.module, general))
    for member in range(len(starts)):
        yield source, tuple(sorted((symbol.name, values[member]) for values, symbol in symbols.items()))
