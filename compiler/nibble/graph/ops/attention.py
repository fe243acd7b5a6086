"""Fused attention: a softmax between two products, whose scores are never stored."""

import ast
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from nibble.graph.operator import Op
from nibble.graph.ops.elementwise import Convert, Elementwise, check_same_lens, check_same_type, precise
from nibble.graph.ops.products import Product, product_lens
from nibble.graph.ops.reductions import Softmax
from nibble.graph.shape import Shape, ShapeError
from nibble_runtime.element_type import Array, ElementType
from nibble_runtime.sizes import is_fixed

SCORE_ARGUMENTS = ("s", "x0", "x1", "x2")
"""What a score function calls the scaled product, and then each of its terms."""

LONGEST_SCORE_FUNCTION = 1000
MOST_KEY_PARTS = 32

_T = TypeVar("_T")


class Attention(Product, name="masked_attention"):
    """`softmax(scores) · v`. A score is `function(q · k * scale) + bias`, or just `bias` where `keep` is false. Ours.

    Three more inputs may follow, with one element for each query. It sees only the keys from `first` up to `end`, and
    its `sink` is one more score, whose weight goes to no value. Any after those are terms of `function`.
    """

    scale: float = 1.0
    function: str = "s"
    """Calls of elementwise operators on numbers and `SCORE_ARGUMENTS`, such as `mul(tanh(mul(s, 0.02)), 50.0)`."""
    partial: bool = False
    """Whether the first axis counts parts of the keys. The result, which has yet to be merged, is then in f32."""

    def shape(self, q: Shape, k: Shape, v: Shape, bias: Shape, keep: Shape, *rest: Shape) -> Shape:
        check_same_type(q, k, v)
        check_same_lens(scores := Shape(ElementType.F32, product_lens(q, k)), bias, keep, *rest[3:])
        if not q.type.is_float or (bias.type, keep.type) != (ElementType.F32, ElementType.BOOL):
            raise ShapeError(f"takes floats, an f32 bias and a boolean mask, not {q.type}, {bias.type} and {keep.type}")
        types = [x.type for x in rest]
        if rest and types != [ElementType.I64] * 2 + [ElementType.F32] * min(max(len(rest) - 2, 1), 4):
            found = ", ".join(map(str, types))
            raise ShapeError(f"takes two i64 limits, then a sink and up to three terms in f32, not {found}")
        check_same_lens(scores.with_length(scores.rank - 1, 1), *rest[:3])
        self.score([scores, *rest[3:]], lambda _: scores, lambda op, operands: op.shape(*operands))
        return Shape(ElementType.F32 if self.partial else q.type, product_lens(bias, v))

    def score(
        self, arguments: Sequence[_T], number: Callable[[float], _T], apply: Callable[[Elementwise, list[_T]], _T]
    ) -> _T:
        """Computes `function` on shapes, arrays or values. Every step gives f32."""
        named = dict(zip(SCORE_ARGUMENTS, arguments, strict=False))

        def computed(node: ast.expr) -> _T:
            match node:
                case ast.Name(name) if name in named:
                    return named[name]
                case ast.Call(ast.Name(name), operands, keywords):
                    op = Op.create(name, {str(x.arg): ast.literal_eval(x.value) for x in keywords})
                    if isinstance(op, Elementwise) and "target_type" not in op.attributes():
                        return apply(Convert(ElementType.F32), [apply(op, list(map(computed, operands)))])
            return number(float(ast.literal_eval(node)))

        if len(self.function) > LONGEST_SCORE_FUNCTION:
            raise ShapeError(f"the function is past the limit of {LONGEST_SCORE_FUNCTION} characters")
        try:
            return computed(ast.parse(self.function, mode="eval").body)
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            rule = f"must be made of elementwise operators, numbers and {', '.join(named)}"
            raise ShapeError(f"the function {self.function[:200]!r} {rule}") from None

    def evaluate(self, q: Array, k: Array, v: Array, *rest: Array) -> Array:
        return np.matmul(Softmax(-1).evaluate(self._scores(q, k, *rest))[..., : k.shape[-1]], precise(v))

    def _scores(self, q: Array, k: Array, bias: Array, keep: Array, *rest: Array) -> Array:
        """The scores of the keys, and then the sink if there is one."""
        arguments = [np.matmul(precise(q), precise(k)) * self.scale, *rest[3:]]
        scores = self.score(arguments, np.array, lambda op, operands: op.evaluate(*operands))
        scores = np.where(keep, scores + bias, bias).astype(np.float32)
        if not rest:
            return scores
        (first, end, sink, *_), keys = rest, np.arange(k.shape[-1])
        return np.concatenate([np.where((first <= keys) & (keys < end), scores, -np.inf), sink], -1)

    def twin(self) -> Op:
        return AttentionLse(**self.attributes())


class AttentionLse(Attention, name="attention_lse"):
    """The log-sum-exp of each query's scores in the `masked_attention` of the same inputs, in f32. Ours."""

    def shape(self, q: Shape, k: Shape, v: Shape, bias: Shape, keep: Shape, *rest: Shape) -> Shape:
        return Shape(ElementType.F32, (*super().shape(q, k, v, bias, keep, *rest).lens[:-1], 1))

    def evaluate(self, q: Array, k: Array, v: Array, *rest: Array) -> Array:
        return np.logaddexp.reduce(self._scores(q, k, *rest).astype(np.float64), -1, keepdims=True)

    def twin(self) -> Op:
        return Attention(**self.attributes())


class MergeAttention(Op, name="merge_attention"):
    """Joins the results for parts of the keys, which lie along the first axis, by each one's log-sum-exp. Ours.

    A part whose log-sum-exp is -inf has no keys, and its result is ignored.
    """

    def shape(self, outputs: Shape, lse: Shape) -> Shape:
        check_same_type(outputs, lse, Shape(ElementType.F32, ()))
        if outputs.rank < 2 or not is_fixed(outputs.lens[0]) or not 0 < outputs.lens[0] <= MOST_KEY_PARTS:
            raise ShapeError(f"takes 1 to {MOST_KEY_PARTS} parts along the first of two axes or more, not {outputs}")
        check_same_lens(outputs.with_length(outputs.rank - 1, 1), lse)
        return Shape(ElementType.F32, outputs.lens[1:])

    def evaluate(self, outputs: Array, lse: Array) -> Array:
        weights = Softmax(0).evaluate(lse)
        return (np.where(lse == -np.inf, 0, outputs) * weights).sum(0)
