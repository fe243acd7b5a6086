"""Times seeded random shapes of each kind of work on an NVIDIA Hopper GPU, beside PyTorch, and lists the worst."""

from collections.abc import Callable
from functools import partial
from math import exp, log, prod
from random import Random

import gpu_operators as work
from gpu_timing import Row, argument_parser, run_rows
from gpu_workloads import BF16, F16, F32
from nibble.graph import ElementType

MOST_ELEMENTS = 1 << 25

COLD_BYTES = 120 << 20
"""The weights that the copies of a product have between them: over twice what L2 holds."""

Case = tuple[str, Row]


class Dice(Random):
    def length(self, least: int, most: int, multiple: int = 0) -> int:
        """Draws evenly on a log scale. Unless a `multiple` is given, a third of the lengths may be odd."""
        length, multiple = exp(self.uniform(log(least), log(most))), multiple or self.choice([1, 8, 64])
        return round(length / multiple) * multiple if length >= multiple else round(length)

    def lens(self, rank: int) -> tuple[int, ...]:
        """Cuts a random number of elements into axes, of which any may be very long or very short."""
        left, lens = self.length(1 << 14, MOST_ELEMENTS), []
        for _ in range(rank - 1):
            lens.append(self.length(2, max(left // 2, 2)))
            left //= lens[-1]
        return tuple(self.sample([*lens, self.length(max(left, 2), max(left, 2))], rank))

    def image(self, channels: int) -> tuple[int, ...]:
        side = self.length(7, 128, self.choice([1, 7, 8]))
        return self.length(1, min(max(MOST_ELEMENTS // 2 // (channels * side * side), 1), 64), 1), channels, side, side

    def type(self, *others: ElementType) -> ElementType:
        return self.choice([F16, BF16, *others])


def spelt(type: ElementType, lens: tuple[int, ...]) -> str:
    return f"{type.name.lower()} {'x'.join(map(str, lens))}"


def attention(dice: Dice) -> Case:
    shared_heads, keys, type = dice.choice([2, 4, 8, 12]), dice.length(128, 8192), dice.type()
    queries, causal = dice.choice([(1, False), (keys, False), (keys, True), (dice.length(2, keys), False)])
    batch = dice.length(1, 8192 // max(queries, keys // 8), 1)
    lens = batch, shared_heads * dice.choice([1, 1, 4]), queries, dice.choice([64, 64, 80, 96, 128, 128, 256])
    name = f"{spelt(type, lens)} on {shared_heads}x{keys}{' causal' * causal}"
    return name, Row(partial(work.attention, type, lens, shared_heads, keys, causal))


def product(weights: Callable, types: list[ElementType], bits: int, dice: Dice) -> Case:
    type, lens = dice.choice(types), (dice.length(1, 4096), dice.length(512, 8192, 64), dice.length(512, 8192, 64))
    copies = min(-(-COLD_BYTES * 8 // (prod(lens[1:]) * bits)), 12)
    return spelt(type, lens), Row(partial(work.product, weights, type, *lens, copies=copies), {"copies": 1})


def _layer(make: Callable, dice: Dice, channels: int, detail: str, *arguments: object) -> Case:
    type, lens, last = dice.choice([F16, F16, BF16]), dice.image(channels), dice.random() < 0.6
    return f"{spelt(type, lens)} {'NHWC' if last else 'NCHW'} {detail}", Row(
        partial(make, type, lens, *arguments, last)
    )


def _convolution(dice: Dice, channels: int, outputs: int, sides: list[int], groups: int) -> Case:
    side, stride = dice.choice(sides), dice.choice([1, 1, 2])
    detail = f"{side}x{side}/{stride} to {outputs}" + f" in {groups}" * (1 < groups < channels)
    return _layer(work.convolution, dice, channels, detail, outputs, side, stride, groups)


def convolution(dice: Dice) -> Case:
    return _convolution(dice, dice.length(16, 1024, 16), dice.length(16, 1024, 16), [1, 3, 3, 5], 1)


def depthwise(dice: Dice) -> Case:
    channels = dice.length(16, 1024, 8)
    return _convolution(dice, channels, channels, [3, 3, 5, 7], channels)


def grouped(dice: Dice) -> Case:
    groups, width = dice.choice([2, 4, 8, 32, 32]), dice.choice([4, 8, 16, 24, 32])
    return _convolution(dice, groups * width, groups * width, [1, 3, 3, 3], groups)


def transposed(dice: Dice) -> Case:
    channels, side = dice.length(32, 512, 32), dice.choice([2, 3, 4])
    return _layer(work.transposed_convolution, dice, channels, f"{side}x{side}", channels // 2, side)


def pooling(dice: Dice) -> Case:
    largest, (side, stride) = dice.random() < 0.5, dice.choice([(2, 2), (3, 2), (3, 1), (5, 1)])
    detail = f"{'max' if largest else 'average'} {side}x{side}/{stride}"
    return _layer(work.pooling, dice, dice.length(16, 1024, 8), detail, largest, side, stride)


def reduction(dice: Dice) -> Case:
    name, type, lens = dice.choice(["sum", "mean", "amax", "argmax"]), dice.type(F32), dice.lens(dice.choice([2, 2, 3]))
    axis = dice.randrange(len(lens))
    return f"{name} {spelt(type, lens)} axis {axis}", Row(partial(work.reduction, name, type, lens, axis))


def softmax(dice: Dice) -> Case:
    type, lens = dice.type(F32), dice.lens(dice.choice([2, 2, 3]))
    return f"{spelt(type, lens)} axis 1", Row(partial(work.softmax, type, lens, 1))


def norm(dice: Dice) -> Case:
    name, type, width = dice.choice(["layer", "rms", "group"]), dice.type(F32), dice.length(64, 16384)
    lens = dice.image(dice.length(32, 1024, 32)) if name == "group" else (dice.length(1, MOST_ELEMENTS // width), width)
    return f"{name} {spelt(type, lens)}", Row(partial(work.norm, name, type, lens))


def scan(dice: Dice) -> Case:
    lens, axis = dice.lens(2), dice.choice([0, 1, 1])
    return f"{spelt(F32, lens)} axis {axis}", Row(partial(work.cumulative_sum, lens, axis))


def top_k(dice: Dice) -> Case:
    type, width = dice.type(F32), dice.length(16, 1 << 18)
    lens, k = (dice.length(1, MOST_ELEMENTS // 4 // width), width), dice.length(1, min(width // 2, 256), 1)
    return f"{k} of {spelt(type, lens)}", Row(partial(work.top_k, type, lens, k))


def transpose(dice: Dice) -> Case:
    order = dice.choice([(1, 0), (1, 0), (0, 2, 1), (2, 1, 0), (2, 0, 1), (0, 2, 1, 3), (0, 2, 3, 1), (0, 3, 1, 2)])
    type, lens = dice.type(F32), dice.lens(len(order))
    return f"{spelt(type, lens)} to {''.join(map(str, order))}", Row(partial(work.transpose, type, lens, order))


KINDS: dict[str, Callable[[Dice], Case]] = {
    "attention": attention,
    "dense": partial(product, work.dense_weights, [F16, F16, BF16, BF16, F32], 16),
    "mxfp4": partial(product, work.mxfp4_weights, [F16, BF16], 4),
    "int4": partial(product, work.int4_weights, [F16], 4),
    "convolution": convolution,
    "depthwise": depthwise,
    "grouped": grouped,
    "transposed": transposed,
    "pooling": pooling,
    "reduction": reduction,
    "softmax": softmax,
    "norm": norm,
    "scan": scan,
    "top-k": top_k,
    "transpose": transpose,
}


def random_rows(seed: int, count: int) -> dict[str, Row]:
    """Draws `count` shapes of each kind. A larger count adds to the shapes of a smaller."""
    cases = ((kind, *draw(Dice(f"{kind} {seed} {i}"))) for kind, draw in KINDS.items() for i in range(count))
    return {f"{kind}: {name}": row for kind, name, row in cases}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=6, help="the shapes of each kind")
    arguments = parser.parse_args()
    run_rows(random_rows(arguments.seed, arguments.count), arguments, worst=10)


if __name__ == "__main__":
    main()
