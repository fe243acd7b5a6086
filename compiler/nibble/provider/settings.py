"""What the user asks of the provider, through a session's configuration and the environment."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nibble.compilation import cache
from nibble.frontends.onnx.options import Range
from nibble.programs import dimensions
from nibble.programs.context import PROVIDER
from nibble.targets import Target, get_target
from nibble_runtime.devices.choice import parse_device
from nibble_runtime.errors import Error
from nibble_runtime.sizes import LONGEST

_PREFIX = f"ep.{PROVIDER.lower()}."
"""The prefix under which ONNX Runtime files a provider's options in the session's configuration."""

_OPTIONS = ("target", "device", "cache_dir", "disable_caching", "dim_params")
_FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}

MAX_BATCH_VARIABLE = "ORT_MIGRAPHX_MAX_DYNAMIC_BATCH"
BATCHES_VARIABLE = "ORT_MIGRAPHX_USE_SPECIFIC_BATCH"


@dataclass(frozen=True)
class ProviderSettings:
    target: Target | None
    device: int | None
    cache: cache.CacheSettings
    batch_sizes: tuple[int, ...]
    ranges: Mapping[str, Range]
    writes_context: bool
    embeds: bool
    context_path: Path | None


def read_settings(configuration: Mapping[str, str]) -> ProviderSettings:
    options = {key.removeprefix(_PREFIX): value for key, value in configuration.items() if key.startswith(_PREFIX)}
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise Error(f"there is no provider option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    device = parse_device("device", options["device"]) if options.get("device") else None
    return ProviderSettings(
        target=get_target(options["target"], device) if options.get("target") else None,
        device=device,
        cache=cache.CacheSettings(_path(options, "cache_dir"), enabled=not _flag(options, "disable_caching")),
        batch_sizes=_batch_sizes(),
        ranges=_ranges(options.get("dim_params", "")),
        writes_context=configuration.get("ep.context_enable") == "1",
        embeds=configuration.get("ep.context_embed_mode") == "1",
        context_path=_path(configuration, "ep.context_file_path"),
    )


def _path(options: Mapping[str, str], name: str) -> Path | None:
    return Path(options[name]).absolute() if options.get(name) else None


def _flag(options: Mapping[str, str], name: str) -> bool:
    if (word := options.get(name, "")).lower() not in _FLAGS:
        raise Error(f"{name} must be 0, 1, true or false, not {word!r}")
    return _FLAGS[word.lower()]


def _ranges(text: str) -> dict[str, Range]:
    """Parses the ranges of named dimensions, as in `batch:1:32,length:1:512`."""
    ranges = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(.+):([0-9]{1,10}):([0-9]{1,10})", entry)
        if not match or not int(match[2]) <= int(match[3]) <= LONGEST:
            raise Error(f"dim_params takes NAME:MIN:MAX, with MIN <= MAX <= {LONGEST}, not {entry[:200]!r}")
        ranges[match[1]] = Range(int(match[2]), int(match[3]))
    return ranges


def _batch_sizes() -> tuple[int, ...]:
    """Reads the batch sizes from the environment. A variable that is empty or 0 counts as not set."""
    listed, largest = (os.environ.get(name, "").strip() for name in (BATCHES_VARIABLE, MAX_BATCH_VARIABLE))
    if listed not in ("", "0"):
        return dimensions.batch_sizes(BATCHES_VARIABLE, listed)
    return () if largest in ("", "0") else dimensions.powers_of_two(dimensions.batch_size(MAX_BATCH_VARIABLE, largest))
