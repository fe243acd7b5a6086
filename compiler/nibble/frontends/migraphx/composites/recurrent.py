"""Recurrent layers. Each gives the hidden state of every step; other operators ask it for its last states."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nibble.builders import recurrent
from nibble.builders.arguments import AttributeGroup, require, require_lens, spread_groups
from nibble.builders.basic import along, clamp, less, positions, squeeze, where
from nibble.builders.indexing import gather_elements
from nibble.frontends.migraphx import encodings
from nibble.frontends.migraphx.operators import RnnDirection, composite, create_operator
from nibble.graph import ElementType, Value, ops

Functions = tuple[dict, ...]
"""Operators, as MIGraphX saves them within an attribute."""

TANH, SIGMOID = {"name": "tanh", "operator": {}}, {"name": "sigmoid", "operator": {}}


@dataclass(frozen=True, eq=False, repr=False)
class _HiddenStates(Value):
    """A layer's output, which carries its last hidden state and, for an LSTM, its last cell state."""

    last_states: list[Value] = field(kw_only=True)


def _last_states(layer: Value) -> list[Value]:
    return layer.last_states if isinstance(layer, _HiddenStates) else []


def _completed(given: Functions, default: Functions, direction: RnnDirection) -> Functions:
    """The activations of all directions. A list too short for one direction repeats its last, and both use it."""
    count, directions = len(default), 2 if direction is RnnDirection.bidirectional else 1
    if len(given) <= count:
        return ((given + given[-1:] * count)[:count] or default) * directions
    return (given + (given[:1] if count == 2 else given[-1:]) * count)[: count * directions]


@dataclass(frozen=True, kw_only=True)
class RnnOptions(AttributeGroup):
    hidden_size: int = 1
    actv_func: Functions = (TANH, TANH)
    direction: RnnDirection = RnnDirection.forward
    clip: float = 0.0


@dataclass(frozen=True, kw_only=True)
class GruOptions(RnnOptions):
    actv_func: Functions = (SIGMOID, TANH)


@dataclass(frozen=True, kw_only=True)
class LstmOptions(RnnOptions):
    actv_func: Functions = (SIGMOID, TANH, TANH)


def _built(
    layer: Callable[..., Any], inputs: tuple[Value | None, ...], given: RnnOptions, default: Functions, **flags: int
) -> Value:
    operators = [
        create_operator(encodings.field(tree, "name", str), encodings.field(tree, "operator", dict))
        for tree in _completed(given.actv_func, default, given.direction)
    ]
    outputs, *lasts = spread_groups(layer)(
        *inputs,
        activations=tuple(op.name.replace("_", "") for op in operators),
        activation_alpha=tuple(op.alpha for op in operators if isinstance(op, ops.Elu | ops.LeakyRelu)),
        direction=given.direction.name,
        clip=given.clip or None,
        hidden_size=given.hidden_size,
        **flags,
    )
    return _HiddenStates(outputs.op, outputs.inputs, outputs.shape, last_states=lasts)


@composite("rnn")
def rnn(x: Value, w: Value, r: Value, *optional: Value | None, given: RnnOptions) -> Value:
    require(len(optional) <= 3, f"takes at most 6 inputs, not {3 + len(optional)}")
    return _built(recurrent.rnn, (x, w, r, *optional), given, (TANH,))


@composite("gru")
def gru(
    x: Value, w: Value, r: Value, *optional: Value | None, given: GruOptions, linear_before_reset: int = 0
) -> Value:
    require(len(optional) <= 3, f"takes at most 6 inputs, not {3 + len(optional)}")
    return _built(recurrent.gru, (x, w, r, *optional), given, (SIGMOID, TANH), linear_before_reset=linear_before_reset)


@composite("lstm")
def lstm(x: Value, w: Value, r: Value, *optional: Value | None, given: LstmOptions, input_forget: int = 0) -> Value:
    require(len(optional) <= 5, f"takes at most 8 inputs, not {3 + len(optional)}")
    return _built(recurrent.lstm, (x, w, r, *optional), given, (SIGMOID, TANH, TANH), input_forget=input_forget)


@composite("rnn_last_hs_output")
def last_hidden_state(layer: Value) -> Value:
    require(_last_states(layer), "its input must be an rnn, a gru or an lstm")
    return _last_states(layer)[0]


@composite("rnn_last_cell_output")
def last_cell_state(layer: Value) -> Value:
    require(len(_last_states(layer)) == 2, "its input must be an lstm")
    return _last_states(layer)[1]


def _lengths(x: Value, lengths: Value, batch_axis: int) -> Value:
    require_lens("the sequences' lengths", lengths, (x.lens[batch_axis],))
    return along(lengths.convert(ElementType.I64), batch_axis, x.rank)


def _runs_backwards(states: Value, direction: RnnDirection) -> Value:
    """Whether each direction of `[step, direction, batch, size]` runs backwards."""
    require_lens("the states", states, ("steps", "directions", "batch", "size"))
    return less(-1 if direction is RnnDirection.reverse else 0, positions(states.lens, 1))


def _at_steps(x: Value, steps: Value, count: int) -> Value:
    return gather_elements(x, clamp(steps, 0, x.lens[0] - 1).broadcast_to((count, *x.lens[1:])))


@composite("rnn_var_sl_shift_sequence")
def shift_sequence(x: Value, lengths: Value) -> Value:
    """Moves each sequence to the end, with zeros before it."""
    steps = positions(x.lens, 0) - (x.lens[0] - _lengths(x, lengths, 1))
    return where(less(-1, steps), _at_steps(x, steps, x.lens[0]), 0)


@composite("rnn_var_sl_shift_output")
def shift_output(
    states: Value, lengths: Value, *, output_name: str = "hidden_states", direction: RnnDirection = RnnDirection.forward
) -> Value:
    """Moves the states of a backward run to the front, and puts zeros after each sequence."""
    backwards, ends, steps = _runs_backwards(states, direction), _lengths(states, lengths, 2), positions(states.lens, 0)
    sources = steps + where(backwards, states.lens[0] - ends, 0)
    return where(less(steps, ends), _at_steps(states, sources, states.lens[0]), 0)


@composite("rnn_var_sl_last_output")
def last_output(states: Value, lengths: Value, *, direction: RnnDirection = RnnDirection.forward) -> Value:
    backwards = _runs_backwards(states, direction)
    return squeeze(_at_steps(states, where(backwards, 0, _lengths(states, lengths, 2) - 1), 1), 0)
