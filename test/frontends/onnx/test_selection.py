"""Operators whose result is as long as the data makes it are compiled once, and agree exactly with ONNX Runtime."""

import re

import numpy as np
import pytest

import nibble
import nibble_runtime
from support.onnx_graphs import compiled, gaussian, ints, run_onnxruntime, written

DETECTOR = """g (float[batch, boxes, 4] b, float[batch, 3, boxes] s, int64[1] most, float[1] overlap, float[1] floor)
    => (kept) { kept = NonMaxSuppression(b, s, most, overlap, floor) }"""

SELECTIONS = """g (float[rows, length] x, bool[flags] wanted, int64[1] k) => (found, picked, top, at, y, i, j, counts) {
    found = NonZero(x)
    picked = Compress<axis = 1>(x, wanted)
    top, at = TopK(x, k)
    y, i, j, counts = Unique<sorted = 0>(x)
}"""


def assert_agrees_from_one_file(text, path, *runs):
    ranges = {
        name: nibble.shape.dynamic_dimension(0, 1 << 14) for name in re.findall("batch|boxes|rows|length|flags", text)
    }
    nibble.save(compiled(model := written(text), "cpu", dim_params=ranges), path)
    program = nibble_runtime.load(path)
    for inputs in runs:
        for got, wanted in zip(program.run(inputs), run_onnxruntime(model, inputs), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_non_max_suppression_takes_any_boxes_limits_and_thresholds(tmp_path):
    def image(batch, count, most, overlap, floor):
        boxes, scores = (gaussian(batch, count, 4) * 4).round(), gaussian(batch, 3, count, seed=1).round(1)
        return {
            "b": boxes,
            "s": scores,
            "most": ints(most),
            "overlap": np.float32([overlap]),
            "floor": np.float32([floor]),
        }

    runs = (
        image(2, 900, 2**63 - 1, 0.5, -np.inf),
        image(1, 333, 5, 0.25, 0.5),
        image(1, 1, 0, 0, 0),
        image(3, 7, 9, 0, 9),
    )
    assert_agrees_from_one_file(DETECTOR, tmp_path / "nms.nib", *runs)


def test_selections_take_any_lengths_and_data(tmp_path):
    def data(rows, length, flags, k, scale):
        return {"x": (gaussian(rows, length) * scale).round() + 0, "wanted": gaussian(flags) > 0, "k": ints(k)}

    runs = data(3, 700, 700, 700, 9), data(2, 33, 20, 4, 1), data(1, 1, 1, 1, 0), data(4, 5, 9, 0, 0)
    assert_agrees_from_one_file(SELECTIONS, tmp_path / "selections.nib", *runs)
    with pytest.raises(nibble.Error, match="TopK"):
        nibble_runtime.load(tmp_path / "selections.nib").run(data(1, 3, 3, 4, 1))
