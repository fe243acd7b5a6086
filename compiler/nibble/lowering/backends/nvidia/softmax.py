"""The running softmax of `nvidia.attention`, on the registers of a `wgmma` result.

Of each 8 keys, a lane has two in one row and two in the eighth row after. The softmax takes as long as the products, so
most blocks do the least that will serve. They keep the shift of the block before, as long as no weight would outgrow
f16, and then need no maximum across lanes and no decay of the sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import e, inf, log2

from nibble.lowering.backends.nvidia import instructions
from nibble.lowering.backends.nvidia.frame import NvidiaFrame
from nibble.lowering.emit.ssa import Val, constant, intrinsic, maximum, multiply_add
from nibble.lowering.schedules.attention import shift_for

BOOST = 9
"""The score that set the shift has the weight 2^9, which keeps small weights clear of the coarse subnormals of f16."""

SLACK = 6
"""A later weight may be 2^6 times that."""

LARGEST_FOLDED = 1024
"""The largest shift, in powers of two, that may be rounded to f32 and so be subtracted by the multiply-add."""

ROWS = range(2)


def row_of(register: int) -> int:
    return register // 2 % 2


def in_row(registers: list[Val], row: int) -> list[Val]:
    return [x for i, x in enumerate(registers) if row_of(i) == row]


@dataclass(frozen=True)
class Decay:
    """The factor for each row's sums, and whether those are all 1 throughout the warp."""

    is_steady: Val
    factors: list[Val]


@dataclass(frozen=True)
class Softmax:
    """Its state is the score that set each row's shift, and then this lane's total for each row."""

    frame: NvidiaFrame
    scale: float
    """A positive factor that the scores still lack."""

    @property
    def _factor(self) -> float:
        return self.scale * log2(e)

    def first(self, scores: list[Val]) -> tuple[list[Val], list[Val]]:
        """Gives the weights of the first block, and the state."""
        largest = self._largest(scores, [constant(-inf, "f32")] * 2)
        weights = self._weights(self._shifted(scores, largest), [constant(BOOST, "f32")] * 2)
        return weights, [*largest, *(reduce(Val.__add__, in_row(weights, row)) for row in ROWS)]

    def next(self, scores: list[Val], state: list[Val]) -> tuple[list[Val], list[Val], Decay]:
        """Gives the weights of a further block, the new state, and the decay of the sums so far."""
        before, totals, one = state[:2], state[2:], constant(1, "f32")
        is_steady = instructions.in_every_lane(self._fits(scores, before, 0) & self._fits(scores, before, 1))

        def branch(keeps_shift: bool) -> list[Val]:
            if keeps_shift:
                return [*before, *(multiply_add(x, -self._factor, BOOST) for x in before), one, one, *scores]
            largest = self._largest(scores, before)
            decays = [self.frame.exp2((x - shift_for(y)) * self._factor) for x, y in zip(before, largest, strict=True)]
            return [*largest, *[one.like(BOOST)] * 2, *decays, *instructions.pinned(self._shifted(scores, largest))]

        chosen = self.frame.choose(is_steady, [*[one] * 6, *scores], branch)
        largest, decays, weights = chosen[:2], chosen[4:6], self._weights(chosen[6:], chosen[2:4])
        totals = [multiply_add(totals[row], decays[row], _in_chains(Val.__add__, in_row(weights, row))) for row in ROWS]
        return weights, [*largest, *totals], Decay(is_steady, decays)

    def decayed(self, sums: list[Val], decay: Decay) -> list[Val]:
        def branch(is_steady: bool) -> list[Val]:
            return (
                sums if is_steady else instructions.pinned([x * decay.factors[row_of(i)] for i, x in enumerate(sums)])
            )

        return self.frame.choose(decay.is_steady, sums, branch)

    def finished(self, state: list[Val], row: int) -> tuple[Val, Val]:
        """Gives a row's shift, and the total of its weights as they would be without the boost."""
        return state[row] * self.scale, self.frame.combine_across(state[2 + row], 4, Val.__add__) * 2.0**-BOOST

    def _fits(self, scores: list[Val], before: list[Val], row: int) -> Val:
        """Emits whether this lane's scores of a row can keep its shift.

        Beside a positive limit, floats compare as integers do, of which one instruction takes the largest of three.
        """
        limit = before[row] + SLACK / self._factor
        is_usable = (limit > 0) & (limit < LARGEST_FOLDED / self._factor)
        largest = _in_chains(maximum, [x.bitcast("i32") for x in in_row(scores, row)])
        return is_usable & (largest <= limit.bitcast("i32"))

    def _largest(self, scores: list[Val], before: list[Val]) -> list[Val]:
        own = (_in_chains(_larger, [*in_row(scores, row), before[row]]) for row in ROWS)
        return [self.frame.combine_across(x, 4, _larger) for x in own]

    def _shifted(self, scores: list[Val], largest: list[Val]) -> list[Val]:
        shifts = list(map(shift_for, largest))
        return [x - shifts[row_of(i)] for i, x in enumerate(scores)]

    def _weights(self, scores: list[Val], offsets: list[Val]) -> list[Val]:
        return [self.frame.exp2(multiply_add(x, self._factor, offsets[row_of(i)])) for i, x in enumerate(scores)]


def _larger(a: Val, b: Val) -> Val:
    return intrinsic("llvm.maximum", a, b)


def _in_chains(combine: Callable[[Val, Val], Val], values: list[Val]) -> Val:
    """Combines the values in two chains, whose latencies overlap."""
    return combine(reduce(combine, values[::2]), reduce(combine, values[1::2]))
