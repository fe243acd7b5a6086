"""The `torch.compile` back end. `tracing` makes an ATen graph, `partition` cuts it, and `programs` runs each part."""

from nibble.pytorch.settings import Report
from nibble.pytorch.tracing import backend

__all__ = ["Report", "backend"]
