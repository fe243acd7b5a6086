"""Times a wide range of ordinary work on an NVIDIA Hopper GPU, beside PyTorch."""

from collections.abc import Callable
from functools import partial

import gpu_operators as work
from gpu_timing import Row, argument_parser, run_rows
from gpu_workloads import BF16, F16, F32, Workload, resnet50


def row(make: Callable[..., Workload], *arguments: object, **options: object) -> Row:
    reduced = {"copies": 1} if "copies" in options else {}
    return Row(partial(make, *arguments, **options), reduced)


ROWS = {
    "attention causal 32x4096x128": row(work.attention, F16, (1, 32, 4096, 128), 32, 4096, causal=True),
    "attention 2x16x4096x64": row(work.attention, F16, (2, 16, 4096, 64), 16, 4096),
    "attention decode 32/8 x 8192": row(work.attention, F16, (1, 32, 1, 128), 8, 8192),
    "attention 16x2048x256": row(work.attention, F16, (1, 16, 2048, 256), 16, 2048),
    "mxfp4 bf16 1x4096x4096": row(work.product, work.mxfp4_weights, BF16, 1, 4096, 4096, copies=16),
    "mxfp4 f16 1x8192x8192": row(work.product, work.mxfp4_weights, F16, 1, 8192, 8192, copies=6),
    "mxfp4 bf16 64x8192x8192": row(work.product, work.mxfp4_weights, BF16, 64, 8192, 8192, copies=6),
    "mxfp4 bf16 128x8192x8192": row(work.product, work.mxfp4_weights, BF16, 128, 8192, 8192, copies=6),
    "dense bf16 1x8192x8192": row(work.product, work.dense_weights, BF16, 1, 8192, 8192, copies=3),
    "dense f32 2048x2048x2048": row(work.product, work.dense_weights, F32, 2048, 2048, 2048, copies=2),
    "llama-8b layers, decode at 2048": Row(partial(work.llama, 1, 2048), {"layers": 2}),
    "llama-8b layers, prefill 2048": Row(partial(work.llama, 2048, 0), {"layers": 2}),
    "depthwise 7x7 32x96x56x56": row(work.convolution, F16, (32, 96, 56, 56), 96, 7, groups=96),
    "depthwise 3x3 32x144x56x56": row(work.convolution, F16, (32, 144, 56, 56), 144, 3, groups=144),
    "grouped 3x3 32x256x56x56 in 32": row(work.convolution, F16, (32, 256, 56, 56), 256, 3, groups=32),
    "transposed 4x4 8x256x64x64 to 128": row(work.transposed_convolution, F16, (8, 256, 64, 64), 128, 4),
    "convolution 3x3 2x640x64x64": row(work.convolution, F16, (2, 640, 64, 64), 640, 3),
    "resnet-50 batch 1": row(resnet50, 1),
    "resnet-50 batch 32": row(resnet50, 32),
    "softmax 1x128256": row(work.softmax, F32, (1, 128256)),
    "top-50 of 128256": row(work.top_k, F32, (1, 128256), 50),
    "cumulative sum 1x128256": row(work.cumulative_sum, (1, 128256)),
    "sum of 2^24": row(work.reduction, "sum", F32, (1 << 24,), 0),
    "column sums 8192x4096": row(work.reduction, "sum", F32, (8192, 4096), 0),
    "group norm 2x320x128x128": row(work.norm, "group", F16, (2, 320, 128, 128)),
    "transpose 8192x8192": row(work.transpose, F16, (8192, 8192), (1, 0)),
}

if __name__ == "__main__":
    run_rows(ROWS, argument_parser(__doc__).parse_args(), worst=3)
