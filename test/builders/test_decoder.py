"""The builders that a transformer decoder is made of, called directly and compared with NumPy."""

import numpy as np
import pytest

from nibble.builders.attention import apply_rotary, attend, cos_sin_at, merge_heads, split_heads
from nibble.builders.masks import key_positions, query_positions, window_mask
from nibble.builders.normalization import layer_norm, rms_norm
from nibble.graph import reference
from nibble.graph.value import literal
from support.running import assert_close


def gaussian(*lens, dtype=np.float32):
    return np.random.default_rng(lens).standard_normal(lens).astype(dtype)


def evaluated(value):
    return reference.evaluate([value])[0]


@pytest.mark.parametrize(("norm", "centres"), [(rms_norm, False), (layer_norm, True)])
def test_a_norm_keeps_the_type_of_its_input_and_does_not_overflow_it(norm, centres):
    x, scale = gaussian(3, 16, dtype=np.float16) * 1000, gaussian(16)
    wide = x.astype(np.float64)
    wide -= wide.mean(-1, keepdims=True) * centres
    wanted = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * scale
    assert_close(evaluated(norm(literal(x), literal(scale), epsilon=1e-6)), wanted.astype(np.float16))


@pytest.mark.parametrize(
    ("interleaved", "first", "second"), [(False, [0, 1, 2], [3, 4, 5]), (True, [0, 2, 4], [1, 3, 5])]
)
def test_rotary_multiplies_each_pair_by_a_phase_and_leaves_the_rest(interleaved, first, second):
    x, angles, positions = gaussian(1, 2, 3, 8), gaussian(10, 3), np.array([[7, 2, 4]])
    rotated, wanted = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[positions[0]]), x.copy()
    wanted[..., first], wanted[..., second] = rotated.real, rotated.imag
    cos, sin = cos_sin_at(literal(np.cos(angles)), literal(np.sin(angles)), literal(positions))
    assert_close(evaluated(apply_rotary(literal(x), cos, sin, interleaved=interleaved)), wanted)


@pytest.mark.parametrize("before", [-1, 1])
def test_grouped_queries_attend_causally_after_a_past(before):
    q, k, v = gaussian(1, 2, 4 * 8), gaussian(1, 2, 5, 8), gaussian(1, 2, 5, 6)
    mask = window_mask(query_positions(2, first=3), key_positions(5), before=before)
    y = merge_heads(attend(split_heads(literal(q), 4), literal(k), literal(v), mask).output)

    wanted = np.empty((1, 2, 4, 6), np.float32)
    for query, head in np.ndindex(2, 4):
        seen = slice(0 if before < 0 else 3 + query - before, 3 + query + 1)
        weights = np.exp(k[0, head // 2, seen] @ q.reshape(2, 4, 8)[query, head] / 8**0.5)
        wanted[0, query, head] = weights / weights.sum() @ v[0, head // 2, seen]
    assert_close(evaluated(y), wanted.reshape(1, 2, 24))
