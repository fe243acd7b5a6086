"""RNN, GRU and LSTM, as loops. The inputs of all steps are projected in one product, and states are kept in f32."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from nibble.builders.activations import BY_NAME
from nibble.builders.arguments import AttributeGroup, Floats, Strings, require, require_lens
from nibble.builders.basic import at_least_f32, clamp, full, less, move_axis, pick, split, stack, unsqueeze, where
from nibble.builders.products import matmul
from nibble.builders.regions import MOST_UNROLLED, LoopBody
from nibble.graph import ElementType, Value, ops
from nibble_runtime.sizes import is_fixed

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Value], Value]


GateProduct = Callable[[Value, Value, int], Value]
"""Computes the gates' sums from an input, one direction's weights as `[gates, input]`, and the direction's number."""


def _float_product(x: Value, weights: Value, direction: int) -> Value:
    return matmul(x, at_least_f32(weights).transpose((1, 0)))


@dataclass(frozen=True)
class Cell:
    """One direction's share of the recurrent weights and of the activations."""

    direction: int
    weights: Value
    bias: Value
    activations: Sequence[Activation]
    clip: float | None
    product: GateProduct

    def recurrence(self, hidden: Value, gates: range | None = None) -> Value:
        """What `hidden` adds to some of the gates, or to all."""
        size = hidden.lens[1]
        start, end = (gates.start * size, gates.stop * size) if gates else (0, self.bias.lens[0])
        return self.product(hidden, self.weights.slice(0, start, end), self.direction) + self.bias.slice(0, start, end)

    def activate(self, which: int, x: Value) -> Value:
        return self.activations[which](x if self.clip is None else clamp(x, -self.clip, self.clip))


CellStep = Callable[..., tuple[Value, ...]]
"""Computes the next states from a cell, one step's projected input and the states. The hidden state comes first."""


@dataclass(frozen=True, kw_only=True)
class RecurrentAttributes(AttributeGroup):
    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: Strings = ()
    clip: float | None = None
    direction: Direction = "forward"
    hidden_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class RnnAttributes(RecurrentAttributes):
    activations: Strings = ("Tanh", "Tanh")


@dataclass(frozen=True)
class RecurrentLayer:
    """The inputs and attributes that RNN, GRU and LSTM have in common."""

    x: Value
    input_weights: Value
    recurrent_weights: Value
    bias: Value | None
    lengths: Value | None
    given: RecurrentAttributes
    batch_first: bool
    input_product: GateProduct = _float_product
    recurrent_product: GateProduct = _float_product

    @property
    def directions(self) -> int:
        return 2 if self.given.direction == "bidirectional" else 1

    def activations(self, *default: str) -> list[list[Activation]]:
        """The activation functions of each direction."""
        names, count = self.given.activations or default * self.directions, len(default)
        require(len(names) >= count * self.directions, f"needs {count * self.directions} activations, not {len(names)}")
        bound = list(_bound(names, self.given.activation_alpha, self.given.activation_beta))
        return [bound[i * count : (i + 1) * count] for i in range(self.directions)]

    def build(
        self, step: CellStep, gates: int, activations: list[list[Activation]], *initial: Value | None
    ) -> tuple[Value, ...]:
        """The hidden state of every step, then each last state."""
        self._check(gates, initial)
        x = at_least_f32(self._swap_batch(self.x))
        rows, size = self.recurrent_weights.lens[1:]
        bias = at_least_f32(self.bias) if self.bias else full((self.directions, 2 * rows), 0, x.type)
        zeros = full((self.directions, x.lens[1], size), 0, x.type)
        starts = [at_least_f32(self._swap_batch(state)) if state else zeros for state in initial]
        runs = []
        for i in range(self.directions):
            input_bias, recurrent_bias = split(pick(bias, 0, i), 0, (rows, rows))
            projected = self.input_product(x, pick(self.input_weights, 0, i), i) + input_bias
            weights = pick(self.recurrent_weights, 0, i)
            cell = Cell(i, weights, recurrent_bias, activations[i], self.given.clip, self.recurrent_product)
            runs.append(self._run(step, cell, projected, [pick(state, 0, i) for state in starts]))
        outputs, *lasts = (stack(parts).convert(self.x.type) for parts in zip(*runs, strict=True))
        return outputs.transpose((2, 1, 0, 3) if self.batch_first else (1, 0, 2, 3)), *map(self._swap_batch, lasts)

    def _run(self, step: CellStep, cell: Cell, projected: Value, states: Sequence[Value]) -> list[Value]:
        """Runs one direction. Past its end a sequence keeps its states and gives zeros; an empty one ends at 0."""
        steps, is_backward = projected.lens[0], cell.direction or self.given.direction == "reverse"
        lengths = self.lengths and unsqueeze(self.lengths.convert(ElementType.I64), 1)

        def advance(trip: int, *states: Value) -> list[Value]:
            time = steps - 1 - trip if is_backward else trip
            new = step(cell, pick(projected, 0, time), *states)
            if not lengths:
                return [*new, new[0]]
            live = less(time, lengths)
            return [*(where(live, *pair) for pair in zip(new, states, strict=True)), where(live, new[0], 0)]

        if is_fixed(steps) and steps <= MOST_UNROLLED:
            rows = []
            for trip in range(steps):
                *states, row = advance(trip, *states)
                rows.append(row)
            outputs = stack(rows[::-1] if is_backward else rows)
        else:
            *states, outputs = LoopBody.of(advance, steps, states).loop(steps, states)
            outputs = ops.Reverse((0,))(outputs) if is_backward else outputs
        return [outputs, *(where(less(0, lengths), state, 0) if lengths else state for state in states)]

    def _swap_batch(self, x: Value) -> Value:
        return move_axis(x, 0, 1) if self.batch_first else x

    def _check(self, gates: int, initial: Sequence[Value | None]) -> None:
        require_lens("X", self.x, ("sequence", "batch", "input"))
        steps, batch, width = self._swap_batch(self.x).lens
        require(steps, "the sequence must not be empty")
        size = self.given.hidden_size or self.recurrent_weights.lens[-1]
        require_lens("W", self.input_weights, (self.directions, gates * size, width))
        require_lens("R", self.recurrent_weights, (self.directions, gates * size, size))
        require_lens("B", self.bias, (self.directions, 2 * gates * size))
        require_lens("sequence_lens", self.lengths, (batch,))
        for state in initial:
            leading = (batch, self.directions) if self.batch_first else (self.directions, batch)
            require_lens("an initial state", state, (*leading, size))
        require(self.given.clip is None or self.given.clip > 0, f"clip must be positive, not {self.given.clip}")


