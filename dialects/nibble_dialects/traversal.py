"""Walks over nested operations."""

from collections.abc import Iterator

from mlir import ir


def blocks(op: ir.Operation) -> Iterator[ir.Block]:
    for region in op.regions:
        yield from region.blocks


def walk(op: ir.Operation) -> Iterator[ir.Operation]:
    """Yields `op` and everything inside it, in pre-order. Unlike `Operation.walk`, it lets errors through."""
    yield op
    for block in blocks(op):
        for child in block.operations:
            yield from walk(child.operation)
