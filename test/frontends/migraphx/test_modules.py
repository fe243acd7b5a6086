"""Operators that take modules."""

import msgpack
import numpy as np
import pytest

import nibble
from support.building import add, copies, run, scalar, shape_of, started

F, L = np.float32, np.int64
X = F([[1, -2, 3], [4, 5, -6]])


def submodule(program, name, **inputs):
    module = program.create_module(name)
    return module, *(module.add_parameter(key, shape_of(array)) for key, array in inputs.items())


def elements(module, instruction):
    count = len(instruction.shape().sub_shapes())
    return [add(module, "get_tuple_elem", instruction, index=index) for index in range(count)]


def lists(program, target="ref", **inputs):
    return [output.tolist() for output in run(program, target, **inputs)]


def branching():
    program, main, condition, x = started(condition=scalar(1, "bool"), x=X)
    (first,), (second, y) = submodule(program, "then"), submodule(program, "else", y=X)
    first.add_return([add(first, "neg", x)])
    second.add_return([add(second, "mul", x, y)])
    main.add_return(elements(main, add(main, "if", condition, add(main, "abs", x), modules=[first, second])))
    return program


@pytest.mark.parametrize(("condition", "wanted"), [(True, -X), (False, X * abs(X))])
def test_a_branch_sees_the_values_around_it(tmp_path, condition, wanted):
    for copy, target in zip(copies(branching(), tmp_path), ["cpu", "ref", "ref"], strict=True):
        assert copy == branching()
        assert lists(copy, target, condition=np.bool_([condition]), x=X) == [wanted.tolist()]


def test_the_branch_that_is_not_taken_may_index_out_of_range():
    program, main, condition, index = started(condition=np.bool_([0]), index=L([0]))
    (first,), (second,) = submodule(program, "then"), submodule(program, "else")
    add(first, "gather", F([1, 2]), index)
    second.add_literal(F([-1]))
    add(main, "if", condition, modules=[first, second])
    assert lists(program, condition=np.bool_([False]), index=L([7])) == [[-1]]


def looping(trips=None, **attributes):
    """Doubles x, adds the step's number, and goes on while the result is below 20."""
    program, main, count, x = started(count=L([0]), x=F([0]))
    body, step, _, carried = submodule(
        program, "body", step=scalar(0, "int64"), going=scalar(1, "bool"), carried=F([0])
    )
    new = add(body, "add", add(body, "add", carried, carried), add(body, "convert", step, target_type="float"))
    body.add_return([add(body, "convert", add(body, "less", new, F([20])), target_type="bool"), new, new])
    loop = add(main, "loop", count if trips is None else L([trips]), scalar(1, "bool"), x, modules=[body], **attributes)
    main.add_return(elements(main, loop))
    return program


@pytest.mark.parametrize(
    ("count", "x", "last", "scanned"), [(3, 1, 12, [2, 5, 12, 0]), (4, 6, 25, [12, 25, 0, 0]), (0, 7, 7, [0, 0, 0, 0])]
)
def test_a_loop_ends_by_its_count_or_its_condition(tmp_path, count, x, last, scanned):
    for program in (looping(max_iterations=4), looping(count, max_iterations=4)):
        assert [shape.lens() for shape in program.get_output_shapes()] == [[1], [4, 1]]
        for copy in copies(program, tmp_path):
            assert lists(copy, count=L([count]), x=F([x])) == [[last], [[n] for n in scanned]]


def test_a_scan_output_may_run_backwards():
    program = looping(3, max_iterations=3, scan_output_directions=[1])
    assert lists(program, count=L([0]), x=F([1]))[1] == [[12], [5], [2]]


def test_a_loop_does_not_overrun_its_scan_outputs():
    with pytest.raises(nibble.Error, match="3 steps are past max_iterations=2"):
        run(looping(max_iterations=2), count=L([3]), x=F([1]))


def test_a_loops_parameters_are_found_in_the_order_in_which_migraphx_saves_them():
    tree = msgpack.unpackb(nibble.save_buffer(looping(3)))
    nodes = tree["modules"]["body"]["nodes"]
    nodes[:3] = reversed(nodes[:3])
    assert lists(nibble.load_buffer(msgpack.packb(tree)), count=L([0]), x=F([1]))[0] == [12]


