"""Carries `scaled_dot_product_attention` through tracing as one operator.

PyTorch would replace it by one of five implementations, chosen by device and type, each with its own form of the mask.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


torch.library.custom_op("nibble::attention", _attention, mutates_args=()).register_fake(_attention)

ATTENTION = torch.ops.nibble.attention.default


def keep_attention_whole(module: fx.GraphModule) -> None:
    """Replaces each attention call by `ATTENTION`, unless it has dropout or a scalar argument that is computed."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        dropout = _argument(node, 4, "dropout_p")
        examples: dict[fx.Node, Any] = {x: x.meta.get("example_value") for x in (node, *node.all_input_nodes)}
        if dropout or not all(isinstance(x, Tensor) for x in examples.values()):
            continue
        node.target = ATTENTION
        with module.graph.inserting_before(node):
            for x in _autocast_operands(node):
                node.replace_input_with(x, module.graph.call_method("to", (x, examples[node].dtype)))
    module.recompile()


def _autocast_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that autocast would convert. A wide mask alone is no sign of it, as that is allowed anyway."""
    kept = node.meta["example_value"].dtype, torch.bool
    others = [x for x in node.all_input_nodes if x.meta["example_value"].dtype not in kept]
    return [] if others == [_argument(node, 3, "attn_mask")] else others


def _argument(node: fx.Node, position: int, name: str) -> object:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)
