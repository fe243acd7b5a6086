"""The short-time Fourier transform, against ONNX Runtime."""

import numpy as np
import pytest

import nibble
from support.onnx_graphs import assert_agrees, run
from support.onnx_nodes import Fixed, node, normal

STEP, LENGTH = Fixed(np.int64(3)), Fixed(np.int64(8))


@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("framing", [(normal(8),), (None, LENGTH), (normal(8), LENGTH)])
@pytest.mark.parametrize("lens", [(2, 21), (1, 8), (2, 21, 1)])
def test_a_real_signal_of_either_rank(lens, framing, onesided):
    assert_agrees(*node("STFT", normal(*lens), STEP, *framing, onesided=onesided))


def test_a_signal_of_rank_two_with_two_samples_is_not_complex():
    [y] = run(*node("STFT", np.float32([[1, 3]]), STEP, None, Fixed(np.int64(2))), "cpu")
    np.testing.assert_allclose(y, [[[[4, 0], [-2, 0]]]], atol=1e-6)


@pytest.mark.parametrize("lens", [(21,), (2, 21, 3)])
def test_other_lengths_are_refused(lens):
    with pytest.raises(nibble.Error, match=r"the signal must have lengths \[batch, time, 1\] or"):
        run(*node("STFT", normal(*lens), STEP, None, LENGTH))
