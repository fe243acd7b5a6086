"""Times large products, BERT-large and ResNet-50 on an NVIDIA Hopper GPU, beside cuBLAS, `torch.compile` and cuDNN."""

from functools import partial

from gpu_timing import Row, argument_parser, run_rows
from gpu_workloads import BF16, F16, bert_large, dense, mxfp4_weights, resnet50

ROWS = {
    "gemm-f16": Row(partial(dense, F16, 4096), {"repeats": 1}),
    "gemm-bf16": Row(partial(dense, BF16, 4096), {"repeats": 1}),
    "mxfp4-1": Row(partial(mxfp4_weights, 1, 8192, repeats=6), {"repeats": 1}),
    "mxfp4-16": Row(partial(mxfp4_weights, 16, 8192, repeats=6), {"repeats": 1}),
    "mxfp4-4096": Row(partial(mxfp4_weights, 4096, 4096, repeats=8), {"repeats": 1}),
    "bert-1x128": Row(partial(bert_large, 1, 128), {"layers": 2}),
    "bert-16x384": Row(partial(bert_large, 16, 384), {"layers": 2}),
    "resnet-1": Row(partial(resnet50, 1)),
    "resnet-32": Row(partial(resnet50, 32)),
}

if __name__ == "__main__":
    run_rows(ROWS, argument_parser(__doc__).parse_args())
