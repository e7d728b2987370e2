"""Find and delete checkpoints. A checkpoint's manifest says which files are its own."""

import contextlib
import json
import re
import shutil
from pathlib import Path

from megatron_kl.app.run_folder.names import DELETING, PARTIAL

MANIFEST = "megatron_kl.json"
_MEGATRONS = re.compile(r"__\d+_\d+\.distcp|\.metadata|metadata\.json|common\.pt")


def name_of(step: int) -> str:
    return f"step_{step:07d}"


def _own_files(checkpoint: Path) -> list[Path]:
    listed = {MANIFEST}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # a damaged one has to go as well
        listed.update(json.loads((checkpoint / MANIFEST).read_bytes())["files"])
    return [path for path in checkpoint.iterdir() if path.name in listed or _MEGATRONS.fullmatch(path.name)]


def complete(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, whole or damaged, oldest first. A folder with only a user's files is none."""
    named = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d{7,}", path.name)]
    checkpoints = [path for path in named if not path.is_dir() or _own_files(path)]
    return sorted(checkpoints, key=lambda path: int(path.name.removeprefix("step_")))


def is_ours(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).is_file()


def prune(folder: Path, *, keep: int) -> None:
    """Delete all but the newest `keep` of ours. One that is a link was put there by hand, and stays."""
    ours = [path for path in complete(folder) if is_ours(path)]
    for checkpoint in ours[:-keep]:
        if not checkpoint.is_symlink():
            remove(checkpoint)


def remove_partial(folder: Path) -> None:
    shutil.rmtree(folder / PARTIAL, ignore_errors=True)


def remove(checkpoint: Path) -> None:
    if checkpoint.is_symlink():
        checkpoint.unlink()  # it may lead to the run that this one branched from
        return
    own = _own_files(checkpoint)
    if len(own) == len(list(checkpoint.iterdir())):
        # Renamed first, so that a kill can't leave half of one under a finished one's name.
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(DELETING)))
        return
    for path in sorted(own, key=lambda path: path.name == MANIFEST):
        path.unlink()
