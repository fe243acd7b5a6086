"""How each model is made, by the same tools and steps as its users take."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

Inputs = dict[str, np.ndarray]

SEED = 0
SEQUENCE = 128

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
BERT_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}


@dataclass(frozen=True)
class Recipe:
    make: Callable[[bool], onnx.ModelProto]
    """Takes whether to use random weights, and so to download nothing."""
    inputs: Callable[[], Inputs]
    tolerance: float
    """For the norm of the difference from ONNX Runtime, over the norm of each of its outputs."""
    rounds: bool = False
    """Whether it quantises its activations. If so, the tolerance holds for the model cut at each rounding."""


def sentences() -> Inputs:
    """A batch of two, the second padded."""
    ids = np.random.default_rng(SEED).integers(1000, 30000, (2, SEQUENCE))
    mask = (np.arange(SEQUENCE) < np.array([[SEQUENCE], [77]])).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def prompt() -> Inputs:
    ids = np.random.default_rng(SEED).integers(0, 50000, (1, SEQUENCE))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def image() -> Inputs:
    return {"pixel_values": np.random.default_rng(SEED).standard_normal((1, 3, 224, 224), np.float32)}


def exported_minilm(random_weights: bool) -> onnx.ModelProto:
    """In the standard's operators alone, with attention, norms and GELU spelt out."""
    return _random_bert(MINILM) if random_weights else _published_minilm("model.onnx")


def minilm(random_weights: bool, float16: bool = False) -> onnx.ModelProto:
    return _optimized(exported_minilm(random_weights), MINILM, float16)


def quantized_minilm(random_weights: bool) -> onnx.ModelProto:
    from onnxruntime.quantization import quantize_dynamic

    if not random_weights:
        return _published_minilm("model_quantized.onnx")
    return _written_by(lambda path: quantize_dynamic(_random_bert(MINILM), path, per_channel=True, reduce_range=True))


def bert_large(random_weights: bool) -> onnx.ModelProto:
    """Its weights are always random."""
    return _optimized(_random_bert(BERT_LARGE), BERT_LARGE)


def distilgpt2(random_weights: bool) -> onnx.ModelProto:
    from transformers import GPT2Config, GPT2LMHeadModel

    if random_weights:
        return _exported(_seeded(GPT2LMHeadModel, GPT2Config(n_layer=6, use_cache=False)), prompt())
    return _exported(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False), prompt())


def resnet50(random_weights: bool) -> onnx.ModelProto:
    from transformers import ResNetConfig, ResNetForImageClassification

    if random_weights:
        return _exported(_seeded(ResNetForImageClassification, ResNetConfig(num_labels=1000)), image())
    return _exported(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), image())


def piper() -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))


def smollm2() -> onnx.ModelProto:
    """With a past that grows: each layer's keys and values come in as `past.N`, and leave as `present.N`."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, *past: torch.Tensor) -> Any:
            cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
            logits = self.model(ids, mask, places, past_key_values=cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    config, ones = model.config, partial(torch.ones, dtype=torch.int64)
    count = 2 * config.num_hidden_layers
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in range(count)]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    axes |= {f"past.{i}": {2: "past"} for i in range(count)}
    export = partial(
        torch.onnx.export,
        Step().eval(),
        (ones(2, 3), ones(2, 8), ones(2, 3), *past),
        input_names=list(axes),
        output_names=["logits", *(f"present.{i}" for i in range(count))],
        dynamic_axes={name: {0: "batch", **open_axes} for name, open_axes in axes.items()},
        dynamo=False,
        opset_version=17,
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return _written_by(export)


def open_resnet18() -> onnx.ModelProto:
    """With an open batch, height and width. Its weights are random."""
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = _seeded(ResNetForImageClassification, ResNetConfig(num_labels=1000, **sizes))
    open_axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    return _exported(model, image(), dynamo=False, opset_version=17, dynamic_axes=open_axes)


RECIPES = {
    "minilm-exported": Recipe(exported_minilm, sentences, 1e-4),
    "minilm": Recipe(minilm, sentences, 1e-4),
    "minilm-float16": Recipe(partial(minilm, float16=True), sentences, 1e-2),
    "minilm-quantized": Recipe(quantized_minilm, sentences, 1e-4, rounds=True),
    "bert-large": Recipe(bert_large, sentences, 1e-4),
    "distilgpt2": Recipe(distilgpt2, prompt, 1e-4),
    "resnet-50": Recipe(resnet50, image, 1e-4),
}

OPEN_MODELS = {"smollm2": smollm2, "piper": piper, "resnet-18-open": open_resnet18}
"""Models that make sense only with open lengths."""


def _published_minilm(file: str) -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def _random_bert(sizes: dict[str, int]) -> onnx.ModelProto:
    """The optimiser finds attention only in the tracing exporter's graph, and only with open lengths."""
    from transformers import BertConfig, BertModel

    model, inputs = _seeded(BertModel, BertConfig(**sizes, attn_implementation="eager")), sentences()
    open_axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    return _exported(model, inputs, dynamo=False, opset_version=17, dynamic_axes=open_axes)


def _seeded(architecture: Callable[[Any], Any], config: Any) -> Any:
    """Biases and gains get noise too. As zeros and ones, an exporter would drop or share them."""
    import torch

    torch.manual_seed(SEED)
    model = architecture(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def _exported(model: Any, inputs: Inputs, **options: Any) -> onnx.ModelProto:
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    export = partial(torch.onnx.export, FirstOutput().eval(), tuple(map(torch.from_numpy, inputs.values())))
    with warnings.catch_warnings(action="ignore"):
        return _written_by(partial(export, input_names=list(inputs), output_names=["output"], verbose=False, **options))


def _optimized(model: onnx.ModelProto, sizes: dict[str, int], float16: bool = False) -> onnx.ModelProto:
    """What `python -m onnxruntime.transformers.optimizer --model_type bert` does."""
    from onnxruntime.transformers.optimizer import optimize_model

    with TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "model.onnx")
        optimizer = optimize_model(str(path), "bert", sizes["num_attention_heads"], sizes["hidden_size"])
    if float16:
        optimizer.convert_float_to_float16(keep_io_types=True)
    optimizer.topological_sort()
    return optimizer.model


def _written_by(write: Callable[[Path], object]) -> onnx.ModelProto:
    with TemporaryDirectory() as folder:
        write(path := Path(folder) / "model.onnx")
        return onnx.load(path)
