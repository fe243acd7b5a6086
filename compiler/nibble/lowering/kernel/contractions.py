"""The contraction form, for a function built around a product."""

from functools import partial

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import reads
from nibble.graph.index import Index, unravel, variables
from nibble.lowering.backends.cpu import plan as cpu_plan
from nibble.lowering.backends.gpu import plan as gpu_plan
from nibble.lowering.backends.nvidia import plan as hopper_plan
from nibble.lowering.emit.ssa import Val
from nibble.lowering.kernel import arithmetic, forms, schedule
from nibble.lowering.kernel.perf_configs import chosen_tile
from nibble.lowering.kernel.problem import Factor, Plan, Problem, factors
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.targets import Cpu, Gpu, Machine
from nibble_runtime.errors import Error


def route(product: Value, result: Value) -> list[Value]:
    """Values from `product` up to `result`, each of which takes every element of the one before exactly once."""

    def search(value: Value, seen: set[Value]) -> list[Value] | None:
        if value is product:
            return [value]
        if value not in seen and isinstance(value.op, ops.Elementwise | ops.Bijection):
            seen.add(value)
            for x in value.inputs:
                if below := search(x, seen):
                    return [*below, value]
        return None

    places = [point for value, point in reads(result, variables("i", result.lens)) if value is product]
    if len(places) > 1 or not (found := search(result, set())):
        raise Error(f"one kernel cannot hold this {product.op.name}: its elements do not map one to one to the result")
    return found


def contraction(writer: KernelWriter, product: Value) -> forms.Contraction:
    problem = problem_of(writer, product)
    plan = _plan(writer.target, problem, chosen_tile(tiles(writer.target, problem), writer.perf_config))
    writer.packings = plan.packings
    sums = problem.operand.accumulator
    finish = partial(store, route(product, writer.result), sums)
    return forms.Contraction(
        problem.batch,
        problem.m,
        problem.n,
        problem.k,
        plan.tile,
        operand(writer, "a", problem.a, problem.operand, plan.staged[0]),
        operand(writer, "b", problem.b, problem.operand, plan.staged[1]),
        writer.function("body", (problem.batch, problem.m, problem.n), finish, [arithmetic.element_name(sums)]),
    )


def problem_of(writer: KernelWriter, product: Value) -> Problem:
    return Problem(*factors(product, writer.target), frozenset(writer.constants))


def tiles(target: Machine, problem: Problem) -> list[forms.Tile]:
    """Every tile that the product may be given. The first is the default."""
    if isinstance(target, Cpu):
        return cpu_plan.tiles(target, problem)
    assert isinstance(target, Gpu)
    return hopper_plan.tiles(target, problem) or gpu_plan.tiles(target, problem)


def _plan(target: Machine, problem: Problem, tile: forms.Tile) -> Plan:
    if isinstance(target, Cpu):
        return cpu_plan.plan(problem, tile)
    assert isinstance(target, Gpu)
    if hopper_plan.tiles(target, problem):
        return hopper_plan.plan(problem, tile)
    return gpu_plan.plan(target, problem, tile)


def operand(writer: KernelWriter, name: str, factor: Factor, type: ElementType, staged: bool) -> forms.Operand:
    batch, rows, depth = factor.extents

    def element(scalars: Scalars, batch: Index, row: Index, k: Index) -> Val:
        if factor.scale and not factor.type:
            return scalars.fp4_pair(factor.data, factor.point(batch, row, k * 2), factor.point(batch, row, k * 2 + 1))
        return scalars.element(factor.data.convert(factor.type or type), factor.point(batch, row, k))

    def scale(scalars: Scalars, batch: Index, row: Index, block: Index) -> Val:
        assert factor.scale
        return scalars.element(factor.scale, factor.point(batch, row, block * ops.MX_BLOCK))

    _, row, k = factor.anywhere
    positions = [writer.storage(x).offset(place) for x, place in factor.sources()]
    along_k = not positions or schedule.stride_along(positions[0], k) <= schedule.stride_along(positions[0], row)
    elements = writer.function(name, (batch, rows, depth // 2 if factor.scale and not factor.type else depth), element)
    blocks = schedule.ceil_div(depth, ops.MX_BLOCK)
    scales = (writer.function(f"{name}_scale", (batch, rows, blocks), scale),) if factor.scale else ()
    return forms.Operand(elements, scales, along_k, staged)


def store(
    route: list[Value], sums: ElementType, scalars: Scalars, batch: Index, m: Index, n: Index, total: Val
) -> None:
    product, result = route[0], route[-1]
    point = (*unravel(batch, product.lens[:-2]), m, n)
    for value in route:
        if isinstance(value.op, ops.Bijection):
            point = value.op.destination(point, value.inputs[0].shape)
    scalars.give(product, arithmetic.convert(total, sums, product.type))
    scalars.store(scalars.element(result, point), point)
