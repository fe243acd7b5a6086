"""Folds a scale and a shift for each channel, as a batch norm leaves them, into the convolution before them."""

from dataclasses import dataclass

import numpy as np

from nibble.graph import Array, Module, Value, ops, originating, reference
from nibble.graph.access import beneath_views, through_views
from nibble.graph.index import ravel, variables
from nibble.graph.module import in_order, with_inputs
from nibble.graph.value import literal
from nibble_runtime.sizes import is_fixed


@dataclass(frozen=True)
class Affine:
    """`convolution * gain + shift`, with one gain and one shift for each channel, in f64."""

    convolution: Value
    gain: Array
    shift: Array

    def then(self, op: ops.Elementwise, numbers: Array) -> "Affine":
        with np.errstate(all="ignore"):
            gain = op.evaluate(self.gain, numbers) if isinstance(op, ops.Mul | ops.Div) else self.gain
            return Affine(self.convolution, gain, op.evaluate(self.shift, numbers))

    def folded(self, x: Value) -> Value | None:
        """The convolution of `x` with the gain in its filters, plus the shift. None if either is not finite."""
        convolution, type = self.convolution, self.convolution.type
        [weights] = reference.evaluate(convolution.inputs[1:])
        with np.errstate(all="ignore"):
            filters = (weights.T * self.gain).T.astype(type.dtype)
            shift = self.shift.astype(type.dtype).reshape(-1, *[1] * (convolution.rank - 2))
        if not (np.isfinite(filters).all() and np.isfinite(shift).all()):
            return None
        with originating(convolution.origin):
            scaled = convolution.op(x, literal(filters, type))
        return scaled + literal(shift, type)


def per_channel(value: Value, axis: int) -> Array | None:
    """The number at each index of `axis`, if `value` is a constant that varies along no other."""
    point = variables("i", value.lens)
    source, place = through_views(value, point)
    if not isinstance(source.op, ops.Literal) or any(index.variables - point[axis].variables for index in place):
        return None
    if not is_fixed(length := value.lens[axis]):
        return None
    if not any(x.symbols for x in in_order([value])):
        [numbers] = reference.evaluate([value])
        return numbers[tuple(slice(None) if other == axis else 0 for other in range(value.rank))]
    position = ravel(place, source.lens)
    start, stride = position.constant, sum(k for _, k in position.terms)
    is_run = is_fixed(start, stride) and position == point[axis] * stride + start
    return source.op.data.flat[start + stride * np.arange(length)] if is_run else None


def fold_batch_norm(module: Module) -> Module:
    """Folds scales and shifts into filters of f32 or wider. Narrower filters would be rounded a second time."""
    chains = _chains(module)
    new: dict[Value, Value] = {}
    for value in module.values:
        new[value] = with_inputs(value, (new[x] for x in value.inputs))
        if (chain := chains.get(value)) and (chain.gain != 1).any():
            with originating(value.origin):
                new[value] = chain.folded(new[chain.convolution.inputs[0]]) or new[value]
    return module.returning(new[value] for value in module.outputs)


def _chains(module: Module) -> dict[Value, Affine]:
    """The end of each run of arithmetic that follows a convolution, and from which nothing else branches off."""
    chains: dict[Value, Affine] = {}
    outputs = set(module.outputs)
    for value in module.values:
        match value:
            case Value(ops.Convolution(), [_, filters]) if filters.type.is_float and filters.type.size >= 4:
                if isinstance(beneath_views(filters).op, ops.Literal):
                    chains[value] = Affine(value, np.ones(value.lens[1]), np.zeros(value.lens[1]))
            case Value(ops.Add() | ops.Sub() | ops.Mul() | ops.Div() as op, [x, y]):
                if y in chains and isinstance(op, ops.Add | ops.Mul):
                    x, y = y, x
                continues = x in chains and len(module.users[x]) == 1 and x not in outputs
                if continues and (numbers := per_channel(y, 1)) is not None:
                    chains[value] = chains.pop(x).then(op, numbers)
    return chains
