"""Runs PyTorch code through the back end, and compares it with eager."""

import torch
from torch.utils._pytree import tree_leaves

from nibble.pytorch import Report, backend
from support.running import TOLERANCE


def compiled(function, target="ref", dynamic=None, **options):
    """The function, and the report that it fills."""
    torch.compiler.reset()
    options |= {"target": target, "report": Report()}
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options), options["report"]


def assert_same(got, want):
    """In value, type, shape, device and strides."""
    for place, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        a, b = torch.as_tensor(a), torch.as_tensor(b)
        largest = b[b.isfinite()].abs().max().item() if b.is_floating_point() and b.isfinite().any() else 0
        tolerance = TOLERANCE.get(str(b.dtype).removeprefix("torch."), 0) * largest
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance, equal_nan=True, msg=f"output {place}: {{}}".format)
        assert all(n <= 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True)), place


@torch.no_grad()
def assert_like_eager(function, *inputs, target="ref", **options):
    ours, report = compiled(function, target, **options)
    assert_same(ours(*inputs), function(*inputs))
    return report


def assert_one_program(function, *inputs, target="ref"):
    report = assert_like_eager(function, *inputs, target=target)
    assert (report.programs, dict(report.left)) == (1, {}), report


def normal(*lens, dtype=torch.float32, seed=0):
    return torch.randn(lens, generator=torch.Generator().manual_seed(seed + sum(lens))).to(dtype)
