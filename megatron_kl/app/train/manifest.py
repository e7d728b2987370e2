"""A checkpoint's manifest holds its step, the run's settings, and the size and checksum of each of its files."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_kl._support import check_format
from megatron_kl.app.run_folder.checkpoint_files import MANIFEST
from megatron_kl.mcore.hf.weights import read_json

FORMAT_VERSION = 2
_FORMAT_1_ENTRIES = {"step": int, "data_position": int, "structure": dict, "options": dict, "files": dict}


class DamagedError(ValueError):
    """A checkpoint isn't as it was saved."""


def _checksum(entries: Mapping[str, Any]) -> str:
    """Later formats have to keep this rule, since it is checked before the version is."""
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def write(checkpoint: Path, entries: Mapping[str, Any]) -> None:
    entries = {"format_version": FORMAT_VERSION, **entries}
    (checkpoint / MANIFEST).write_text(json.dumps({**entries, "checksum": _checksum(entries)}, indent=2))


def read(checkpoint: Path) -> dict[str, Any]:
    """Return the manifest in today's format, whichever it was saved in."""
    try:
        entries = read_json(checkpoint / MANIFEST)
    except (OSError, ValueError) as error:
        raise DamagedError(str(error)) from None
    if entries.get("format_version") == 1 and "checksum" not in entries:
        return _from_format_1(entries)
    if entries.pop("checksum", None) != _checksum(entries):
        raise DamagedError(f"{MANIFEST} doesn't match its checksum")
    check_format(f"checkpoint {checkpoint}", entries, FORMAT_VERSION)
    return entries


def _from_format_1(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has no checksums, of itself, its files or the run's data."""
    for name, kind in _FORMAT_1_ENTRIES.items():
        if not isinstance(entries.get(name), kind):
            raise DamagedError(f"{MANIFEST} has no valid {name}")
    return {**entries, "checksums": {}, "data": {}}
