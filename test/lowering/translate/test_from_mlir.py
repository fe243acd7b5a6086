"""Functions as rocMLIR's users write them are raised to graphs that compute the right values."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from nibble.graph import ElementType, Shape, reference
from nibble.lowering.translate.from_mlir import raise_function
from nibble.lowering.translate.function_attributes import chip_of, is_kernel
from nibble_dialects import Diagnostic, create_context, parse
from nibble_dialects.migraphx import Shaped

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(scope="module", autouse=True)
def context():
    with create_context():
        yield


def raised(inputs, body, result):
    """The graph of a function of `%a`, `%b`... that returns `%y`. Types are in their short spelling."""
    arguments = ", ".join(f"%{name}: !migraphx.shaped{type}" for name, type in zip("abcd", inputs, strict=False))
    result = f"!migraphx.shaped{result}"
    module = parse(f"func.func @f({arguments}) -> {result} {{\n{body}\nreturn %y : {result}\n}}", "f.mlir")
    return raise_function(module.body.operations[0])


def applied(name, inputs, result, attributes=""):
    operands = ", ".join(f"%{letter}" for letter in "abcd"[: len(inputs)])
    arrow = "to" if name == "convert" else "->"
    return raised(
        inputs, f"%y = migraphx.{name} {operands} {{{attributes}}} : {', '.join(inputs)} {arrow} {result}", result
    )


def run(graph, *arguments):
    arrays = [
        np.asarray(x).astype(p.type.dtype).reshape(p.lens) for x, p in zip(arguments, graph.parameters, strict=True)
    ]
    return reference.run(graph, arrays)[0]


def test_every_operator_of_rocmlir_is_raised_and_runs():
    module = parse((Path(__file__).parents[2] / "dialects" / "Inputs" / "rocmlir.mlir").read_text())
    for function in module.body.operations:
        graph = raise_function(function)
        outputs = reference.run(graph, [np.ones(x.lens, x.type.dtype) for x in graph.parameters])
        assert [y.shape for y in outputs] == [Shaped.from_generic(str(type)).lens for type in function.type.results]
    marks = [(is_kernel(function), chip_of(function)) for function in module.body.operations]
    assert marks[:3] == [(True, "gfx950"), (True, "gfx942"), (False, None)]


@pytest.mark.parametrize(
    ("lens", "strides"),
    [((3, 4), (4, 1)), ((4, 3), (1, 4)), ((3, 4), (0, 1)), ((3, 3), (6, 1)), ((3, 3), (3, 1)), ((3, 1), (2, 1))],
)
def test_a_native_fp4_argument_reads_the_nibbles_at_its_strides(lens, strides):
    memory = np.random.default_rng(0).integers(0, 256, 16, np.uint8)
    nibbles = np.stack([memory & 15, memory >> 4], 1).ravel()
    graph = applied("convert", [str(Shaped("f4E2M1FN", lens, strides))], str(Shaped.standard("f32", lens)))
    [pairs] = graph.parameters
    assert pairs.type is ElementType.FP4X2
    found = run(graph, as_strided(memory, pairs.lens, pairs.shape.strides))
    np.testing.assert_array_equal(found, E2M1[as_strided(nibbles, lens, strides)])


def test_a_native_fp4_result_is_rounded_and_packed():
    graph = applied("convert", ["<2x2xf32, 2x1>"], "<2x2xf4E2M1FN, 1x2>")
    assert graph.outputs[0].shape == Shape(ElementType.FP4X2, (1, 2))
    assert run(graph, [[2.5, 100], [-0.3, 2.51]]).tolist() == [[0x94, 0x57]]


def test_an_fp4_literal_holds_its_numbers():
    body = """%c = migraphx.literal(dense<[0.5, -6.0]> : tensor<2xf4E2M1FN>) : <2xf4E2M1FN, 1>
              %y = migraphx.convert %c : <2xf4E2M1FN, 1> to <2xf32, 1>"""
    assert run(raised([], body, "<2xf32, 1>")).tolist() == [0.5, -6]


def test_bytes_that_are_unpacked_are_still_real_fp8_to_other_users():
    body = """%u = migraphx.unpack %a {axis = 0} : <1xf8E4M3FN, 1> -> <2xf8E4M3FN, 1>
              %y = migraphx.add %u, %a : <2xf8E4M3FN, 1>, <1xf8E4M3FN, 1> -> <2xf8E4M3FN, 1>"""
    byte = 0x40  # 2 as fp8; 0 and 2 as a pair of fp4 numbers.
    assert run(raised(["<1xf8E4M3FN, 1>"], body, "<2xf8E4M3FN, 1>"), [byte]).tolist() == [2, 4]


@pytest.mark.parametrize(("type", "wanted"), [("si8", [[-1, 2], [7, -8]]), ("ui8", [[15, 2], [7, 8]])])
def test_int4_unpacks_low_nibble_first_and_keeps_its_sign(type, wanted):
    graph = applied("unpack", [f"<1x2x{type}, 2x1>"], f"<2x2x{type}, 2x1>", "axis = 0")
    assert run(graph, [0x7F, 0x82]).tolist() == wanted


@pytest.mark.parametrize(("flag", "wanted"), [("false", [-1, 7]), ("true", [15, 7])])
def test_an_earlier_unpack_states_its_sign_in_an_attribute(flag, wanted):
    graph = applied("unpack", ["<1xi8, 1>"], "<2xi8, 1>", f"axis = 0, isUnsigned = {flag}")
    assert run(graph, [0x7F]).tolist() == wanted


def test_an_int4_argument_is_a_parameter_of_half_as_many_bytes():
    graph = applied("convert", ["<4xi4, 1>"], "<4xf32, 1>")
    assert run(graph, [0x7F, 0x82]).tolist() == [-1, 7, 2, -8]


def test_converting_to_si8_means_not_zero_only_when_the_target_is_bool():
    to_bool, to_int8 = (applied("convert", ["<3xf32, 1>"], "<3xsi8, 1>", f"target_type = {n}") for n in (0, 5))
    assert run(to_bool, [0, 0.25, -3]).tolist() == [False, True, True]
    assert run(to_int8, [0, 0.25, -3]).tolist() == [0, 0, -3]


def test_a_bool_may_meet_an_int8():
    body = """%t = migraphx.convert %a {target_type = 0} : <2xsi8, 1> to <2xsi8, 1>
              %y = migraphx.add %t, %a : <2xsi8, 1>, <2xsi8, 1> -> <2xsi8, 1>"""
    assert run(raised(["<2xsi8, 1>"], body, "<2xsi8, 1>"), [0, 5]).tolist() == [0, 6]


@pytest.mark.parametrize(
    ("name", "types", "attributes", "arguments", "wanted"),
    [
        ("sub", "2x1xi32 3xi32 2x3xi32", "", [[10, 20], [1, 2, 3]], [[9, 8, 7], [19, 18, 17]]),
        ("floor", "1xi32 1xi32", "", [2**31 - 1], [2**31 - 1]),
        ("broadcast", "1x2x1xf32 1x2x2xf32", "axis = 1, out_lens = [1, 2, 2]", [[1, 2]], [[[1, 1], [2, 2]]]),
        ("quantizelinear", "3xf32 1xf32 1xi8 3xi8", "", [[5, 7, 999], 2, 1], [3, 5, 127]),
        ("dequantizelinear", "2xui8 1xf16 1xsi8 2xf16", "", [[200, 0], 0.5, -2], [101, 1]),
        ("dot", "2x1x2xf32 2x1xf32 2x1x1xf32", "", [[1, 2, 3, 4], [1, 10]], [[[21]], [[43]]]),
        ("dot", "1x2xf16 2x1xf16 1x1xf32", "", [[2048, 1], [1, 1]], [[2049]]),
        ("quant_dot", "2x1x2xi8 1x2x1xi8 2x1x1xi32", "", [[1, 2, 3, -4], [100, 100]], [[[300]], [[-100]]]),
        ("quant_dot", "1x2xi8 2x1xf8E5M2 1x1xf32", "", [[1, 2], [0.5, 4]], [[8.5]]),
    ],
)
def test_what_the_dialect_leaves_implicit(name, types, attributes, arguments, wanted):
    *inputs, result = (
        str(Shaped.standard(element, tuple(map(int, lens)))) for *lens, element in (t.split("x") for t in types.split())
    )
    assert run(applied(name, inputs, result, attributes), *arguments).tolist() == wanted


@pytest.mark.parametrize(
    ("lens", "strides"),
    [
        ((2, 3), (3, 1)),
        ((2, 3), (1, 2)),
        ((2, 3), (8, 1)),
        ((2, 3), (1, 4)),
        ((3, 1), (4, 1)),
        ((2, 3, 2), (1, 8, 2)),
        ((2, 3), (7, 2)),
    ],
)
def test_the_output_has_the_strides_of_the_result(lens, strides):
    reversed_order = Shaped.standard("f32", lens[::-1]).strides[::-1]
    graph = applied("neg", [str(Shaped("f32", lens, reversed_order))], str(Shaped("f32", lens, strides)))
    x = np.arange(np.prod(lens)).reshape(lens)
    assert graph.outputs[0].shape.strides == strides
    np.testing.assert_array_equal(run(graph, x), -x)


def scattered(x, filters, lens, before, stride, dilation, group):
    """The transposed convolution by its definition: each input element adds a copy of its filters to the result."""
    result = np.zeros(lens)
    features, channels = filters.shape[1], len(filters) // group
    for c, place, tap in itertools.product(range(len(filters)), np.ndindex(x.shape[2:]), np.ndindex(filters.shape[2:])):
        at = np.multiply(place, stride) + np.multiply(tap, dilation) - before
        if (at >= 0).all() and (at < lens[2:]).all():
            first = c // channels * features
            result[:, first : first + features, *at] += np.outer(x[:, c, *place], filters[c, :, *tap])
    return result


@pytest.mark.parametrize("seed", range(20))
def test_backwards_convolution_follows_its_definition(seed):
    rng = np.random.default_rng(seed)
    rank, group = (int(n) for n in rng.integers(1, 3, 2))
    stride, dilation, window = rng.integers(1, 4, (3, rank))
    before, after = rng.integers(0, 3, (2, rank))
    x, filters = rng.integers(-4, 5, (2, 2 * group, *[5] * rank)), rng.integers(-4, 5, (2 * group, 3, *window))
    spatial = 4 * stride + (window - 1) * dilation + 1 - before - after + rng.integers(0, stride)
    lens = (2, 3 * group, *spatial.tolist())
    *inputs, result = (str(Shaped.standard("f32", shape)) for shape in (x.shape, filters.shape, lens))
    padding = [*before.tolist(), *after.tolist()]
    attributes = f"padding = {padding}, stride = {stride.tolist()}, dilation = {dilation.tolist()}, group = {group}"
    found = run(applied("backwards_data_convolution", inputs, result, attributes), x, filters)
    np.testing.assert_array_equal(found, scattered(x, filters, lens, before, stride, dilation, group))


@pytest.mark.parametrize(
    ("name", "inputs", "result", "attributes", "message"),
    [
        ("add", ["<2xf32, 1>", "<3xf32, 1>"], "<3xf32, 1>", "", "2:6: 'migraphx.add' op lengths {2} and {3} do not"),
        ("pad", ["<2xf32, 1>"], "<3xf32, 1>", "pads = [1, 1]", "2:6: 'migraphx.pad' op gives lengths {4}, but"),
        ("neg", ["<2xi1, 1>"], "<2xi1, 1>", "", "1:1: 'func.func' op has elements of type i1"),
        ("neg", ["<2xi4, 1>"], "<2xi4, 1>", "", "2:6: 'migraphx.neg' op cannot compute in i4"),
        ("neg", ["<2x2xf32, 2x1>"], "<2x2xf32, 1x1>", "", "3:1: 'func.return' op cannot store {2, 2} with strides"),
    ],
)
def test_a_function_without_a_meaning_is_refused_at_the_guilty_operation(name, inputs, result, attributes, message):
    with pytest.raises(Diagnostic, match=re.escape(f"f.mlir:{message}")):
        applied(name, inputs, result, attributes)
