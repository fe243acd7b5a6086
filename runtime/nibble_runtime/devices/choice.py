"""Chooses among the installed GPUs."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from numbers import Integral

from nibble_runtime.devices import cuda, hip
from nibble_runtime.devices.device import InstalledGpu, NotInstalled
from nibble_runtime.devices.gpu import Driver
from nibble_runtime.errors import Error, InternalError
from nibble_runtime.executable import Platform

VARIABLE = "NIBBLE_DEVICE"

_PLATFORMS = (Platform.NVIDIA, Platform.AMD)


class NoGpu(Error):
    """Raised when no GPU suits and none was named, so the caller may fall back. With no driver or GPU it is empty."""


def _survey(platform: Platform) -> tuple[list[InstalledGpu], str]:
    """One vendor's GPUs, and what stops its driver if that is installed and does not work."""
    try:
        return cuda.installed_gpus() if platform is Platform.NVIDIA else hip.installed_gpus(), ""
    except NotInstalled:
        return [], ""
    except (Error, InternalError) as error:
        return [], str(error)


def choose_gpu(chips: Mapping[str, Platform] | None, device: int | None = None) -> InstalledGpu:
    """The GPU to use for one of `chips`, or for any chip: the one named, or else the first, discrete before integrated.

    A GPU that is named and does not suit is an `Error`. The variable names none if these vendors have no GPU here.
    """
    number = named_device(device)
    found: list[InstalledGpu] = []
    suitable: list[InstalledGpu] = []
    faults = []
    for platform in _PLATFORMS:
        if (chips is None or platform in chips.values()) and all(gpu.is_integrated for gpu in suitable):
            gpus, fault = _survey(platform)
            found += gpus
            faults.append(fault)
            suitable += [gpu for gpu in gpus if (chips is None or gpu.chip in chips) and number in (None, gpu.number)]
    if suitable:
        return min(suitable, key=lambda gpu: gpu.is_integrated)
    reason = "; ".join(filter(None, [", ".join(map(str, found)), *faults]))
    if device is not None or (found and number is not None):
        name = f"device {number}" if device is not None else f"{VARIABLE}={number}"
        raise Error(f"{name} names no {' or '.join(chips or ['installed'])} GPU: {reason or 'none was found'}")
    raise NoGpu(reason)


def numbered_gpu(platform: Platform, number: int) -> InstalledGpu | None:
    return next((gpu for gpu in _survey(platform)[0] if gpu.number == number), None)


def named_device(device: int | None) -> int | None:
    """The number of the GPU that the user names: by the argument, or else by the environment variable."""
    if device is not None:
        return checked_device(device)
    word = os.environ.get(VARIABLE, "").strip()
    return parse_device(VARIABLE, word) if word else None


def checked_device(device: object) -> int | None:
    if device is None:
        return None
    if isinstance(device, bool) or not isinstance(device, Integral) or int(device) < 0:
        raise Error(f"device must be a GPU's number, such as 0 or 1, not {device!r}")
    return int(device)


def parse_device(name: str, word: str) -> int:
    """Parses a GPU's number. `name` is that of the variable or option that holds `word`."""
    if not word.isdecimal() or len(word) > 9:
        raise Error(f"{name} must be a GPU's number, such as 0 or 1, not {word!r}")
    return int(word)


def open_driver(gpu: InstalledGpu) -> Driver:
    return cuda.Cuda(gpu) if gpu.platform is Platform.NVIDIA else hip.Hip(gpu)


@cache
def announce_fallback(message: str, reason: str) -> None:
    """Prints a notice of a fallback on standard error, once in a process."""
    print(f"nibble: {message} ({reason})" if reason else f"nibble: {message}", file=sys.stderr)
