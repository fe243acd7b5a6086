"""The tuning file: for each target and problem, the `perf_config` that was fastest."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nibble.compilation import cache
from nibble.targets import Target
from nibble_runtime.atomic import write_atomically
from nibble_runtime.errors import Error

VERSION = 1
LARGEST = 1 << 26
"""The most bytes that a tuning file may have."""

Winners = dict[str, str]
"""The fastest `perf_config` of each problem, by the problem's key."""


def default_path() -> Path:
    return Path(os.environ.get("NIBBLE_TUNING_FILE") or cache.folder() / "tuning.json")


def read(path: Path, target: Target) -> Winners:
    return _targets(path).get(str(target), {})


def update(path: Path, target: Target, winners: Mapping[str, str]) -> None:
    """Adds `winners` to the file, and keeps whatever else it holds."""
    targets = _targets(path)
    targets.setdefault(str(target), {}).update(winners)
    with suppress(OSError):  # Writing then says what is wrong.
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path, json.dumps({"version": VERSION, "targets": targets}, indent=2, sort_keys=True).encode() + b"\n"
    )


def _targets(path: Path) -> dict[str, Winners]:
    match _content(path):
        case {"version": int(version)} if version != VERSION:
            raise Error(f"{path}: the tuning file is of version {version}, and this Nibble reads version {VERSION}")
        case {"version": int(), "targets": dict(targets)} if all(map(_are_winners, targets.values())):
            return targets
    raise Error(f'{path}: a tuning file must be {{"version": {VERSION}, "targets": {{TARGET: {{PROBLEM: CONFIG}}}}}}')


def _are_winners(found: object) -> bool:
    return isinstance(found, dict) and all(isinstance(perf_config, str) for perf_config in found.values())


def _content(path: Path) -> object:
    """A file that is not there, or is empty, holds no winners."""
    try:
        size = path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113 - A barred folder is no error here.
        if size > LARGEST:
            raise Error(f"{path}: a tuning file of {size} bytes is past the limit of {LARGEST}")
        return json.loads(path.read_bytes()) if size else {"version": VERSION, "targets": {}}
    except OSError as error:
        raise Error(f"{path}: cannot read the tuning file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path}: the tuning file is not JSON: {error}") from None
