"""Quantises MiniLM and distilgpt2 by each method, runs them on the cpu target, and prints how much is lost."""

import argparse
import re
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nibble
from model_files import model_path
from nibble.devtools.quantization.recipe import Activations, Method
from recipes import SEQUENCE, Inputs

TEXTS = Path(__file__).parent / "texts"
MINILM, DISTILGPT2 = "Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2"

SENTENCES = 100
CALIBRATION_WINDOWS, EVALUATION_WINDOWS = 64, 32
BATCH = 10

LEAST_COSINE = 0.98
MOST_SHARE_LOST = 0.5
"""Of the perplexity that the floor rule loses."""


def text(name: str) -> str:
    return (TEXTS / f"{name}.txt").read_text(encoding="utf-8")


def tokenizer_of(repository: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def outputs(model: bytes, batches: list[Inputs]) -> Iterator[np.ndarray]:
    for lens, alike in groupby(batches, lambda batch: {name: x.shape for name, x in batch.items()}):
        program = nibble.parse_onnx_buffer(model, map_input_dims=lens)
        program.compile(nibble.get_target("cpu"))
        yield from (np.asarray(program.run(batch)[0]) for batch in alike)


def variants(path: Path, calibration: list[Inputs], activations: str | None) -> Iterator[tuple[Method, bytes, float]]:
    """The model as each method quantises it, and the bits that a weight takes."""
    for method in Method:
        given = calibration if method is Method.GPTQ else []
        result = nibble.quantize_mxfp4(path, method=method, activations=activations, calibration=given)
        yield method, result.model.SerializeToString(), result.report.bits_per_value


def sentence_batches(name: str, count: int | None = None) -> list[Inputs]:
    """Sentences of like length go together, so that there is little padding."""
    tokenizer = tokenizer_of(MINILM)
    tokenizer.no_padding()
    tokenizer.enable_truncation(SEQUENCE)
    sentences = re.split(r"(?<=[a-z][.?])\s+(?=[A-Z])", text(name))[:count]
    assert count in (None, len(sentences))
    sentences.sort(key=lambda sentence: len(tokenizer.encode(sentence)))
    tokenizer.enable_padding(pad_to_multiple_of=SEQUENCE // 2)
    batches = []
    for start in range(0, len(sentences) - BATCH + 1, BATCH):
        ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(sentences[start : start + BATCH])])
        batches.append({"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)})
    return batches


def embeddings(model: bytes, batches: list[Inputs]) -> np.ndarray:
    """The mean of each sentence's tokens, at unit length."""
    pairs = zip(outputs(model, batches), batches, strict=True)
    sums = np.concatenate([np.einsum("stc,st->sc", tokens, batch["attention_mask"]) for tokens, batch in pairs])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def minilm(activations: str | None) -> bool:
    path, batches = Path(hf_hub_download(MINILM, "onnx/model.onnx")), sentence_batches("evaluation", SENTENCES)
    right, means = embeddings(path.read_bytes(), batches), {}
    print(f"MiniLM: cosine to the float model's embeddings of {SENTENCES} sentences", flush=True)
    for method, model, bits in variants(path, sentence_batches("calibration"), activations):
        cosines = (embeddings(model, batches) * right).sum(1)
        means[method] = cosines.mean()
        print(
            f"  {method:12} mean {means[method]:.4f}, least {cosines.min():.4f}, {bits:.2f} bits a weight", flush=True
        )
    return means[Method.GPTQ] >= LEAST_COSINE


def windows(name: str, count: int) -> list[Inputs]:
    """Spread evenly over the text."""
    ids = np.array(tokenizer_of(DISTILGPT2).encode(text(name)).ids)
    starts = np.linspace(0, len(ids) - SEQUENCE, count, dtype=int)
    chosen = (ids[None, start : start + SEQUENCE] for start in starts)
    return [{"input_ids": window, "attention_mask": np.ones_like(window)} for window in chosen]


def perplexity(model: bytes, batches: list[Inputs]) -> float:
    """Each window starts afresh, and every token of it but the first is predicted."""
    surprises = []
    for [logits], batch in zip(outputs(model, batches), batches, strict=True):
        shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
        right = shifted[np.arange(SEQUENCE - 1), batch["input_ids"][0, 1:]]
        surprises.append(np.log(np.exp(shifted).sum(1, dtype=np.float64)) - right)
    return float(np.exp(np.mean(surprises)))


def distilgpt2(activations: str | None) -> bool:
    path, batches = model_path("distilgpt2", random_weights=False), windows("evaluation", EVALUATION_WINDOWS)
    right, lost = perplexity(path.read_bytes(), batches), {}
    print(f"distilgpt2: perplexity on {EVALUATION_WINDOWS} windows of {SEQUENCE} tokens")
    print(f"  {'float':12} {right:7.2f}", flush=True)
    for method, model, bits in variants(path, windows("calibration", CALIBRATION_WINDOWS), activations):
        found = perplexity(model, batches)
        lost[method] = found - right
        print(f"  {method:12} {found:7.2f}, {lost[method]:+7.2f}, {bits:.2f} bits a weight", flush=True)
    return lost[Method.GPTQ] <= MOST_SHARE_LOST * lost[Method.FLOOR]


def main() -> int:
    measurements = {"minilm": minilm, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=measurements, help="this model alone")
    parser.add_argument("--activations", choices=list(map(str, Activations)), help="quantise activations too")
    args = parser.parse_args()
    failures = [name for name in args.only or measurements if not measurements[name](args.activations)]
    print(f"GPTQ misses its goal on {', '.join(failures)}" if failures else "GPTQ meets its goals")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
