"""Write and read files of JSON Lines that grow with each step. Every line starts with its step."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_kl.app import files
from megatron_kl.app.run_folder.names import MAKE_ROOM

_START = b'{"step": '


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file


def _row(line: bytes) -> dict[str, Any] | None:
    """Return the line's row, or None for a line that isn't a step's, or isn't whole."""
    try:
        row = json.loads(line) if line.startswith(_START) else {}
    except ValueError:
        return None
    return row if isinstance(row.get("step"), int) else None


def _is_debris(line: bytes) -> bool:
    """Return whether the line is blank, or is what a crash leaves: zeros, or the start of a line."""
    has_line_break = b"\n" in line or b"\r" in line
    is_cut_short = not has_line_break and _START.startswith(line[: len(_START)])
    return is_cut_short or not line.strip(b"\0 \t\r\n")


def rows(path: Path) -> Iterator[dict[str, Any]]:
    return filter(None, map(_row, _lines(path)))


def count_steps(path: Path) -> int:
    """Return how far the log goes."""
    return max((row["step"] + 1 for row in rows(path)), default=0)


def damaged_lines(path: Path) -> list[int]:
    """Return the numbers of the lines that hold something other than a step, from 1."""
    return [number for number, line in enumerate(_lines(path), 1) if _row(line) is None and not _is_debris(line)]


def has_a_step(path: Path, *, marker: bytes = b"") -> bool:
    """Return whether any line is a step's, with `marker` in it."""
    return any(marker in line and _row(line) for line in _lines(path))


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        with files.naming(path):
            self._file = path.open("ab", buffering=0)

    def _end_of_steps_before(self, step: int) -> int:
        """Return the byte at which the earlier steps end. It looks past damage, so that no intact line is lost."""
        position = end = newest = 0
        for line in _lines(self._path):
            position += len(line)
            if (row := _row(line)) and newest <= row["step"] < step:
                newest = row["step"]
                end = position
        return end

    def cut_back(self, step: int, *, into: Path) -> None:
        """Move whatever was logged from `step` on to the end of the file `into`."""
        end = self._end_of_steps_before(step)
        with files.naming(into, MAKE_ROOM), self._path.open("rb") as log:
            if end < self._path.stat().st_size:
                log.seek(end)
                into.parent.mkdir(exist_ok=True)
                with into.open("ab") as kept:
                    shutil.copyfileobj(log, kept)
                    kept.write(b"\n")
                files.sync(into)
                self._file.truncate(end)
            log.seek(max(end - 1, 0))
            if end and log.read(1) != b"\n":
                self._file.write(b"\n")

    def append(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps({"step": step, **row}, ensure_ascii=False, default=str) + "\n" for row in rows)
        data = memoryview(text.encode(errors="backslashreplace"))
        with files.naming(self._path, MAKE_ROOM):
            while data:
                data = data[self._file.write(data) :]

    def flush(self) -> None:
        with files.naming(self._path, MAKE_ROOM):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
