"""Times Nibble on an NVIDIA Hopper GPU beside cuBLAS, cuDNN and `torch.compile`, in one run, with results checked.

Both sides are replayed as CUDA graphs, in alternating rounds, and timed by events; the medians are compared.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from gpu_workloads import BF16, F16, Workload, bert_large, dense, mxfp4_weights, resnet50
from nibble.compilation.compiler import compile_module
from nibble.targets import get_target
from nibble_runtime.session import Session

# The work, and the same kernels at less cost, which is enough to fill a cache.
ROWS: dict[str, tuple[Callable[..., Workload], dict[str, int]]] = {
    "gemm-f16": (partial(dense, F16, 4096), {"repeats": 1}),
    "gemm-bf16": (partial(dense, BF16, 4096), {"repeats": 1}),
    "mxfp4-1": (partial(mxfp4_weights, 1, 8192, repeats=6), {"repeats": 1}),
    "mxfp4-16": (partial(mxfp4_weights, 16, 8192, repeats=6), {"repeats": 1}),
    "mxfp4-4096": (partial(mxfp4_weights, 4096, 4096, repeats=8), {"repeats": 1}),
    "bert-1x128": (partial(bert_large, 1, 128), {"layers": 2}),
    "bert-16x384": (partial(bert_large, 16, 384), {"layers": 2}),
    "resnet-1": (partial(resnet50, 1), {}),
    "resnet-32": (partial(resnet50, 32), {}),
}

TOLERANCE = 2e-2
"""Relative to the largest value: both sides round to 16 bits, after sums in different orders."""

ROUNDS, ITERATIONS = 3, 10


def peer_timer(run: Callable[[], list]) -> Callable[[], float]:
    import torch

    for _ in range(3):
        run()
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        run()

    def seconds() -> float:
        graph.replay()  # As on our side: the GPU is busy while the timed replay is submitted.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return lambda: median(seconds() for _ in range(ITERATIONS))


def measure(name: str, work: Workload, kernels: bool) -> None:
    session, run = Session(compile_module(work.module, get_target("sm_90"))), work.peer()
    pairs = [
        (ours.astype(np.float32), theirs.float().cpu().numpy())
        for ours, theirs in zip(session.run(work.inputs), run(), strict=True)
    ]
    error = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
    timer = peer_timer(run)
    rounds = [(session.profile(work.inputs, ITERATIONS), timer()) for _ in range(ROUNDS)]
    ours, theirs = (
        median(times) / work.repeats * 1e6 for times in zip(*((p.total, t) for p, t in rounds), strict=True)
    )
    verdict = f"{theirs / ours:.2f}" if error <= TOLERANCE else "WRONG"
    print(
        f"{name:12} nibble {ours:8.1f} us   peer {theirs:8.1f} us   speed-up {verdict}   error {error:.1e}", flush=True
    )
    if kernels:
        spent, counts = Counter(), Counter()
        for launch, seconds in zip(session.executable.launches, rounds[-1][0].launches, strict=True):
            spent[launch.kernel] += seconds
            counts[launch.kernel] += 1
        for kernel, seconds in spent.most_common(12):
            each = f"{counts[kernel]:3} x {seconds / counts[kernel] * 1e6:7.1f} us"
            print(f"    {each}  {kernel.grid:5} x {kernel.block:3}  {kernel.symbol[5:85]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(ROWS)}; by default all")
    parser.add_argument("--kernels", action="store_true", help="also list the costliest kernels, each timed alone")
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the kernel cache; needs no GPU and no PyTorch"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}")
    for name in arguments.rows or ROWS:
        make, reduced = ROWS[name]
        if arguments.compile_only:
            compile_module(make(**reduced).module, get_target("sm_90"))
        else:
            measure(name, make(), arguments.kernels)


if __name__ == "__main__":
    main()
