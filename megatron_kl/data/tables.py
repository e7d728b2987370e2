"""Recognise a file's container from its content, and read its rows."""

import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.data import text
from megatron_kl.data.records import normal_key

Rows = Iterator[tuple[str, Any]]
_MOST_TITLE_LINES = 20
_COLUMN_NAME = re.compile(r"([\w.()#%-]+( [\w.()#%-]+){0,2})?")


def rows(path: Path, columns: Collection[str]) -> Rows:
    """(where, row) from JSON, JSON Lines, Parquet, CSV, a torch dump or plain text, whose rows are strings.

    A table's header is the first line that has one of `columns`.
    """
    head = text.first_bytes(path)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if head.startswith(b"PAR1"):
        return _parquet(path)
    if head.startswith(b"PK\x03\x04") and kind in (".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet: save it as CSV")
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return _torch_dump(path)
    start = list(itertools.islice((item for item in text.lines(path) if item[1].strip()), _MOST_TITLE_LINES))
    opening = "".join(line[:200] for _, line in start[:3])
    if kind in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{\s*"|\[\s*[\[{"])', opening):
        return text.json_values(path)
    table = kind in (".csv", ".tsv")
    if header := _find_header(path, start, {normal_key(column) for column in columns}, named_table=table):
        return _table(path, *header)
    if table and start:
        raise ValueError(f"{path}, line {start[0][0]}: found no header with one of the columns {', '.join(columns)}")
    return ((f"{path}, line {number}", line.removesuffix("\n")) for number, line in text.lines(path) if line.strip())


def _find_header(
    path: Path, start: list[tuple[int, str]], columns: set[str], *, named_table: bool
) -> tuple[int, str] | None:
    """The header's line and delimiter. Unless the file's name says that it is a table, a line may be prose."""
    for number, line in start:
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            if not columns & set(map(normal_key, cells)):
                continue
            if named_table:
                return number, delimiter
            if len(cells) > 1 and all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells):
                if f"{delimiter} " in line:
                    raise ValueError(
                        f"{path}, line {number}: this could be a table's header or a line of text. Name the file "
                        ".csv if it is a table, and otherwise save it as JSON Lines."
                    )
                return number, delimiter
    return None


def _table(path: Path, header_line: int, delimiter: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))
    if header_line > 1:
        warnings.warn(
            f"{path}: the header is on line {header_line}, so the lines above it count as a title.", stacklevel=1
        )
    source = (line for number, line in text.lines(path) if number >= header_line)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    line = header_line
    try:
        names = [name.strip() for name in next(reader)]
        if len(set(filter(None, names))) < len(list(filter(None, names))):
            raise ValueError(f"{path}, line {line}: two columns have the same name")
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", _row(names, cells, f"{path}, line {line}", delimiter)
            line = header_line + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: invalid CSV, probably a stray quotation mark ({error})") from None


def _row(names: list[str], cells: list[str], where: str, delimiter: str) -> dict[str, str | None]:
    # Only the first column may lack a name: that is how pandas writes its index.
    unnamed = [cell for name, cell in itertools.zip_longest(names[1:], cells[1:], fillvalue="") if not name]
    if any(cell.strip() for cell in unnamed) or any(names[len(cells) :]):
        raise ValueError(
            f"{where}: {len(cells)} cell(s) under {sum(map(bool, names))} named column(s). "
            f"Quote text that has a {delimiter!r}."
        )
    if [cell.strip() for cell in cells] == names:
        raise ValueError(f"{where}: the header appears again. Remove that line.")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _parquet(path: Path) -> Rows:
    pyarrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    try:
        with text.open_bytes(path) as file:
            batches = parquet.ParquetFile(file).iter_batches(1024)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file: {error}") from None


def _torch_dump(path: Path) -> Rows:
    import torch
    from torch.utils._pytree import tree_map_only

    try:
        with text.open_bytes(path) as file:
            dump = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises half a dozen kinds for a file that isn't its own
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"it refers to {culprit[1]}, and loading that could run code"
            if culprit
            else "it is damaged, or no torch file"
        )
        raise ValueError(f"{path} can't be loaded weights-only: {cause}") from None
    if not isinstance(dump, dict) or not isinstance(dump.get("samples"), list):
        raise ValueError(f"{path} is a torch file, but not one of slime's dumps: it has no list of samples")
    for number, sample in enumerate(dump["samples"], 1):
        yield f"{path}, sample {number}", tree_map_only(torch.Tensor, torch.Tensor.tolist, sample)
