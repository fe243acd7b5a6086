"""The proof that a batch may be padded, against what padding really does on `ref`."""

import random

import numpy as np
import pytest

from nibble.frontends.onnx.options import ImportOptions
from nibble.frontends.onnx.source import read
from nibble.graph import ElementType, Module, Shape, mx, ops, reference
from nibble.graph.shape import ShapeError
from nibble.graph.value import literal, parameter
from nibble.programs.batches import prove_padding
from nibble.programs.opening import open_model
from nibble.programs.rows import RowsMix, growing_axes, row_digest
from support.onnx_graphs import gaussian, ints
from support.samples import onnx_model

CONSTANTS = {"w": gaussian(4, 4), "filters": gaussian(3, 1, 2, 2), "image": ints(0, 1, 4, 4), "flat": ints(-1, 4)}
CONSTANTS |= {"zero": ints(0), "one": ints(1), "two": ints(2)}
BATCH = "lens = Shape(x)  n = Gather(lens, zero)"


def padded_sizes(body):
    """Which of the batches 1 to 3 may be padded to 4. Every other length is 4 too, to invite confusion."""
    model = onnx_model(f"g (float[batch, 4, 4] x) => (float y) {{ {body} }}", **CONSTANTS)
    options = ImportOptions(batch_sizes=(4,))
    source = open_model(read(model, options), options)
    source.check()
    return prove_padding(source, {"x": (4, 4, 4)}, 4, [1, 2, 3]).pads


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "y = MatMul(w, x)",
        "t = Transpose<perm=[0, 2, 1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)",
        "rows = Reshape(x, flat)  y = Gemm(rows, w)",
        "t = Transpose<perm=[1, 0, 2]>(x)  y = ReduceSum(t, zero)",
        "i = Reshape(x, image)  c = Conv(i, filters)  y = MaxPool<kernel_shape=[2, 2]>(c)",
        "i = ArgMax<axis=2>(x)  y = Gather(w, i)",
        "c = Concat<axis=1>(x, x)  s = Slice(c, one, two, two)  y = CumSum(s, one)",
        "lens = Shape(x)  ones = ConstantOfShape<value=float[1] {1}>(lens)  y = Add(x, ones)",
        "lens = Shape(x)  each = Expand(w, lens)  y = Concat<axis=2>(x, each)",
        "y = Neg(w)",
    ],
)
def test_independent_rows_are_recognised(body):
    assert padded_sizes(body) == (1, 2, 3)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "mean = ReduceMean<axes=[0]>(x)  y = Sub(x, mean)",
        "y = ReduceSum(x)",
        "y = Concat<axis=0>(x, x)",
        "y = Gather(x, zero)",
        "rows = Reshape(x, flat)  t = Transpose(rows)  y = MatMul(rows, t)",
        "t = Transpose<perm=[1, 0, 2]>(x)  y = Reshape(t, flat)",
        "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)",
        f"{BATCH}  count = Cast<to=1>(n)  y = Div(x, count)",
        f"{BATCH}  y = Cast<to=1>(n)",
    ],
)
def test_rows_that_mix_or_feel_the_batch_size_are_not_padded(body):
    assert padded_sizes(body) == ()


def test_a_size_that_the_model_treats_differently_is_left_out():
    branches = "then_branch=a () => (float p) { p = Neg(x) }, else_branch=b () => (float q) { q = Abs(x) }"
    assert padded_sizes(f"{BATCH}  special = Equal(n, two)  y = If<{branches}>(special)") == (1, 3)


def random_step(chance, x, earlier):
    axis, count = chance.randrange(x.rank), chance.choice([2, 3])
    order = chance.sample(range(x.rank), x.rank)
    other = earlier[chance.randrange(len(earlier))]
    return chance.choice(
        [
            lambda: x.transpose(order),
            lambda: x.reshape([*x.lens[:axis], -1, *x.lens[axis + 2 :]]),
            lambda: x.reshape([*x.lens[:axis], count, -1, *x.lens[axis + 1 :]]),
            lambda: x.reshape([*x.lens[:axis], -1, count, *x.lens[axis + 1 :]]),
            lambda: x.broadcast_to([2, *x.lens]),
            lambda: x * other,
            lambda: x + x.lens[axis],
            lambda: x - ops.ReduceMax((axis,))(x),
            lambda: x.slice(axis, 0, count),
            lambda: x.pad_end(axis, 1),
            lambda: ops.Reverse((axis,))(x),
            lambda: ops.Softmax(axis)(x),
            lambda: ops.PrefixScanSum(axis, reverse=True)(x),
            lambda: ops.Concat(axis)(x, x),
            lambda: ops.Gather(axis)(x, literal(ints(-1, 0).reshape(2, 1))),
            lambda: ops.Argsort()(x).convert(x.type),
            lambda: ops.Dot()(x, x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])),
            lambda: mx.fake_quantize(x, axis),
        ]
    )()


def random_graph(seed, batch):
    chance, values = random.Random(seed), [parameter("x", Shape(ElementType.F32, (batch, 6, 4)))]
    for _ in range(4):
        values.append(random_step(chance, values[-1], values))
    return Module((values[0],), (values[-1],))


def test_whatever_is_proved_of_a_random_graph_is_true():
    proved = 0
    for seed in range(600):
        size = 1 + seed % 3
        try:
            small, large = random_graph(seed, size), random_graph(seed, 4)
            [axis] = axes = growing_axes(small, large)
            if row_digest(small, size, {"x": 0}, axes) != row_digest(large, 4, {"x": 0}, axes):
                continue
        except (RowsMix, ShapeError):
            continue
        x = gaussian(4, 6, 4, seed=seed)
        [wanted], [whole] = reference.run(small, [x[:size]]), reference.run(large, [x])
        np.testing.assert_allclose(whole.take(range(wanted.shape[axis]), axis), wanted, 1e-4, 1e-4, err_msg=f"{seed=}")
        proved += 1
    assert proved > 50
