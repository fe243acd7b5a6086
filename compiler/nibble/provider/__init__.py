"""Nibble as an execution provider of ONNX Runtime."""

from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

from nibble.programs.context import PROVIDER
from nibble.provider import plugin, shim
from nibble_runtime.errors import Error

__all__ = ["register"]

_lock = Lock()


def register() -> str:
    """Makes the provider known to the `onnxruntime` package, and gives its name. Further calls do nothing more."""
    try:
        import onnxruntime  # type: ignore[import-untyped]
    except ImportError:
        raise Error("the provider needs the onnxruntime package, which is not installed") from None
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, shim.API_VERSION):
        raise Error(f"the provider needs onnxruntime 1.{shim.API_VERSION} or later, not {onnxruntime.__version__}")
    with _lock:
        if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
            with TemporaryDirectory(prefix="nibble-") as folder:
                shim.install(path := Path(folder, "nibble_provider.so"), plugin.CALLBACKS)
                onnxruntime.register_execution_provider_library(PROVIDER, str(path))
    return PROVIDER
