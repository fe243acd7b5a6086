import itertools
import operator
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble.graph.index import Clamp, Index, Remainder, ravel, unravel, variables
from nibble_runtime.sizes import Symbol, evaluate

EXTENTS = (3, 8, 12)
NAMES = variables("x", EXTENTS)


def clamp(x, width):
    return x.clamp(1, width) if isinstance(x, Index) else min(max(x, 1), width)


def applied(function, operand, number):
    return lambda point: function(operand(point), number)


def compound(inner):
    """An expression is a function of a point, so it can be built of indices or of plain numbers."""
    steps = st.sampled_from([operator.mul, operator.floordiv, operator.mod, operator.sub, clamp])
    sums = st.builds(
        lambda a, b, k: lambda point: a(point) + b(point) * k, inner, inner, st.sampled_from([1, -1, 4, 8])
    )
    return st.builds(applied, steps, inner, st.sampled_from([1, 2, 3, 4, 6, 8, 24])) | sums


@settings(max_examples=200)
@given(st.recursive(st.integers(0, 2).map(operator.itemgetter), compound, max_leaves=6))
def test_simplifying_keeps_the_value_and_the_range_holds_it(expression):
    index = expression(NAMES)
    for point in itertools.product((0, 2), (0, 3, 7), (0, 5, 6, 11)):
        values = {name: Index.of(number) for x, number in zip(NAMES, point, strict=True) for name in x.variables}
        assert index.substitute(values) == expression(point)
        assert index.low <= expression(point) <= index.high


@given(st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_ravel_and_unravel_cancel(lens):
    point = variables("i", lens)
    assert unravel(ravel(point, lens), lens) == point
    position = Index.below("position", ravel(point, lens).high + 1)
    assert ravel(unravel(position, lens), lens) == position


def test_lanes_drop_out_of_a_block_number():
    chunk, lane = Index.below("chunk", 64), Index.below("lane", 8)
    assert (chunk * 8 + lane) // 32 == chunk // 4
    assert (chunk * 8 + lane) % 32 == chunk % 4 * 8 + lane


M, N = Symbol("m", 0, 9).size, Symbol("n", 1, 12).size


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([0, 1, 2]), min_size=3, max_size=3),
    st.lists(
        st.tuples(
            st.sampled_from([operator.mul, operator.floordiv, operator.mod, operator.add, clamp]), st.integers(0, 6)
        ),
        max_size=4,
    ),
)
def test_symbolic_rules_keep_the_value(order, steps):
    def expression(point, m, n):
        index = sum(x * k for x, k in zip(point, [(1, n, 4 * n)[i] for i in order], strict=True))
        for function, choice in steps:
            index = function(index, (2, 4, n, 4 * n, m * n, m + n, m)[choice])
        return index

    names = variables("x", (M, N, 4))
    index = expression(names, M, N)
    for m, n in itertools.product((1, 2, 9), (1, 5)):
        for point in itertools.product({0, m - 1}, {0, n // 2, n - 1}, (0, 3)):
            values = {name: number for x, number in zip(names, point, strict=True) for name in x.variables}
            assert value_of(index, values, {"m": m, "n": n}) == (wanted := expression(point, m, n))
            assert evaluate(index.low, {"m": m, "n": n}) <= wanted <= evaluate(index.high, {"m": m, "n": n})


def value_of(index, values, sizes):
    def atom(x):
        if x in values:
            return values[x]
        operand = value_of(x.operand, values, sizes)
        if isinstance(x, Clamp):
            return min(max(operand, evaluate(x.low, sizes)), evaluate(x.high, sizes))
        return divmod(operand, evaluate(x.divisor, sizes))[isinstance(x, Remainder)]

    return evaluate(index.constant, sizes) + sum(atom(x) * evaluate(k, sizes) for x, k in index.terms)


@pytest.mark.parametrize("lens", [(M, N, 6), (M, 3, M + N, 64), (2, (N + 1) // 2, M)])
def test_ravel_and_unravel_cancel_at_symbolic_lengths(lens):
    point = variables("i", lens)
    assert unravel(ravel(point, lens), lens) == point
    position = Index.below("position", prod(lens))
    assert ravel(unravel(position, lens), lens) == position
