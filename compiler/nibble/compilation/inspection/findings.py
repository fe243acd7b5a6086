"""What a worker finds out about a kernel by compiling it. Plain data, as it leaves the process that has MLIR."""

from dataclasses import dataclass

from nibble.graph import ElementType


@dataclass(frozen=True)
class Observation:
    mnemonics: tuple[str, ...]
    """The instructions of one kind that a kernel's assembly has."""
    reason: str


@dataclass(frozen=True)
class ProductFacts:
    matrix: Observation
    mx: Observation
    multiplied: tuple[ElementType, ...]
    """The types in which the hardware takes the two sides."""


@dataclass(frozen=True)
class Inspection:
    form: str
    plan: dict[str, str]
    """Sizes and tiles, by their labels."""
    product: ProductFacts | None
    grid: int
    block: int
    shared: int
    """Bytes asked for at launch."""
    stages: dict[str, str]
