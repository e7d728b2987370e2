"""Write a file so that its name never stands for half of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[TextIO]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name a file for --output")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        # Half of a surrogate pair, which JSON can hold, becomes its escape again.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
