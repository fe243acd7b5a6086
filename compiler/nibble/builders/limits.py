"""How large a model may be. Each limit is checked before the memory or time is spent."""

from collections.abc import Iterator
from dataclasses import dataclass

from nibble.graph import Shape
from nibble_runtime.errors import Error
from nibble_runtime.sizes import lower_bound

MAX_NESTING = 32
"""The limit on subgraphs and function calls inside each other."""

MAX_NODES = 250_000
"""The limit on nodes parsed, once loops are unrolled and functions inlined."""

MAX_ITERATIONS = 65535
"""The default limit on the iterations of one loop."""

MAX_MASKED_ITERATIONS = 10
"""The default limit on the trip count of a loop that is unrolled in full, although data decides when it exits."""

MAX_TENSOR_BYTES = 1 << 36
"""The limit on the size of any one input or result of a node."""

MAX_COMPUTED_ELEMENTS = 1 << 27
"""The limit on an array that the importer itself fills: a table of indices, or a step on the way to a shape."""


@dataclass
class Budget:
    """Counts the nodes parsed."""

    spent: int = 0

    def spend(self) -> None:
        self.spent += 1
        check_steps(self.spent)

    def check_repeats(self, mark: int, count: int) -> None:
        """Refuses now if what was parsed since `spent` stood at `mark` would not fit `count` times."""
        check_steps(mark + max(self.spent - mark, 1) * count)

    def steps(self, count: int) -> Iterator[int]:
        """`range(count)`, for a loop whose first step shows whether the rest would fit."""
        mark = self.spent
        for step in range(count):
            yield step
            if not step:
                self.check_repeats(mark, count)


def check_steps(count: int) -> None:
    if count > MAX_NODES:
        raise Error(f"with loops unrolled and functions inlined, the model is past the limit of {MAX_NODES} nodes")


def check_size(shape: Shape) -> None:
    if lower_bound(shape.elements) * shape.type.size > MAX_TENSOR_BYTES:
        raise Error(f"a tensor of lengths {list(shape.lens)} is past the limit of {MAX_TENSOR_BYTES >> 30} GiB")


def check_computed(elements: int, what: str) -> None:
    if lower_bound(elements) > MAX_COMPUTED_ELEMENTS:
        raise Error(f"{what} of {elements} elements is past the limit of {MAX_COMPUTED_ELEMENTS}")
