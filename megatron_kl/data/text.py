"""Lines of text and JSON values, from files as people save them: gzipped, UTF-16, with any line ending."""

import collections
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_LINE = 64 << 20  # characters; a million tokens with their logprobs take about 30 million
MAX_DEPTH = 100
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error)
_NOT_TEXT = "this isn't UTF-8, UTF-16 or UTF-32 text. Save the file as UTF-8."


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


def first_bytes(path: Path) -> bytes:
    try:
        with open_bytes(path) as file:
            return file.read(256)
    except _DAMAGED as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, each with "\\n" for its ending."""
    number = 0
    encoding = json.detect_encoding(first_bytes(path))
    with io.TextIOWrapper(open_bytes(path), encoding) as file:
        try:
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
                if "\x00" in line:
                    raise ValueError(f"{path}, line {number}: {_NOT_TEXT}")
                # Files that were joined together have a byte-order mark at each seam.
                yield number, line.lstrip("\ufeff")
        except UnicodeDecodeError as error:
            number += 1 + error.object.count(b"\n", 0, error.start)  # the decoder reads ahead
            raise ValueError(f"{path}, line {number}: {_NOT_TEXT}") from None
        except _DAMAGED as error:
            raise ValueError(f"{path}, after line {number}: the file is damaged or cut short ({error})") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        twice, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {twice!r} appears twice")
    return result


def parse_json(text: str, path: Path, line: int) -> Any:
    """Parse `text`, which starts on that line of the file."""
    try:
        if text.count("[") + text.count("{") > MAX_DEPTH:
            brackets = (1 if match[0] in "[{" else -1 for match in re.finditer(r"[\[\]{}]", _STRING.sub("", text)))
            if any(depth > MAX_DEPTH for depth in itertools.accumulate(brackets)):
                raise ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        return json.loads(text.rstrip(), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {line + error.lineno - 1}: invalid JSON: {error.msg}, column {error.colno}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}, line {line}: {error}") from None


def _remainder(path: Path, numbered: Iterator[tuple[int, str]]) -> str:
    """A document is parsed whole, and a gzipped file's size doesn't show how much memory that takes."""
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
    """(where, value) for each line of JSON Lines, which streams, or each item of one JSON document, which doesn't."""
    numbered = lines(path)
    filled = ((number, line) for number, line in numbered if line.strip())
    if (first := next(filled, None)) is None:
        return
    number, line = first
    bare = _STRING.sub("", line)
    if bare.count("[") + bare.count("{") > bare.count("]") + bare.count("}") and not re.match(r"\s*\{\s*\S", line):
        rest = []
        document = parse_json(line + _remainder(path, numbered), path, number)
    else:
        document = parse_json(line, path, number)
        rest = list(itertools.islice(filled, 1))
    if isinstance(document, list) and not rest:
        yield from ((f"{path}, item {index}", item) for index, item in enumerate(document, 1))
        return
    yield f"{path}, line {number}", document
    for number, line in itertools.chain(rest, filled):
        yield f"{path}, line {number}", parse_json(line, path, number)
