import itertools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibble_runtime.errors import Error
from nibble_runtime.sizes import (
    NeedsValue,
    Symbol,
    assume,
    common_factor,
    evaluate,
    hint,
    lower_bound,
    maximum,
    minimum,
    parse_length,
    proved,
    recording_assumptions,
    solve,
    upper_bound,
)

SYMBOLS = Symbol("a", 0, 9), Symbol("b", 1, 6), Symbol("c", -3, 40)
A, B, C = (symbol.size for symbol in SYMBOLS)


def compound(inner):
    """An expression is a function of three lengths, so it can be built of sizes or of plain numbers."""

    def applied(function, left, right):
        return lambda *x: function(left(*x), right(*x))

    divisors = st.sampled_from([lambda *_: 2, lambda *_: 3, lambda *_: 8, lambda a, b, c: b, lambda a, b, c: a + 2 * b])
    return st.builds(
        applied, st.sampled_from([operator.add, operator.sub, operator.mul, minimum, maximum]), inner, inner
    ) | st.builds(applied, st.sampled_from([operator.floordiv, operator.mod]), inner, divisors)


LEAVES = st.sampled_from([lambda a, b, c: a, lambda a, b, c: b, lambda a, b, c: c]) | st.integers(-4, 9).map(
    lambda number: lambda *_: number
)


@settings(max_examples=400)
@given(st.recursive(LEAVES, compound, max_leaves=6))
def test_simplifying_keeps_the_value_the_bounds_hold_it_and_the_text_reads_back(expression):
    length = expression(A, B, C)
    assert parse_length(str(length), SYMBOLS) == length == pickle.loads(pickle.dumps(length))
    for numbers in itertools.product((0, 1, 4, 9), (1, 2, 6), (-3, 0, 7, 40)):
        assert evaluate(length, dict(zip("abc", numbers, strict=True))) == expression(*numbers)
        assert lower_bound(length) <= expression(*numbers) <= upper_bound(length)


def test_equal_lengths_are_one_expression():
    assert (A + B) * 64 * B // (16 * (A + B)) == 4 * B
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4 == -(-A // 4)
    assert A // 4 * 4 + A % 4 == A
    assert minimum(A, 512) == A == maximum(A, 0)
    assert common_factor(192 * (A + B) * C, 128 * (A + B)) == 64 * (A + B)


def test_what_is_proved():
    assert proved(A * B >= A) and proved((A + 7) // 8 * 8 >= A) and proved(A % 4 < 4) and proved(minimum(A, C) <= A)
    assert not proved(A < B) and not proved(A >= B)


@pytest.mark.parametrize("use", [int, float, range, lambda n: n < 5 or 0, lambda n: n / 2, lambda n: np.array(n, "i8")])
def test_using_a_size_as_a_number_raises(use):
    with pytest.raises(NeedsValue, match="a"):
        use(A)


def test_only_what_may_fail_is_recorded():
    with recording_assumptions() as assumed:
        assert [assume(A >= 0), assume(A + B > 4), assume(A > 9)] == [True, True, False]
    assert list(map(str, assumed)) == ["a + b >= 5"]


def test_hints_follow_the_optimal_values_and_the_bounds():
    assert (hint(Symbol("n", 1, 512, (8, 64)).size), hint(2 * A)) == (64, 18)


def test_symbols_are_solved_for_in_any_order():
    assert solve([(A + B, 7), (3 * B + 1, 7)]) == {"a": 5, "b": 2}


@pytest.mark.parametrize(
    "text", ["", "a +", "d", "a // 0", "a ** 2", "__import__('os')", "1.5", "(" * 999, "a*" * 9 + "a"]
)
def test_bad_text_is_refused(text):
    with pytest.raises(Error):
        parse_length(text, SYMBOLS)


def test_a_common_factor_is_positive_whichever_term_leads():
    n = Symbol("n", 1, 300).size
    assert common_factor(12 * (half := n - n // 2), 8 * half) == 4 * half
