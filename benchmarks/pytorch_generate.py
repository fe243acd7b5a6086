"""Time and memory for each token of `generate`, in eager PyTorch and under `torch.compile(backend="nibble")`."""

import argparse
import copy
import gc
import re
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

from nibble.pytorch import Report, backend

PROMPT_LENGTHS = (5, 8, 15)


def megabytes() -> int:
    """The process's resident memory, without mapped files."""
    gc.collect()
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    # The copy's weights are not mapped from a file, so no call has to take their checksum.
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32))
    moments: list[float] = []
    model.register_forward_hook(lambda *_: moments.append(time.perf_counter()))
    settings = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens, "do_sample": False}

    def generate(label: str, length: int) -> list[int]:
        moments[:] = [time.perf_counter()]
        [ids] = model.generate(torch.arange(400, 400 + length)[None], pad_token_id=0, **settings).tolist()
        step, whole = median(torch.tensor(moments, dtype=torch.float64).diff().tolist()), moments[-1] - moments[0]
        print(f"{label:6} prompt of {length:2}: {step * 1e3:6.1f} ms a token, {whole:5.1f} s in all, {megabytes()} MB")
        return list(ids)

    wanted = [generate("eager", length) for length in PROMPT_LENGTHS]
    model.forward = torch.compile(model.forward, backend=backend, options={"report": (report := Report())})
    agrees = [generate("nibble", length) for length in PROMPT_LENGTHS] == wanted
    print(report, f"the tokens {'agree' if agrees else 'differ'}", sep="\n")
    raise SystemExit(not agrees)


if __name__ == "__main__":
    main()
