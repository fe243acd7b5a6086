"""Finds and loads `libamdhip64`.

A process must hold only one HIP runtime: two know nothing of each other's streams and memory, and may abort as the
second starts. So the one that is loaded comes first, and then the one that PyTorch would load if it were imported.
"""

import ctypes
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from nibble_runtime.devices.device import NotInstalled
from nibble_runtime.errors import Error

SYSTEM_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")
SYSTEM_ROOT = Path("/opt/rocm")

KERNEL_DRIVER = Path("/dev/kfd")
"""The device file that exists where Linux has an AMD GPU to compute on."""

_FILES = "libamdhip64*.so*"


def load() -> ctypes.CDLL:
    """Loads HIP. Raises `NotInstalled` if there is no trace of it or of an AMD GPU, and `Error` if loading fails."""
    return _already_loaded() or _from_wheel() or _linked_to_pytorch() or _from_system()


def _already_loaded() -> ctypes.CDLL | None:
    """Finds the HIP that the process has loaded: of several, PyTorch's. A deleted one is still known by its soname."""
    pytorch = {path.resolve() for path in _files_in(_pytorch_folders())}
    for name in [*sorted(_mapped_files(), key=lambda path: path not in pytorch), *SYSTEM_NAMES]:
        with suppress(OSError):
            return ctypes.CDLL(str(name), os.RTLD_NOLOAD)
    return None


def _mapped_files() -> list[Path]:
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return []
    paths = (Path(os.fsdecode(line.split(maxsplit=5)[-1])) for line in lines if b"libamdhip64" in line)
    return [path for path in paths if path.match(_FILES)]


def _from_wheel() -> ctypes.CDLL | None:
    """Loads PyTorch's own HIP, or else that of AMD's `rocm` wheels. If it is broken, no other may take its place."""
    if not (paths := _files_in(_pytorch_folders()) or _rocm_wheel_files()):
        return None
    try:
        return ctypes.CDLL(str(paths[0]))
    except OSError as error:
        raise Error(f"cannot load {paths[0]}: {error}") from None


def _pytorch_folders() -> list[Path]:
    """Finds PyTorch's library folders without importing it, which takes seconds."""
    try:
        spec = find_spec("torch")
    except (ImportError, ValueError):
        return []
    return [Path(folder, "lib") for folder in (spec and spec.submodule_search_locations) or ()]


def _rocm_wheel_files() -> list[Path]:
    """Finds HIP through `rocm_sdk`, as PyTorch does, or else in its wheel, which may be alone and have a suffix."""
    with suppress(ImportError, OSError, AttributeError):
        return list(import_module("rocm_sdk").find_libraries("amdhip64"))
    return _files_in(folder for entry in sys.path for folder in sorted(Path(entry).glob("_rocm_sdk_core*/lib")))


def _linked_to_pytorch() -> ctypes.CDLL | None:
    """Loads the ROCm that a PyTorch built from source is linked to, by loading one of PyTorch's small libraries."""
    for folder in _pytorch_folders():
        with suppress(OSError):
            ctypes.CDLL(str(folder / "libc10_hip.so"))
            return _already_loaded()
    return None


def _from_system() -> ctypes.CDLL:
    named = os.environ.get("ROCM_PATH")
    first = _files_in([Path(named, "lib"), Path(named, "lib64")]) if named else []
    faults = []
    for name in [*first, *SYSTEM_NAMES, *_files_in([SYSTEM_ROOT / "lib"])]:
        try:
            return ctypes.CDLL(str(name))
        except OSError as error:
            if not str(error).startswith(f"{name}: cannot open shared object file"):
                faults.append(f"cannot load {name}: {error}")
    if faults:
        raise Error(faults[0])
    if KERNEL_DRIVER.exists():
        raise Error("there is an AMD GPU, but HIP (libamdhip64.so) was not found; install ROCm, or set ROCM_PATH")
    raise NotInstalled("HIP (libamdhip64.so) is not installed")


def _files_in(folders: Iterable[Path]) -> list[Path]:
    return [path.absolute() for folder in folders for path in sorted(folder.glob(_FILES))]