def _bound(names: Strings, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """The named activations. Alphas and betas go, in order, to those that take one; then the defaults hold."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        require(name.lower() in BY_NAME, f"the activation {name!r} is not supported")
        function, parameters = BY_NAME[name.lower()]
        yield partial(function, **{key: left[key].pop(0) for key in parameters if left[key]})


def _gates(x: Value, count: int) -> list[Value]:
    return split(x, -1, (x.lens[-1] // count,) * count)


def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    given: RnnAttributes,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    def step(cell: Cell, projected: Value, hidden: Value) -> tuple[Value]:
        return (cell.activate(0, projected + cell.recurrence(hidden)),)

    layer = RecurrentLayer(x, w, r, bias, sequence_lens, given, bool(layout))
    return layer.build(step, 1, layer.activations("Tanh"), initial_h)


def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    given: RecurrentAttributes,
    layout: Literal[0, 1] = 0,
    linear_before_reset: bool = False,
) -> tuple[Value, ...]:
    def step(cell: Cell, projected: Value, hidden: Value) -> tuple[Value]:
        count = 3 if linear_before_reset else 2
        inputs, recurrent = _gates(projected, 3), _gates(cell.recurrence(hidden, range(count)), count)
        update, reset = (cell.activate(0, inputs[i] + recurrent[i]) for i in range(2))
        memory = reset * recurrent[2] if linear_before_reset else cell.recurrence(reset * hidden, range(2, 3))
        return ((1 - update) * cell.activate(1, inputs[2] + memory) + update * hidden,)

    layer = RecurrentLayer(x, w, r, bias, sequence_lens, given, bool(layout))
    return layer.build(step, 3, layer.activations("Sigmoid", "Tanh"), initial_h)


def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    given: RecurrentAttributes,
    input_forget: bool = False,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    layer = RecurrentLayer(x, w, r, bias, sequence_lens, given, bool(layout))
    return build_lstm(layer, initial_h, initial_c, peepholes, input_forget)


def build_lstm(
    layer: RecurrentLayer, initial_h: Value | None, initial_c: Value | None, peepholes: Value | None, input_forget: bool
) -> tuple[Value, ...]:
    """Builds an LSTM. Its gates are stored in the order input, output, forget, and then comes the candidate."""

    def step(cell: Cell, projected: Value, hidden: Value, memory: Value) -> tuple[Value, Value]:
        sums = _gates(projected + cell.recurrence(hidden), 4)

        def gate(which: int, seen: Value) -> Value:
            peephole = peepholes and _gates(at_least_f32(pick(peepholes, 0, cell.direction)), 3)[which]
            return cell.activate(0, sums[which] + peephole * seen if peephole else sums[which])

        admitted = gate(0, memory)
        kept = 1 - admitted if input_forget else gate(2, memory)
        memory = kept * memory + admitted * cell.activate(1, sums[3])
        return gate(1, memory) * cell.activations[2](memory), memory

    activations = layer.activations("Sigmoid", "Tanh", "Tanh")
    require_lens("P", peepholes, (layer.directions, 3 * layer.recurrent_weights.lens[-1]))
    return layer.build(step, 4, activations, initial_h, initial_c)
