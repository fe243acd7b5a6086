"""Passes on loops and branches, and the way that every other pass reaches the modules inside them."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from nibble.builders.basic import flattened, stack
from nibble.builders.limits import check_steps
from nibble.graph import Module, Shape, Value, ops
from nibble.graph.effects import separate_effects
from nibble.graph.index import numeric_factor
from nibble.graph.value import empty
from nibble_runtime.errors import Error
from nibble_runtime.executable import LEAST_ALIGNMENT
from nibble_runtime.sizes import is_fixed

Operands = tuple[Value, ...]


def with_bodies(module: Module, change: Callable[[Module], Module]) -> Module:
    """`module` with `change` applied to the modules of its own loops and branches."""
    changed = cache(change)

    def rebuilt(_: Value, value: Value) -> Value:
        if not isinstance(op := value.op, ops.Region):
            return value
        return op.with_modules(list(map(changed, op.modules)))(*value.inputs)

    return module.mapped(rebuilt) if module.regions else module


def everywhere(transform: Callable[[Module], Module], module: Module) -> Module:
    """Applies a pass to a module and to all that are nested in it, the innermost first."""
    return transform(with_bodies(module, lambda body: everywhere(transform, body)))


def prepare_regions(module: Module) -> Module:
    """Gives loops and branches what their steps need of memory.

    Operands and outputs become row-major. A carried value gets storage of its own, as the loop will write over it.
    A stacked output that nothing uses is dropped, and the rows of the others are padded to start aligned.
    """
    if not module.regions:
        return module
    used: defaultdict[tuple[ops.Region, Operands], set[int]] = defaultdict(set)
    for value in module.values:
        if isinstance(value.op, ops.Region):
            used[value.op.whole, value.inputs].add(value.op.result)
    results: dict[tuple[ops.Region, Operands], dict[int, Value]] = {}

    def prepared(old: Value, value: Value) -> Value:
        if not isinstance(op := old.op, ops.Region):
            return value
        if (key := (op.whole, old.inputs)) not in results:
            operands = tuple(map(_row_major, value.inputs))
            results[key] = (
                _loop(op, operands, used[key]) if isinstance(op, ops.Loop) else _branch(op, operands, used[key])
            )
        return results[key][op.result]

    return module.mapped(prepared)


def _row_major(x: Value) -> Value:
    return x if x.shape == x.shape.standard() else _copy(x)


def _copy(x: Value) -> Value:
    return ops.Contiguous()(x)


def _branch(op: ops.Region, operands: Operands, used: set[int]) -> dict[int, Value]:
    op = op.with_modules([module.returning(map(_row_major, module.outputs)) for module in op.modules])
    return {result: op.replace(result=result)(*operands) for result in used}


def _loop(op: ops.Loop, operands: Operands, used: set[int]) -> dict[int, Value]:
    outputs, stacked = op.body.outputs, sorted(n for n in used if n >= op.carried)
    kept = [*map(_row_major, outputs[: op.carried]), *(_padded_row(outputs[n]) for n in stacked)]
    op = op.replace(body=op.body.returning(kept))
    operands = (*map(_copy, operands[: op.carried]), *operands[op.carried :])
    results = {n: op.replace(result=n)(*operands) for n in used if n < op.carried}
    for result, n in enumerate(stacked, op.carried):
        rows = op.replace(result=result)(*operands)
        if rows.lens[1:] != outputs[n].lens:
            rows = rows.slice(1, 0, outputs[n].shape.elements).reshape((rows.lens[0], *outputs[n].lens))
        results[n] = rows
    return results


def is_aligned_row(shape: Shape) -> bool:
    """Whether tensors of this shape, laid end to end, all start where a kernel counts on."""
    return numeric_factor(shape.elements * shape.type.size) % LEAST_ALIGNMENT == 0


def _padded_row(y: Value) -> Value:
    if is_aligned_row(y.shape):
        return _row_major(y)
    return flattened(y).pad_end(0, -y.shape.elements % (LEAST_ALIGNMENT // y.type.size))


def unroll_loops(module: Module) -> Module:
    """Replaces each loop by copies of its body. Raises `Error` for a branch, or a loop whose trips a run decides."""

    @cache
    def results(op: ops.Region, operands: Operands) -> list[Value]:
        if not isinstance(op, ops.Loop) or op.conditional or op.sizes or not is_fixed(op.count):
            raise Error(f"this {op.name} cannot be unrolled, as a run decides what it does")
        if separate_effects(op.body)[0]:
            raise Error("a loop that measures or checks lengths cannot be unrolled")
        check_steps(op.count * len(op.body.values))
        state, steps = list(operands[: op.carried]), []
        for trip in range(op.count):
            body = unroll_loops(op.body.at({op.counter_symbol.name: trip}))
            outputs = body.inline(*state, *operands[op.carried :])
            state = outputs[: op.carried]
            steps.append(outputs[op.carried :])
        nothing = map(empty, op.shapes([x.shape for x in operands])[op.carried :])
        return [*state, *(map(stack, zip(*steps, strict=True)) if steps else nothing)]

    def unrolled(_: Value, value: Value) -> Value:
        return results(value.op.whole, value.inputs)[value.op.result] if isinstance(value.op, ops.Region) else value

    return module.mapped(unrolled) if module.regions else module
