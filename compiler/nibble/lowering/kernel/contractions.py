"""The contraction form, for a function built around a product."""

from functools import partial

from nibble.graph import ElementType, Value, ops
from nibble.graph.index import Index
from nibble.lowering.backends.cpu import plan as cpu_plan
from nibble.lowering.backends.gpu import plan as gpu_plan
from nibble.lowering.backends.nvidia import plan as hopper_plan
from nibble.lowering.emit.ssa import Val
from nibble.lowering.integers import ceil_div
from nibble.lowering.kernel import arithmetic, epilogue, forms, thread_mapping
from nibble.lowering.kernel.perf_configs import chosen_tile
from nibble.lowering.kernel.problem import Factor, Plan, Problem, factors
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble.targets import Cpu, Gpu, Machine


def contraction(writer: KernelWriter, product: Value) -> forms.Contraction:
    problem = problem_of(writer, product)
    plan = _plan(writer.target, problem, chosen_tile(tiles(writer.target, problem), writer.perf_config))
    writer.packings = plan.packings
    sums = problem.operand.accumulator
    finish = partial(epilogue.store, writer, product, sums)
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
    along_k = not positions or thread_mapping.stride_along(positions[0], k) <= thread_mapping.stride_along(
        positions[0], row
    )
    elements = writer.function(name, (batch, rows, depth // 2 if factor.scale and not factor.type else depth), element)
    blocks = ceil_div(depth, ops.MX_BLOCK)
    scales = (writer.function(f"{name}_scale", (batch, rows, blocks), scale),) if factor.scale else ()
    return forms.Operand(elements, scales, along_k, staged)
