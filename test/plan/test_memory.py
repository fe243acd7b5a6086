import itertools

from hypothesis import given
from hypothesis import strategies as st

from nibble.graph import ElementType, Shape
from nibble.plan.ir import Plan, Step, Temporary
from nibble.plan.memory import plan_arena


def planned(steps, lengths):
    temporaries = tuple(Temporary(name, Shape(ElementType.F32, [n])) for name, n in lengths.items())
    return plan_arena(Plan("main", (), (), (), temporaries, tuple(steps)))


@given(st.lists(st.tuples(st.integers(0, 99), st.lists(st.integers(0, 300), min_size=1, max_size=3)), max_size=12))
def test_values_that_are_live_together_share_no_byte(choices):
    steps, lengths = [], {}
    for read, results in choices:
        reads = (list(lengths)[read % len(lengths)],) if lengths else ()
        written = {f"t{len(lengths) + i}": n for i, n in enumerate(results)}
        steps.append(Step("k", reads, tuple(written)))
        lengths |= written
    plan = planned(steps, lengths)
    uses = {name: [i for i, step in enumerate(steps) if name in step.arguments] for name in lengths}
    for a, b in itertools.combinations(plan.temporaries, 2):
        if uses[a.name][-1] >= uses[b.name][0]:
            assert a.offset != b.offset and (a.offset + a.size <= b.offset or b.offset + b.size <= a.offset)
    assert all(x.offset + x.size <= plan.arena for x in plan.temporaries)


def test_a_chain_takes_turns_in_two_places():
    steps = [Step("k", (f"t{i - 1}",) if i else (), (f"t{i}",)) for i in range(9)]
    assert planned(steps, {f"t{i}": 64 for i in range(9)}).arena == 2 * 256
