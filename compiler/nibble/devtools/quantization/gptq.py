"""Error-compensating rounding: GPTQ, in the form known as LDLQ, which needs no inverse.

A row of weights that is off by `e` changes the layer's outputs by `e H e'` in square, where `H` is the Gram matrix of
its inputs. Write `H = U D U'`, with `U` unit upper triangular. The loss is then the sum of `D[k] (e U)[k]²`, and term
`k` depends only on the columns up to `k`. So each column in turn is rounded to make its own term least.
"""

import numpy as np

from nibble.devtools.quantization.rounding import Rounded, candidate_scales, in_blocks, nearest, restored
from nibble.graph import Array, ops

DAMPING = 0.01
"""The share of its mean that is added to the Gram matrix's diagonal, so that what calibration missed still counts."""


def gptq(matrix: Array, gram: Array) -> Rounded:
    blocks = in_blocks(matrix)
    gram = _damped(np.pad(gram, (0, blocks[0].size - len(gram))))
    order = _strongest_first(np.diag(gram))
    feedback, importance = _factors(gram[np.ix_(order, order)])

    columns = np.ascontiguousarray(blocks.reshape(len(matrix), -1).T[order])
    errors = np.empty_like(columns)
    elements, scales = [], []
    for start in range(0, len(columns), ops.MX_BLOCK):
        block = slice(start, start + ops.MX_BLOCK)
        wanted = columns[block] + feedback[:start, block].T @ errors[:start]
        numbers, scale = _round_block(columns[block], wanted, feedback[block, block], importance[block])
        errors[block] = columns[block] - restored(numbers, scale)
        elements.append(numbers)
        scales.append(scale)

    positions = np.argsort(order)
    block_positions = positions[:: ops.MX_BLOCK] // ops.MX_BLOCK
    return Rounded(np.concatenate(elements)[positions[: matrix.shape[1]]].T, np.stack(scales)[block_positions].T)


def _damped(gram: Array) -> Array:
    typical = np.diag(gram).mean(dtype=np.float64) or 1
    return gram / typical + DAMPING * np.eye(len(gram))


def _strongest_first(energies: Array) -> Array:
    """Orders columns by falling energy, keeping blocks whole. The last columns' errors go uncompensated."""
    energies = energies.reshape(-1, ops.MX_BLOCK)
    within = np.argsort(-energies, 1, kind="stable") + np.arange(0, energies.size, ops.MX_BLOCK)[:, None]
    return within[np.argsort(-energies.sum(1), kind="stable")].ravel()


def _factors(gram: Array) -> tuple[Array, Array]:
    """Factorises the Gram matrix as `U D U'`, and returns `U` and the diagonal of `D`."""
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    return (upper / np.diag(upper)).astype(np.float32), np.diag(upper) ** 2


def _round_block(columns: Array, wanted: Array, feedback: Array, importance: Array) -> tuple[Array, Array]:
    """Rounds `[32, rows]` under each candidate scale, and keeps for each row the elements and scale that lose least.

    `wanted` is `columns`, corrected for the errors of earlier blocks.
    """
    candidates = candidate_scales(np.abs(wanted).max(0))
    scales = candidates.astype(np.float32)
    errors = np.empty((len(columns), *scales.shape), np.float32)
    losses = np.zeros(scales.shape)
    elements = []
    for k, column in enumerate(columns):
        aim = wanted[k] + np.tensordot(feedback[:k, k], errors[:k], 1)
        elements.append(nearest(aim, scales))
        values = restored(elements[k], scales)
        errors[k] = column - values
        losses += importance[k] * np.square(aim - values, dtype=np.float64)
    best, rows = losses.argmin(0), np.arange(columns.shape[1])
    return np.stack(elements)[:, best, rows], candidates[best, rows]
