"""Write a command's files: never over an input or somebody else's file, and never half a file under its name."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TextIO

from megatron_kl._support import announce

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_unfinished: dict[Path, Path] = {}  # the files being written, and the names that they are to get


def target(path: Path) -> Path:
    """Return where `path` leads, through any links."""
    return Path(os.path.realpath(path))


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Return whether `path` is one of `others`, by any link or spelling."""
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def is_vacant(path: Path) -> bool:
    """Return whether writing there would lose nothing."""
    return not path.exists() or (path.is_file() and path.stat().st_size == 0)


def has_keys(path: Path, *keys: str) -> bool:
    """Return whether the file is a JSON object with these keys."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(value, dict) and value.keys() >= set(keys)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_output(path: Path, *, is_ours: Callable[[Path], bool], inputs: Iterable[Path] = ()) -> None:
    """Raise unless `path` can be written, and holds nothing but an earlier output, which `is_ours` recognises."""
    if is_among(path, inputs):
        raise ValueError(f"this would replace the input {path}: choose another --output")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device, and a file has to go there: choose another --output")
    if not (is_vacant(path) or is_ours(path)):
        raise ValueError(
            f"{path} is in the way, and isn't an earlier output of this command. Move it, or choose another --output."
        )
    check_folder(target(path).parent)


def check_folder(folder: Path) -> None:
    """Make it, and raise unless it takes new files."""
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def naming(path: Path, advice: str = "") -> Iterator[None]:
    """The system's own error for a full disk doesn't say which file it was."""
    try:
        yield
    except OSError as error:
        if error.strerror is None:
            raise
        raise OSError(f"couldn't write {path}: {error.strerror}.{advice}") from error


def sync(path: Path) -> None:
    """Put a file, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stop(number: int, _: object) -> None:
    for partial, path in _unfinished.items():
        partial.unlink(missing_ok=True)
        announce(f"stopped by {signal.Signals(number).name} before {path} was written.")
    os._exit(128 + number)


@contextlib.contextmanager
def _removed_at_the_end(partial: Path, path: Path) -> Iterator[None]:
    """Remove the partial file, also on a signal that would end the process without running its `finally` blocks."""
    unhandled = [number for number in _STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        unhandled = []
    _unfinished[partial] = path
    for number in unhandled:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        partial.unlink(missing_ok=True)
        del _unfinished[partial]
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    """The file gets its name when the block ends well. A link stays, and what it leads to is replaced."""
    destination = target(path)
    partial = destination.with_name(f"{destination.name}.{secrets.token_hex(4)}.partial")
    with _removed_at_the_end(partial, path), naming(path):
        destination.parent.mkdir(parents=True, exist_ok=True)
        # Half of a surrogate pair, which JSON can hold, becomes its escape again.
        with partial.open("x", encoding="utf-8", errors="backslashreplace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)


def contents(folder: Path) -> list[Path]:
    """Return the folder's files at any depth, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def sync_all(folder: Path) -> None:
    """Put a folder and all of its files on the disk."""
    for name in contents(folder):
        sync(folder / name)
    sync(folder)


def publish(staged: Path, destination: Path, *, last: str) -> None:
    """Give a finished folder its name. Where that holds the user's files, ours join them, and `last` does so last."""
    names = contents(staged)
    sync_all(staged)
    if not destination.exists():
        staged.rename(destination)
        sync(destination.parent)
        return
    for name in names:
        if (destination / name).exists():
            raise ValueError(f"{destination / name} is in the way, and this run didn't write it")
    for name in sorted(names, key=lambda name: name == Path(last)):
        (destination / name).parent.mkdir(exist_ok=True)
        shutil.move(staged / name, destination / name)
    sync(destination)
    shutil.rmtree(staged)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