def test_a_step_may_decide_a_slice():
    program, main, x = started(x=X)
    body, step, going, total = submodule(program, "body", step=L([0]), going=np.bool_([1]), total=X[:1])
    row = add(body, "slice", x, step, add(body, "add", step, L([1])), axes=[0])
    body.add_return([going, add(body, "add", total, row)])
    add(main, "loop", L([2]), np.bool_([True]), np.zeros((1, 3), F), modules=[body])
    assert program.get_output_shapes() == [nibble.shape(lens=[1, 3])]
    assert lists(program, x=X) == [[[5, 3, -3]]]


def difference(program, name):
    """`x0 - 2 * x1`, with the parameters declared out of order."""
    module, second, first = submodule(program, name, x1=scalar(0), x0=scalar(0))
    module.add_return([add(module, "sub", first, add(module, "mul", second, scalar(2)))])
    return module


def test_a_pointwise_module_runs_within_a_fused_reduction(tmp_path):
    program, main, x = started(x=X)
    fused, given = submodule(program, "fused", x0=X)
    largest = add(fused, "multibroadcast", add(fused, "reduce_max", given, axes=[1]), out_lens=[2, 3])
    fused.add_return([add(fused, "pointwise", given, largest, modules=[difference(program, "main:pointwise0")])])
    wrappers = ["fused_reduce", "split_fused_reduce", "group", "run_on_target", "select_module"]
    main.add_return([add(main, name, x, modules=[fused]) for name in wrappers])
    for copy in copies(program, tmp_path):
        assert lists(copy, x=X) == [(X - 2 * X.max(1, keepdims=True)).tolist()] * len(wrappers)


def test_a_fused_concatenation_deals_its_inputs_to_its_modules():
    program, main = started()
    modules = [difference(program, name) for name in ("first", "second", "after")]
    add(main, "fused_concat", F([9]), F([1]), F([5, 6]), F([1, 1]), F([0, 1, 2]), modules=modules)
    assert lists(program) == [[7, 1, 0]]


def test_instructions_are_known_across_modules():
    [_, x, _, branch, *_, last] = branching().get_main_module()
    assert [user.name() for user in x.outputs()] == ["abs", "neg", "mul"]
    assert (branch.shape().type_string(), branch.shape().sub_shapes()) == ("tuple_type", [x.shape()])
    assert last.name() == "@return"


def used(program, main, x):
    module = difference(program, "used")
    add(main, "pointwise", x, x, modules=[module])
    return module


def leaking(program, main, x):
    (_, inner), (module,) = submodule(program, "first", y=X), submodule(program, "second")
    add(module, "neg", inner)
    add(main, "group", modules=[module])


def nested(program, main, x):
    inner = difference(program, "innermost")
    for depth in range(40):
        outer, *inputs = submodule(program, f"level{depth}", x0=scalar(0), x1=scalar(0))
        add(outer, "group", *inputs, modules=[inner])
        inner = outer


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p, m, x: p.create_module("main"), "a string that no other module has"),
        (lambda p, m, x: add(m, "neg", x, modules=[difference(p, "d")]), "neg takes no modules"),
        (lambda p, m, x: add(m, "group", x, modules=[m]), "neither its own module nor the main one"),
        (lambda p, m, x: add(m, "group", x, modules=[difference(nibble.program(), "d")]), "this program's"),
        (lambda p, m, x: add(m, "pointwise", x, modules=[difference(p, "d")]), "1 inputs do not go with"),
        (lambda p, m, x: add(m, "group", x, x, modules=[difference(p, "d")]), "parameter 'x1' of module 'd' is"),
        (lambda p, m, x: used(p, m, x).replace_return([x]), "'used' is in use by pointwise, so it cannot change"),
        (leaking, "not an instruction of this module, nor of one that encloses its use"),
        (nested, "nest deeper than the limit of 32"),
    ],
)
def test_misuse_is_an_error(misuse, message):
    with pytest.raises(nibble.Error, match=message):
        misuse(*started(x=X))
