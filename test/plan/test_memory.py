import itertools

from hypothesis import given
from hypothesis import strategies as st

from nibble.graph import ops
from nibble.plan.memory import plan_arena, size_of
from support.running import tensor


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=12))
def test_values_that_are_live_together_share_no_byte(choices):
    values = [tensor("x", "float", 40)]
    for a, b in choices:
        values.append(ops.Concat(0)(values[a % len(values)], values[b % len(values)]))
    calls = values[1:]
    offsets, size = plan_arena(calls, elsewhere=())
    for (i, early), (j, late) in itertools.combinations(enumerate(calls), 2):
        if any(early in call.inputs for call in calls[j:]):
            apart = offsets[early] + size_of(early) <= offsets[late] or offsets[late] + size_of(late) <= offsets[early]
            assert apart, (i, j)
    assert size >= max(offsets[call] + size_of(call) for call in calls)


def test_a_chain_takes_turns_in_two_places():
    calls = list(itertools.accumulate(range(9), lambda x, _: -x, initial=tensor("x", "float", 64)))[1:]
    assert plan_arena(calls, elsewhere=())[1] == 2 * 256
