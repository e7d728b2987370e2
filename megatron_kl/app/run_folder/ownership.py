"""Track which files of a run's folder we wrote. Checkpoints say so themselves, and a record lists the others."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.app import files
from megatron_kl.app.run_folder import logs
from megatron_kl.app.run_folder.names import (
    CONFIG,
    CONFIGS,
    EXPORT,
    LOGS,
    METRICS,
    RECORD,
    ROLLOUTS,
    TENSORBOARD,
    TIMINGS,
)

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_METRIC = b"kl/ref_step"
# What tells a file from one that took its place later. A file that grows has none.
Stamp = dict[str, Any] | None
# From a run's folder to those files of its export that are shown to be that run's work.
ExportProof = Callable[[Path], Sequence[str]]


def _stamp(path: Path) -> Stamp:
    return {"sha256": files.checksum(path), "modified": path.stat().st_mtime_ns}


def _read(folder: Path) -> dict[str, Any] | None:
    if not (folder / RECORD).exists():
        return None
    if not files.has_keys(folder / RECORD, "files", "launcher"):
        raise ValueError(f"{folder / RECORD} is damaged: delete it, and the run's files are recognised without it")
    return json.loads((folder / RECORD).read_bytes())


def config_file(folder: Path) -> Path:
    """Return the file with the resolved options of the run in `folder`."""
    record = _read(folder) or {"files": {}}
    return folder / next(iter(fnmatch.filter(record["files"], CONFIGS)), CONFIG)


def _is_our_config(path: Path) -> bool:
    """A person's config has comments, another order or fewer keys."""
    yaml = require("yaml", "train")
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
        values = yaml.safe_load(path.read_bytes())
        has_all = isinstance(values, dict) and values.keys() >= {"keep_checkpoints", "kl_fused_head", "wandb_project"}
        return has_all and yaml.safe_dump(values).encode() == path.read_bytes()
    return False


def _recognise(folder: Path, prove_export: ExportProof) -> dict[str, Stamp]:
    """Know our files by their contents: version 0.1.0 kept no record, and `cp run/*` leaves the record behind."""
    has_metrics = (folder / METRICS).is_file() and logs.has_a_step(folder / METRICS, marker=_METRIC)
    stamps: dict[str, Stamp] = {METRICS: None} if has_metrics else {}
    if _is_our_config(folder / CONFIG):
        stamps[CONFIG] = _stamp(folder / CONFIG)
        saves_rollouts = b"save_rollouts: true" in (folder / CONFIG).read_bytes()
        if saves_rollouts and (folder / ROLLOUTS).is_file() and logs.has_a_step(folder / ROLLOUTS):
            stamps[ROLLOUTS] = None
    if not stamps:
        return {}
    if (folder / TIMINGS).is_file() and logs.has_a_step(folder / TIMINGS, marker=b'"seconds/'):
        stamps[TIMINGS] = None
    for path in (folder / TENSORBOARD).glob("events.out.tfevents.*"):
        if _METRIC in path.read_bytes():
            stamps[f"{TENSORBOARD}/{path.name}"] = None
    for name in prove_export(folder):
        stamps[f"{EXPORT}/{name}"] = _stamp(folder / EXPORT / name)
    return stamps


class Ownership:
    """A file is the user's from the moment that they change it, or give it to a run as an input.

    Names are relative to the folder.

    Attributes:
        launcher: The job that last started a run there.
        reached: The furthest step that the run has saved or ended at. A record of an earlier release has None.
        replaced: What is left of a run that --overwrite replaced, until the new run has its own.
    """

    def __init__(self, folder: Path, *, inputs: Sequence[Path], prove_export: ExportProof) -> None:
        self._folder = folder
        record = _read(folder) or {"launcher": None, "files": _recognise(folder, prove_export)}
        self.launcher = record["launcher"]
        self.reached: int | None = record.get("reached")
        self.replaced: list[str] = record.get("replaced", [])
        self._stamps: dict[str, Stamp] = record["files"]
        self._stamps = {name: self._stamps[name] for name in self.names() if not files.is_among(folder / name, inputs)}

    def _is_unchanged(self, name: str) -> bool:
        path = self._folder / name
        stamp = self._stamps[name]
        if not path.is_file():
            return False
        if stamp is None:
            return name not in LOGS or logs.has_a_step(path) or not logs.damaged_lines(path)
        modified = path.stat().st_mtime_ns
        if modified != stamp["modified"] and files.checksum(path) == stamp["sha256"]:
            stamp["modified"] = modified  # it was copied or touched, and needn't be read again
        return modified == stamp["modified"]

    def __contains__(self, name: str) -> bool:
        return name in self._stamps

    def names(self, pattern: str = "*") -> list[str]:
        """Return the files that are ours at this moment."""
        return [name for name in fnmatch.filter(self._stamps, pattern) if self._is_unchanged(name)]

    def add(self, name: str, finished: Path | None = None) -> None:
        """`finished` is where the file lies now, unless it is going to grow."""
        self._stamps[name] = None if finished is None else _stamp(finished)

    def remove(self, pattern: str) -> None:
        for name in self.names(pattern):
            path = self._folder / name
            if path.is_symlink() and path.parent == self._folder:
                os.truncate(path, 0)  # the link says where the next run's goes
            else:
                path.unlink()
            for parent in Path(name).parents[:-1]:
                files.remove_if_empty(self._folder / parent)
        for name in fnmatch.filter(self._stamps, pattern):
            del self._stamps[name]

    def save(self) -> None:
        with files.written_whole(self._folder / RECORD) as file:
            run = {"launcher": self.launcher, "reached": self.reached, "replaced": self.replaced}
            json.dump({**run, "files": self._stamps}, file, indent=2)
