"""Passes on loops and branches, and the way that every other pass reaches the modules inside them."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from nibble.builders.basic import flattened, scatter_rows, speculating, stack, take, where
from nibble.builders.limits import check_steps
from nibble.graph import ElementType, Module, Shape, Value, ops
from nibble.graph.effects import separate_effects
from nibble.graph.index import numeric_factor
from nibble.graph.value import empty
from nibble.passes.decompose import inline_kernel
from nibble.passes.rewriting import rewrite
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


def unroll_regions(module: Module) -> Module:
    """Replaces each loop by copies of its body, and each branch by both its sides and a `where`.

    Raises `Error` if one decides a length. What may not run is computed all the same, with its indices clamped.
    """

    @cache
    def results(op: ops.Region, operands: Operands) -> list[Value]:
        is_open = isinstance(op, ops.Loop) and not is_fixed(op.count)
        if is_open or op.defined or any(separate_effects(body)[0] for body in op.modules):
            raise Error(f"this {op.name} decides or checks a length, so it cannot be unrolled; save it in a .nib")
        if isinstance(op, ops.Loop):
            return _unrolled(op, operands)
        then, otherwise = (_speculative(unroll_regions(side)).inline(*operands[1:]) for side in op.modules)
        return _selected(operands[0], then, otherwise)

    def unrolled(_: Value, value: Value) -> Value:
        return results(value.op.whole, value.inputs)[value.op.result] if isinstance(value.op, ops.Region) else value

    return module.mapped(unrolled) if module.regions else module


def _unrolled(op: ops.Loop, operands: Operands) -> list[Value]:
    check_steps(op.count * len(op.body.values))
    state, steps = list(operands[: op.carried]), []
    for trip in range(op.count):
        body = unroll_regions(op.body.at({op.counter_symbol.name: trip}))
        outputs = (_speculative(body) if op.conditional else body).inline(*state, *operands[op.carried :])
        state = _selected(state[0], outputs[: op.carried], state) if op.conditional else outputs[: op.carried]
        steps.append(outputs[op.carried :])
    nothing = map(empty, op.shapes([x.shape for x in operands])[op.carried :])
    return [*state, *(map(stack, zip(*steps, strict=True)) if steps else nothing)]


def _selected(flag: Value, then: list[Value], otherwise: list[Value]) -> list[Value]:
    condition = flag.reshape(()).convert(ElementType.BOOL)
    return [where(condition, a, b) for a, b in zip(then, otherwise, strict=True)]


def _speculative(module: Module) -> Module:
    def clamped(_: Value, value: Value) -> Value:
        match value:
            case Value(ops.Gather(axis), [x, indices]):
                return take(x, indices, axis)
            case Value(ops.Scatter(reduction), [data, rows, updates]):
                return scatter_rows(data, rows, updates, reduction)
        return value

    with speculating():
        return rewrite(module, inline_kernel).mapped(clamped)
