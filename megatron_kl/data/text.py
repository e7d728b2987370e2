"""Read lines of text and JSON values from a file, which may be gzipped and in any Unicode encoding."""

import collections
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_LINE = 64 << 20  # characters; a million tokens with their logprobs take about 30 million


def check_file(path: Path) -> None:
    if not path.exists():
        raise ValueError(f"{path} doesn't exist: check the path")
    if not path.is_file():
        raise ValueError(f"{path} isn't a regular file. Several ranks read it, so a folder or a pipe won't do.")


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes]:
    check_file(path)
    return gzip.open(path) if _is_gzipped(path) else path.open("rb")  # type: ignore[return-value]


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Every line ending becomes "\\n"."""
    try:
        with open_bytes(path) as head:
            encoding = json.detect_encoding(head.read(4))
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
                yield number, line
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or isn't Unicode text ({error}). Save it as UTF-8.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        twice, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {twice!r} appears twice")
    return result


def parse_json(text: str, path: Path, line: int) -> Any:
    """Parse `text`, which starts on that line of the file."""
    try:
        return json.loads(text.rstrip(), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        if text.startswith("data: "):
            raise ValueError(f"{where}: this is a streamed response: ask for whole ones, without stream") from None
        raise ValueError(f"{where}: invalid JSON: {error.msg}, column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {line}: {error}") from None


def _remainder(path: Path, numbered: Iterator[tuple[int, str]]) -> str:
    """Join the remaining lines. A gzipped file has a limit, since its size doesn't show the memory that this takes."""
    has_limit = _is_gzipped(path)
    document = io.StringIO()
    for _, line in numbered:
        document.write(line)
        if has_limit and document.tell() > MAX_LINE:
            raise ValueError(
                f"{path} unpacks to a JSON document over the limit of {MAX_LINE:,} characters. Save it as JSON Lines, "
                "or unpack it if it fits in memory."
            )
    return document.getvalue()


def json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (where, value) for each line of JSON Lines, which streams, or each item of an array, which doesn't."""
    numbered = lines(path)
    filled = ((number, line) for number, line in numbered if line.strip())
    if (first := next(filled, None)) is None:
        return
    number, line = first
    opening = line.strip()
    if opening == "{" or (opening.startswith("[") and not opening.endswith("]")):  # one value over many lines
        line += _remainder(path, numbered)
    value = parse_json(line, path, number)
    second = list(itertools.islice(filled, 1))
    if isinstance(value, list) and not second:
        yield from ((f"{path}, item {index}", item) for index, item in enumerate(value, 1))
        return
    yield f"{path}, line {number}", value
    for number, line in itertools.chain(second, filled):
        yield f"{path}, line {number}", parse_json(line, path, number)
