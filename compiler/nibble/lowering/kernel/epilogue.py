"""The epilogue of a product: what a kernel computes from each finished sum, and stores."""

from collections.abc import Sequence

from nibble.graph import ElementType, Value, ops
from nibble.graph.index import Index, unravel
from nibble.graph.module import in_order
from nibble.graph.results import route
from nibble.lowering.emit.ssa import Val
from nibble.lowering.kernel import arithmetic
from nibble.lowering.kernel.scalars import Scalars
from nibble.lowering.kernel.writer import KernelWriter
from nibble_runtime.errors import Error


def check(results: Sequence[Value], products: Sequence[Value]) -> None:
    """Raises `Error` unless there is one product, or the two results of one attention, and every result follows it."""
    first, *others = products
    if others and (len(others) > 1 or (others[0].op, others[0].inputs) != (first.op.twin(), first.inputs)):
        raise Error(f"one kernel cannot hold this {first.op.name} beside the rest of the function")
    if not all(any(route(product, result) for product in products) for result in results):
        raise Error(f"one kernel cannot hold this {first.op.name}: its elements do not map one to one to the result")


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
    """Writes the body that stores one element of each result that follows `product`, from its sum `total`."""
    scalars.give(product, arithmetic.convert(total, sums, product.type))
    for place, result in enumerate(writer.results):
        if product in in_order([result]):
            point = (*unravel(batch, product.lens[:-2]), m, n)
            for value in route(product, result) or ():
                if isinstance(value.op, ops.Bijection):
                    point = value.op.destination(point, value.inputs[0].shape)
            scalars.store(place, scalars.element(result, point), point)
