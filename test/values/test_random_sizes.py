"""Seeded random ONNX graphs with open axes: each is compiled once, and compared with its fixed import at many sizes.

By default the targets share out a few seeds. `NIBBLE_RANDOM_GRAPHS=500` tries a fifth as many on each of them.
"""

import os
import random
from itertools import product

import numpy as np
import pytest

import nibble
from nibble.graph import reference
from nibble.passes.pipeline import fuse_for
from nibble_runtime.sizes import LONGEST, evaluate
from support.onnx_graphs import gaussian, run, with_weights
from support.running import assert_close, require_device

WIDTH = 12
MOST_ROWS, MOST_COLUMNS = 5, 300

CONSTANTS = f"""<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] minus = {{-1}},
    int64[1] far = {{9223372036854775807}}, int64[1] near = {{-9223372036854775807}}, int64[1] width = {{{WIDTH}}},
    int64[2] heads = {{3, 4}}, int64[6] pads = {{0, 2, 0, 0, 1, 0}}, int64[3] twice = {{1, 2, 1}},
    int64 i0 = {{0}}, int64 i1 = {{1}}, float half = {{0.5}}, float[3] scales = {{1, 1.5, 1}}>"""

WEIGHTS = {"w": (WIDTH, WIDTH), "g": (WIDTH,), "f": (WIDTH, WIDTH, 3), "d": (WIDTH, 1, 3)}


def channels_first(step):
    return f"$t = Transpose<perm=[0,2,1]>($x)  $c = {step}  $y = Transpose<perm=[0,2,1]>($c)"


# Each takes `$x` of [rows, columns, WIDTH] to `$y` of that rank and width.
STEPS = [
    "$p = MatMul($x, w)  $q = Add($p, g)  $y = Tanh($q)",
    "$y = LayerNormalization($x, g, g)",
    "$y = Softmax<axis=1>($x)",
    "$m = ReduceSum($x, one)  $s = Tanh($m)  $y = Sub($x, $s)",
    "$m = ReduceMean($x, zero)  $y = Mul($x, $m)",
    "$c = CumSum($x, i1)  $y = Tanh($c)",
    "$n = Neg($x)  $y = Concat<axis=1>($x, $n)",
    "$y = Slice($x, one, far, one, two)",
    "$y = Slice($x, minus, near, one, minus)",
    "$s = Shape<start=1,end=2>($x)  $h = Div($s, two)  $y = Slice($x, $h, $s, one)",
    "$a, $b = Split<axis=1,num_outputs=2>($x)  $y = Concat<axis=1>($b, $a)",
    "$y = Pad($x, pads)",
    "$y = Tile($x, twice)",
    "$y = Transpose<perm=[1,0,2]>($x)",
    '$y = Resize<mode="linear">($x, , scales)',
    "$y = Trilu($x)",
    '$s = Einsum<equation="bic,bid->bcd">($x, $x)  $t = Tanh($s)  $y = MatMul($x, $t)',
    """$s = Shape($x)  $n = Gather($s, i1)  $r = Range(i0, $n, i1)  $f = Cast<to=1>($r)  $u = Unsqueeze($f, one)
       $p = Sin($u)  $y = Add($x, $p)""",
    """$s = Shape<end=2>($x)  $to = Concat<axis=0>($s, heads)  $r = Reshape<allowzero=1>($x, $to)
       $q = Transpose<perm=[0,2,1,3]>($r)  $k = Transpose<perm=[0,2,3,1]>($r)  $d = MatMul($q, $k)  $e = Mul($d, half)
       $p = Softmax($e)  $o = MatMul($p, $q)  $t = Transpose<perm=[0,2,1,3]>($o)  $z = Shape($x)
       $y = Reshape<allowzero=1>($t, $z)""",
    channels_first("Conv<pads=[1,1],strides=[2]>($t, f)"),
    channels_first(f'Conv<auto_pad="SAME_UPPER",group={WIDTH}>($t, d, g)'),
    channels_first("ConvTranspose<strides=[2],pads=[1,0]>($t, f)"),
    channels_first("MaxPool<kernel_shape=[3],strides=[2],pads=[1,1],ceil_mode=1>($t)"),
    channels_first("AveragePool<kernel_shape=[2],pads=[1,0]>($t)"),
    channels_first("InstanceNormalization<epsilon=0.1>($t, g, g)"),
]


