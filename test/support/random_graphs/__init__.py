"""Seeded random graphs, each with inputs and with the range in which every element of its outputs must lie."""

from dataclasses import dataclass

import numpy as np

from nibble.graph import Module, ShapeError
from nibble.graph.module import in_order
from support.random_graphs import arithmetic, movement, products, quantization, windows
from support.random_graphs.bounds import Bounds, Unbounded
from support.random_graphs.builder import Builder
from support.running import module_of

OPERATORS = [
    *[movement.view] * 6,
    *[arithmetic.unary, arithmetic.binary, arithmetic.reduction] * 3,
    *(arithmetic.where, arithmetic.convert, arithmetic.convert, arithmetic.softmax, arithmetic.norm),
    *(arithmetic.arg_extreme, arithmetic.prefix_sum, products.matmul, products.matmul),
]


def mixture(g):
    """A long run of single operators, in which fusion meets views."""
    for _ in range(6):
        _attempt(g, g.pick(OPERATORS))
    return movement.view(g)


# A graph has one of these, which the seeds take in turn, between a few `OPERATORS`.
PATTERNS = [
    *(products.attention, quantization.scaled_matmul, arithmetic.narrow_sums, windows.convolution, mixture),
    *(quantization.qdq_matmul, products.projections, arithmetic.norm, quantization.integer_conv, windows.pooling),
    *(quantization.mx_layers, products.viewed_product, movement.scatter, windows.batch_norm, products.attention),
    *(quantization.integer_matmul, products.tiled_product, quantization.mx_weights, windows.transposed_convolution),
    *(quantization.qdq_conv, products.deep_product, windows.channels_last, quantization.fp8_matmul),
    *(movement.top_k, mixture),
]

MOST_ELEMENTS = 40_000
LOOSEST = 0.25  # The mean width of a result's intervals, as a share of its mean magnitude.
ATTEMPTS = 100


@dataclass(frozen=True)
class RandomGraph:
    module: Module
    inputs: dict

    def assert_allows(self, outputs, flushing=False):
        """Each element must lie in its own interval around the reference. See `Bounds` for `flushing`."""
        bounds = Bounds({x: self.inputs[name] for name, x in self.module.named_parameters.items()}, flushing)
        for place, (value, got) in enumerate(zip(self.module.outputs, outputs, strict=True)):
            want, (low, high) = bounds.reference(value), bounds.interval(value)
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            wide = got.astype(np.float64)
            if len(wrong := np.argwhere(~((low <= wide) & (wide <= high)))):
                at = tuple(wrong[0].tolist())
                raise AssertionError(
                    f"output {place}, {value}: {len(wrong)} of {got.size} elements are wrong; at {at} is {got[at]}, "
                    f"where the reference has {want[at]} and rounding allows [{low[at]}, {high[at]}]"
                )


def random_graph(seed):
    g = Builder(seed)
    before, after = ([g.pick(OPERATORS) for _ in range(g.between(0, most))] for most in (1, 3))
    _grow(g, PATTERNS[seed % len(PATTERNS)], before)
    for recipe in after:
        _attempt(g, recipe)
    used = {operand for value in in_order(g.results) for operand in value.inputs}
    module = module_of(*dict.fromkeys([*(x for x in g.results if x not in used), *g.leaks]))
    return RandomGraph(module, {name: g.arguments[x] for name, x in module.named_parameters.items()})


def _grow(g, pattern, prologue):
    """Adds `pattern`, which may take the results of `prologue`."""
    for attempt in range(ATTEMPTS):
        g.results, g.leaks = [], []
        for recipe in prologue * (attempt < ATTEMPTS // 2):
            _attempt(g, recipe)
        if _attempt(g, pattern):
            return
    raise AssertionError(f"{pattern.__name__} made nothing that can be judged")


def _attempt(g, recipe):
    """Keeps what `recipe` makes, unless the shapes do not fit or a wrong result could hide in its intervals."""
    leaks = len(g.leaks)
    try:
        result = recipe(g)
        if all(can_be_judged(g.bounds, x) for x in (result, *g.leaks[leaks:])):
            g.results.append(result)
            return True
    except (ShapeError, Unbounded):
        pass
    del g.leaks[leaks:]
    return False


def can_be_judged(bounds, value):
    if not value.inputs or not 0 < value.shape.elements <= MOST_ELEMENTS:
        return False
    x = bounds.interval(value)
    largest = 1e4 if value.type.is_float else 2.0**53  # Clear of f16's overflow; exact in f64.
    return (x.magnitude < largest).all() and (x.high - x.low).mean() <= LOOSEST * x.magnitude.mean()
