"""Resize, GridSample, AffineGrid and RoiAlign, against ONNX Runtime and ONNX's reference."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from nibble.builders.resize import Rounding, Transformation
from support.onnx_graphs import assert_agrees, ints, run, run_onnxruntime
from support.onnx_nodes import Fixed, node, normal

lengths = st.tuples(st.integers(2, 9), st.integers(2, 9))
transformations = st.sampled_from([name for name in get_args(Transformation) if not name.startswith("tf")])
factors = st.sampled_from([0.5, 0.6, 0.7, 0.75, 1.25, 1.5, 2, 2.3, 3])


@given(lengths, st.tuples(factors, factors), transformations, st.sampled_from(get_args(Rounding)))
def test_nearest(lens, scales, transformation, rounding):
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    assert_agrees(*node("Resize", normal(1, 2, *lens), None, Fixed(np.float32([1, 1, *scales])), **options))


@given(lengths, lengths, transformations, st.sampled_from(["linear", "cubic"]), st.booleans(), st.booleans())
def test_filters(lens, sizes, transformation, mode, antialias, exclude_outside):
    options = {"coordinate_transformation_mode": transformation, "antialias": antialias, "axes": [2, 0], "mode": mode}
    x = normal(lens[0], 2, lens[1])
    model, inputs = node("Resize", x, None, None, Fixed(ints(*sizes)), exclude_outside=exclude_outside, **options)
    np.testing.assert_allclose(*run(model, inputs), *ReferenceEvaluator(model).run(None, inputs), 1e-5, 1e-5)


@pytest.mark.parametrize("target", ["ref", "cpu"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop_and_resize(mode, target):
    roi = np.float32([0, 0, -0.2, 0.3, 1, 1, 0.85, 1.4])
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "mode": mode}
    assert_agrees(*node("Resize", normal(1, 2, 6, 7), roi, None, ints(1, 2, 5, 8), **options), target)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op_type", "opset", "scale"), [("Resize", 10, 0.6), ("Resize", 10, 2.5), ("Upsample", 9, 3)])
def test_old_opsets(op_type, opset, scale, mode):
    assert_agrees(*node(op_type, normal(1, 2, 5, 7), np.float32([1, 1, scale, 1.5]), mode=mode, opset=opset))


def test_upsample_with_scales_as_an_attribute():
    assert_agrees(*node("Upsample", normal(1, 1, 2, 3), scales=[1.0, 1.0, 2.0, 3.0], opset=7))


def test_interpolated_bytes_round_and_saturate():
    model, inputs = node("Resize", np.uint8([0, 255, 255, 0, 3]), None, np.float32([3]), mode="cubic")
    np.testing.assert_array_equal(*run(model, inputs), *ReferenceEvaluator(model).run(None, inputs), strict=True)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("nearest", 3), ("linear", 3)])
def test_grid_sample(mode, rank, padding_mode, align_corners):
    x, grid = normal(2, 3, *(4, 5, 3)[:rank]), normal(2, *(3, 6, 2)[:rank], rank) * 1.5
    assert_agrees(*node("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners))


def test_grid_sample_compiled():
    assert_agrees(*node("GridSample", normal(2, 3, 4, 5), normal(2, 3, 6, 2), padding_mode="reflection"), "cpu")


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 2, 3, 4)])
def test_affine_grid(size, align_corners):
    assert_agrees(
        *node("AffineGrid", normal(2, len(size) - 2, len(size) - 1), ints(*size), align_corners=align_corners)
    )


def regions(**options):
    """One is small, one reaches outside the image, and one is empty."""
    rois = np.float32([[1, 2, 15, 11], [3.2, 4.1, 3.9, 5], [-7, -5, 30, 9], [4, 4, 4, 4]])
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return node("RoiAlign", normal(2, 3, 7, 9), rois, ints(1, 0, 1, 0), **sizes, **options)


@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, sampling_ratio, transformation):
    assert_agrees(*regions(mode=mode, sampling_ratio=sampling_ratio, coordinate_transformation_mode=transformation))


def test_roi_align_of_opset_10_is_not_centred():
    [got], [wanted] = run(*regions(opset=10), "cpu"), run(*regions(coordinate_transformation_mode="output_half_pixel"))
    np.testing.assert_allclose(got, wanted, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "case",
    [
        node("Resize", normal(1, 1, 9, 9), None, Fixed(np.float32([1, 1, 0.4, 0.4])), mode="linear", antialias=1),
        node("DeformConv", normal(1, 1, 5, 5), Fixed(normal(1, 1, 2, 2)), Fixed(2 * normal(1, 8, 4, 4)), opset=19),
        node("RoiAlign", normal(1, 1, 6, 6), Fixed(np.float32([[7.5, 1, 12, 5]])), Fixed(ints(0)), sampling_ratio=2),
    ],
    ids=["Resize", "DeformConv", "RoiAlign"],
)
def test_an_infinity_reaches_no_output_that_does_not_read_it(case):
    model, inputs = case
    for place in range(0, inputs["x0"].size, 4):
        x = inputs["x0"].copy()
        x.flat[place] = np.inf
        [got], [wanted] = run(model, {"x0": x}), run_onnxruntime(model, {"x0": x})
        np.testing.assert_allclose(got[np.isfinite(wanted)], wanted[np.isfinite(wanted)], 1e-4, 1e-5)