def random_model(seed):
    rng = random.Random(seed)
    steps = [STEPS[seed % len(STEPS)], *rng.sample(STEPS, 2)]
    rng.shuffle(steps)
    body = "  ".join(
        step.replace("$x", f"x{i}").replace("$y", f"x{i + 1}").replace("$", f"s{i}_") for i, step in enumerate(steps)
    )
    ends = f"(float[rows, columns, {WIDTH}] x0) => (float x{len(steps)})"
    model = with_weights(f"g {ends} {CONSTANTS} {{ {body} }}", **WEIGHTS)
    for tensor in model.graph.initializer[-len(WEIGHTS) :]:
        tensor.raw_data = (np.frombuffer(tensor.raw_data, np.float32) / 4).tobytes()
    return model


def opened(model, most_columns=MOST_COLUMNS):
    between = nibble.shape.dynamic_dimension
    ranges = {"rows": between(0, MOST_ROWS), "columns": between(0, most_columns)}
    return nibble.parse_onnx_buffer(model.SerializeToString(), dim_params=ranges)


def assert_agrees_at(model, runnable, sizes):
    """A size that the fixed import refuses, as it does a window wider than its axis, is left out."""
    compared = 0
    for size in sizes:
        inputs = {"x0": gaussian(*size, WIDTH)}
        try:
            [want] = run(model, inputs)
        except nibble.Error:
            continue
        assert_close(runnable(inputs)[0], want, 1e-4)
        compared += 1
    assert compared >= len(sizes) // 3


def around_variants(executable, most):
    """The sizes on either side of each change of variant."""
    variants = {(x.rows, x.up_to) for kernel in executable.kernels for x in kernel.variants}
    return {
        (1, n + step)
        for (rows, up_to), n, step in product(variants, range(most), (0, 1))
        if evaluate(rows, {"rows": 1, "columns": n}) <= up_to < evaluate(rows, {"rows": 1, "columns": n + 1})
    }


def cases():
    if count := os.environ.get("NIBBLE_RANDOM_GRAPHS"):
        return list(product(range(int(count) // 5), ["cpu", "gfx950", "sm_90"]))
    return [(23, "cpu"), (18, "cpu"), (19, "gfx950")]


@pytest.mark.parametrize(("seed", "target"), cases())
def test_one_compilation_serves_every_size(seed, target, compilations):
    most, tiles = (33, [16]) if target.startswith("gfx") else (MOST_COLUMNS, [16, 32, 64, 128])
    program = opened(model := random_model(seed), most)
    program.compile(nibble.get_target(target))
    require_device(target)
    count, runner = len(compilations), program._native
    assert runner, program._runner.notice.reason
    runner.session.run({"x0": np.full((MOST_ROWS, most, WIDTH), np.nan, np.float32)})  # Leaves NaN in all the memory.
    sizes = {(0, 3), (2, 0), (1, 1), (3, 13), (MOST_ROWS, 2), (1, most), *around_variants(runner.executable, most)}
    sizes |= {(2, tile + step) for tile in tiles for step in (-1, 0, 1)}
    assert_agrees_at(model, runner.session.run, sorted(sizes, key=np.prod, reverse=True))
    assert len(compilations) == count


@pytest.mark.parametrize("seed", range(int(os.environ.get("NIBBLE_RANDOM_GRAPHS", len(STEPS)))))
def test_the_graph_passes_keep_the_values_at_every_size(seed):
    model, target = random_model(seed), nibble.get_target(["cpu", "gfx950", "sm_90"][seed % 3])
    fused = fuse_for(opened(model, LONGEST)._source().graph(), target)
    assert_agrees_at(model, lambda x: reference.run(fused, [x["x0"]]), [(2, 7), (1, 1), (3, 16), (0, 2), (2, 0)])
