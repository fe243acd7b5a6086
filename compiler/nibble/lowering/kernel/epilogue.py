"""What a kernel computes from each finished element of its product, and stores."""

from nibble.graph import ElementType, Value, ops
from nibble.graph.access import reads
from nibble.graph.index import Index, unravel, variables
from nibble.lowering.emit.ssa import Val
from nibble.lowering.kernel import arithmetic
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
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


def store(
    writer: KernelWriter,
    product: Value,
    sums: ElementType,
    scalars: Scalars,
    batch: Index,
    m: Index,
    n: Index,
    total: Val,
) -> None:
    result = writer.result
    point = (*unravel(batch, product.lens[:-2]), m, n)
    for value in route(product, result):
        if isinstance(value.op, ops.Bijection):
            point = value.op.destination(point, value.inputs[0].shape)
    scalars.give(product, arithmetic.convert(total, sums, product.type))
    scalars.store(scalars.element(result, point), point)
