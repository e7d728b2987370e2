"""Save and load atomic, verified checkpoints in Megatron's distributed format, one folder a step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies
from torch.distributed.checkpoint import CheckpointException

from megatron_kl.app import checksums, files
from megatron_kl.app.model import checkpoint_keys
from megatron_kl.app.run_folder import RunFolder, checkpoint_files
from megatron_kl.app.run_folder.names import PARTIAL
from megatron_kl.app.train import manifest
from megatron_kl.distributed import groups
from megatron_kl.mcore.unpickling import data_only


class SaveError(OSError):
    """A checkpoint couldn't be written."""


class _WrittenByTheRank(torch_strategies.TorchDistSaveShardedStrategy):
    """This strategy writes Megatron's format as 0.21 does.

    0.16 writes through helper processes. A scheduler's signal kills those too, and the save then fails or hangs.
    """

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: str) -> None:
        by_key, *_ = torch_strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        dcp.save(
            torch_strategies.mcore_to_pyt_state_dict(by_key, False),
            storage_writer=dcp.FileSystemWriter(checkpoint_dir),
            planner=torch_strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )


def _cause(error: BaseException) -> str:
    """Return the first rank's own reason, without the tracebacks that torch wraps around it."""
    if isinstance(error, CheckpointException) and error.failures:
        error = next(iter(error.failures.values()))[0]
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def save(
    folder: Path, step: int, sharded: dict[str, Any], details: Mapping[str, Any], *, run: RunFolder | None
) -> None:
    """Write a checkpoint in `folder`, and hand it to rank 0's `run` once it is whole. This is a collective."""
    world = dist.group.WORLD
    partial = folder / PARTIAL
    first = groups.rank(world) == 0
    try:
        with groups.failing_together(world):
            if first:
                partial.mkdir(parents=True)
        dist_checkpointing.save(sharded, str(partial), _WrittenByTheRank("torch_dist", 1))
        with groups.failing_together(world):
            sizes = {str(name): (partial / name).stat().st_size for name in files.contents(partial)} if first else {}
        sizes = groups.gather_objects(sizes, world)[0]
        digests = dict(zip(sizes, checksums.hash_files([partial / name for name in sizes], world), strict=True))
        with groups.failing_together(world):
            if run:
                manifest.write(partial, {"step": step, **details, "files": sizes, "checksums": digests})
                run.add_checkpoint(partial, step)
    except (OSError, RuntimeError, ValueError, CheckpointException) as error:
        if first:
            checkpoint_files.remove_partial(folder)
        raise SaveError(
            f"couldn't save step {step} in {folder}: {_cause(error)}. If the disk is full, make room and pass "
            "--resume: earlier checkpoints are untouched."
        ) from error


def _advice(path: Path) -> str:
    saved = checkpoint_files.complete(path.parent)
    earlier = saved[: saved.index(path)]
    return f"Move it away to go on from {earlier[-1].name}." if earlier else "There is no earlier one."


def damaged(path: Path, reason: object) -> ValueError:
    return ValueError(f"the checkpoint {path} is damaged: {reason}. {_advice(path)}")


def read_manifest(path: Path) -> dict[str, Any]:
    """Return the checkpoint's details, after checking its format and the sizes of its files."""
    try:
        entries = manifest.read(path)
    except manifest.DamagedError as error:
        raise damaged(path, error) from None
    for name, size in entries["files"].items():
        if not (path / name).is_file() or (path / name).stat().st_size != size:
            raise damaged(path, f"{name} is missing or truncated")
    return entries


def verify(path: Path, expected: Mapping[str, str]) -> None:
    """Raise unless every byte of the files is as it was saved. This is a collective."""
    actual = checksums.hash_files([path / name for name in expected], dist.group.WORLD)
    for name, digest in zip(expected, actual, strict=True):
        if digest != expected[name]:
            raise damaged(path, f"{name} doesn't match its checksum")


def load(path: Path, sharded: dict[str, Any]) -> dict[str, Any]:
    try:
        with data_only():
            stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
            return dist_checkpointing.load(checkpoint_keys.matched(sharded, stored), str(path))
    except Exception as error:  # garbage in a file raises whatever its parser meets first
        raise ValueError(
            f"the checkpoint {path} is damaged, or doesn't fit this model: {_cause(error)}. {_advice(path)}"
        ) from error
