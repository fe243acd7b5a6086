"""Matrix products, and Einsum as transposes and batched products, taken from left to right."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from nibble.builders.arguments import AttributeGroup, require, require_equal
from nibble.builders.basic import as_wide_float, squeeze, unsqueeze
from nibble.builders.quantization import product_operand
from nibble.graph import Value, ops
from nibble.graph.shape import LengthsDiffer
from nibble.graph.value import common_lens
from nibble_runtime.errors import Error

Labels = list[str]
"""A label for each axis: a letter, or for an axis under the ellipsis its index from the right, as in `-1`."""

TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
EQUATION = re.compile(rf"({TERM}(?:,{TERM})*)(?:->({TERM}))?")


def matmul(a: Value, b: Value) -> Value:
    """The matrix product by NumPy's rules: leading axes broadcast, and a vector is a row on the left or a column."""
    a, b = product_operand(a), product_operand(b)
    require(a.rank and b.rank, "a scalar cannot be an operand")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    batch = common_lens(a.lens[:-2], b.lens[:-2])
    return ops.Dot()(a.broadcast_to(batch + a.lens[-2:]), b.broadcast_to(batch + b.lens[-2:]))


def require_matrices(a: Value, b: Value) -> None:
    require(a.rank == b.rank == 2, f"both operands must be matrices, not of lengths {list(a.lens)} and {list(b.lens)}")


@dataclass(frozen=True, kw_only=True)
class GemmAttributes(AttributeGroup):
    alpha: float = 1.0
    beta: float = 1.0
    transA: bool = False
    transB: bool = False


def gemm(a: Value, b: Value, c: Value | None, given: GemmAttributes) -> Value:
    """`alpha * a @ b + beta * c`, for a matrix `b`."""
    a, b = a.swapped if given.transA and a.rank > 1 else a, b.swapped if given.transB else b
    product = _scaled(matmul(a, b), given.alpha)
    return product + _scaled(c, given.beta).broadcast_to(product.lens) if c and given.beta else product


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else (as_wide_float(x) * factor).convert(x.type)


@dataclass(frozen=True)
class LabelledTensor:
    value: Value
    labels: Labels

    def arranged(self, labels: Labels) -> Value:
        return self.value.transpose(map(self.labels.index, labels))

    def without_repeats(self) -> "LabelledTensor":
        """Takes the diagonal for a label that appears twice: every `n + 1`th element of the two axes, flattened."""
        label = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if label is None:
            return self
        pair = [axis for axis, other in enumerate(self.labels) if other == label][:2]
        others = [axis for axis in range(self.value.rank) if axis not in pair]
        x = self.value.transpose(others + pair)
        *lens, rows, columns = x.lens
        require_equal([rows], [columns], f"the label {label!r} stands for lengths {rows} and {columns}")
        diagonal = ops.Step((-1,), (rows + 1,))(x.reshape((*lens, rows * rows)))
        return LabelledTensor(diagonal, [self.labels[axis] for axis in others] + [label]).without_repeats()

    def summed_to(self, kept: Collection[str]) -> "LabelledTensor":
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        value = squeeze(ops.ReduceSum(axes)(self.value), *axes) if axes else self.value
        return LabelledTensor(value, [label for label in self.labels if label in kept])


def einsum(first: Value, *rest: Value, equation: str) -> Value:
    operands, output = _read(equation.replace(" ", ""), [first, *rest])
    operands = [operand.without_repeats() for operand in operands]
    lengths = _lengths(operands)
    result, *remaining = (
        LabelledTensor(x.value.broadcast_to(map(lengths.__getitem__, x.labels)), x.labels) for x in operands
    )
    while remaining:
        other = remaining.pop(0)
        result = _contract(result, other, set(output).union(*(x.labels for x in remaining)), lengths)
    return result.summed_to(output).arranged(output)


def _read(equation: str, inputs: list[Value]) -> tuple[list[LabelledTensor], Labels]:
    match = EQUATION.fullmatch(equation)
    if not match:
        raise Error(f"{equation!r} is not an equation of the form 'ij,...jk->...ik'")
    terms = match[1].split(",")
    require(len(terms) == len(inputs), f"{equation!r} has {len(terms)} terms for {len(inputs)} inputs")
    operands = [LabelledTensor(x, _labels(term, x.rank)) for term, x in zip(terms, inputs, strict=True)]
    counts = Counter(label for operand in operands for label in operand.labels)
    hidden = sum(not label.isalpha() for label in counts)
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    term = f"...{once}" if match[2] is None else match[2]
    output = _labels(term, len(term.replace("...", "")) + hidden * ("..." in term))
    require(len(counts.keys() & output) == len(output), f"each label of {term!r} must appear once, and in an input")
    return operands, output


def _labels(term: str, rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before + after)
    require(hidden >= 0 if ellipsis else hidden == 0, f"the term {term!r} does not fit an input of rank {rank}")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _lengths(operands: list[LabelledTensor]) -> dict[str, int]:
    """The length that each label stands for. A length of 1 broadcasts."""
    lengths: dict[str, int] = {}
    for operand in operands:
        for label, length in zip(operand.labels, operand.value.lens, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            if length not in (1, known := lengths[label]):
                raise LengthsDiffer(f"the label {label!r} stands for {known} and {length}", [(known, length)], True)
    return lengths


def _contract(a: LabelledTensor, b: LabelledTensor, kept: set[str], lengths: dict[str, int]) -> LabelledTensor:
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(x: LabelledTensor, first: Labels, second: Labels) -> Value:
        groups = [*([label] for label in batch), first, second]
        return x.arranged(batch + first + second).reshape(prod(lengths[label] for label in group) for group in groups)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    labels = batch + rows + columns
    product = matmul(left, right) if inner else left * right
    return LabelledTensor(product.reshape(map(lengths.__getitem__, labels)), labels)
