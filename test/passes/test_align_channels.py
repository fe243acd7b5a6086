"""Aligned convolutions give the same values, infinities included."""

import numpy as np
import pytest

from nibble.graph import ops, reference
from nibble.graph.value import literal
from nibble.passes import align_channels
from support.running import assert_close, module_of, random_inputs, tensor


@pytest.mark.parametrize("seed", range(12))
def test_random_windows(seed, monkeypatch):
    monkeypatch.setattr(align_channels, "LEAST_WORK", 0)
    monkeypatch.setattr(align_channels, "is_narrow", lambda op, filters: False)
    rng, rank, channels = np.random.default_rng(seed), 1 + seed % 3, [1, 3, 7, 11][seed % 4]
    window, stride, dilation, before, after = (tuple(rng.integers(1, 4, rank).tolist()) for _ in range(5))
    filters = literal(rng.standard_normal((5, channels, *window)).astype(np.float16))
    x = tensor("x", "half", 2, channels, *[8] * rank)
    module = module_of(ops.Convolution((*before, *after), stride, dilation)(x, filters))
    [image] = random_inputs(module).values()
    image[(0, 0, *[3] * rank)] = np.inf
    aligned = align_channels.align_channels(module)
    assert aligned.outputs[0].inputs[0].lens[1] % 8 == 0
    assert_close(*reference.run(aligned, [image]), *reference.run(module, [image]))
