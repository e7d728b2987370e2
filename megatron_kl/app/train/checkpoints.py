"""Atomic checkpoints in Megatron's distributed format, one folder a step."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint import CheckpointException

from megatron_kl._support import check_format
from megatron_kl.mcore.hf.weights import read_json
from megatron_kl.ops import groups

FORMAT_VERSION = 1
_MANIFEST = "megatron_kl.json"


def complete(folder: Path) -> list[Path]:
    """The finished checkpoints in `folder`, oldest first. Only a finished one ever has such a name."""
    named = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(named, key=lambda path: int(path.name.removeprefix("step_")))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cause(error: BaseException) -> str:
    """The first rank's own reason, without the tracebacks that torch wraps around it."""
    if isinstance(error, CheckpointException) and error.failures:
        error = next(iter(error.failures.values()))[0]
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def save(folder: Path, step: int, sharded: dict[str, Any], details: Mapping[str, Any], *, keep: int) -> None:
    """Write a checkpoint, and only then delete all but the newest `keep`. A collective."""
    world = dist.group.WORLD
    partial = folder / "partial"
    first = groups.rank(world) == 0
    try:
        with groups.failing_together(world):
            if first:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        dist_checkpointing.save(sharded, str(partial))
        with groups.failing_together(world):
            if first:
                sizes = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
                manifest = {"format_version": FORMAT_VERSION, "step": step, **details, "files": sizes}
                (partial / _MANIFEST).write_text(json.dumps(manifest, indent=2))
                for path in [*partial.iterdir(), partial]:
                    _flush(path)
                partial.rename(folder / f"step_{step:07d}")
                _flush(folder)
    except (OSError, RuntimeError, ValueError, CheckpointException) as error:
        if first:
            shutil.rmtree(partial, ignore_errors=True)
        raise OSError(
            f"couldn't save step {step} in {folder}: {_cause(error)}. If the disk is full, make room and pass "
            "--resume: earlier checkpoints are untouched."
        ) from error
    with groups.failing_together(world):
        if first:
            for old in complete(folder)[:-keep]:
                # Renamed first, so that a kill can't leave half of one under a finished one's name.
                shutil.rmtree(old.rename(partial))


def read_manifest(path: Path) -> dict[str, Any]:
    """The checkpoint's details, after checking that this release can read it and that its files are whole."""
    earlier = [other for other in complete(path.parent) if other.name < path.name]
    mend = f"Move it away to go on from {earlier[-1].name}." if earlier else "There is no earlier one."
    try:
        manifest = read_json(path / _MANIFEST)
    except (OSError, ValueError) as error:
        raise ValueError(f"the checkpoint {path} is damaged: {error}. {mend}") from None
    check_format(f"checkpoint {path}", manifest, FORMAT_VERSION)
    for name, size in manifest["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise ValueError(f"the checkpoint {path} is damaged: {name} is missing or truncated. {mend}")
    return manifest


def load(path: Path, sharded: dict[str, Any]) -> dict[str, Any]:
    try:
        return dist_checkpointing.load(sharded, str(path))
    except (CheckpointException, Exception) as error:  # garbage in a file raises whatever its parser meets first
        raise ValueError(f"the checkpoint {path} is damaged, or doesn't fit this model: {_cause(error)}") from error
