"""Files of JSON Lines that grow with each step. Every line starts with its step."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_kl.app import files
from megatron_kl.app.run_folder.names import MAKE_ROOM

_START = b'{"step": '


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file


def _step(line: bytes) -> int | None:
    """None for a line that isn't whole."""
    found = re.match(re.escape(_START) + rb"(\d+)", line)
    return int(found[1]) if found and line.endswith(b"}\n") else None


def is_log(path: Path, *, marker: bytes = b"") -> bool:
    """Whether every line is a step's, with `marker` in it. A crash may have cut one short, or left zeros."""
    for number, line in enumerate(_lines(path)):
        is_whole = _step(line) is not None and marker in line
        is_torn = line.startswith(b"\0") or (not line.endswith(b"\n") and _START.startswith(line[: len(_START)]))
        if not (is_whole or (is_torn and (number > 0 or not marker))):
            return False
    return True


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        with files.naming(path):
            self._file = path.open("ab", buffering=0)

    def size_before(self, step: int) -> int:
        """The bytes that the earlier steps take."""
        size = 0
        for line in _lines(self._path):
            found = _step(line)
            if found is None or found >= step:
                break
            size += len(line)
        return size

    def reaches(self, step: int) -> bool:
        return self.size_before(step) < self._path.stat().st_size

    def cut_back(self, step: int) -> None:
        """Drop whatever was logged from `step` on."""
        self._file.truncate(self.size_before(step))

    def rows(self) -> Iterator[dict[str, Any]]:
        return map(json.loads, _lines(self._path))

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
