"""Decide a file's container, and read its rows."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl.data import parquet, text
from megatron_kl.data.records import normal_key

Rows = Iterator[tuple[str, Any]]
_JSON = "JSON"
_CSV = "CSV"
_PARQUET = "Parquet"
_TORCH = "a torch dump"
_PROMISES = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _JSON),
    **dict.fromkeys([".csv", ".tsv"], _CSV),
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
    **dict.fromkeys([".pt", ".pth", ".pkl", ".pickle"], _TORCH),
}
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_OTHER_FORMATS = (
    ".html", ".htm", ".xhtml", ".xml", ".yaml", ".yml", ".toml", ".ini", ".md", ".rst", ".tex", ".rtf", ".pdf", ".doc",
    ".docx", ".py", ".ipynb", ".arrow", ".feather", ".npy", ".npz", ".safetensors", ".tar", ".bz2", ".xz", ".zst",
)  # fmt: skip
# How other formats open. A prompt may start with a tag too, such as <s>, but then it isn't a document's.
_OTHER_OPENINGS = {
    "HTML or XML": r"<(!doctype|!--|\?xml|(html|head|body)\b)|<[a-z][^<>]*>\s*\n\s*<[a-z]",
    "YAML": r"(#.*\n)*(%YAML|---\s*\n|- [\w-]+:\s|[\w-]+: *\n( *- | +[\w-]+:\s))",
    "a document": r"%PDF-|\{\\rtf|\\documentclass",
    "a Git LFS pointer": r"version https://git-lfs",
}
_SAVE_AS = "Save its rows as JSON Lines, CSV or Parquet."
_MOST_TITLE_LINES = 20
_COLUMN_NAME = re.compile(r"([\w.()#%-]+( [\w.()#%-]+){0,2})?")


class Table(NamedTuple):
    """`container` says in words how the file is read. `rows` yields (where, row); plain text's rows are strings."""

    container: str
    rows: Rows


def open_table(path: Path, columns: Collection[str]) -> Table:
    """The suffix decides the container, or else the content. A header is the first line with one of `columns`."""
    head = text.first_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _SPREADSHEETS:
        raise ValueError(f"{path} is a spreadsheet: save it as CSV")
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{path}: {suffix} files aren't read. {_SAVE_AS} Name it .txt if each line is a prompt.")
    promised = _PROMISES.get(suffix)
    if head.startswith(b"PAR1"):
        _check_promise(path, promised, found=_PARQUET)
        return Table(_PARQUET, parquet.rows(path))
    if head.startswith((b"PK\x03\x04", b"\x80")):
        _check_promise(path, promised, found=_TORCH)
        return Table(_TORCH, _torch_dump(path))
    return _open_text(path, columns, promised)


def _check_promise(path: Path, promised: str | None, *, found: str) -> None:
    if promised not in (None, found):
        raise ValueError(f"{path} is named as {promised}, but holds {found}. Rename it, or fetch it again.")


def _open_text(path: Path, columns: Collection[str], promised: str | None) -> Table:
    filled = ((number, line) for number, line in text.lines(path) if line.strip())
    start = [(number, line[:100_000]) for number, line in itertools.islice(filled, _MOST_TITLE_LINES)]
    opening = "".join(line[:200].rstrip() + "\n" for _, line in start).lstrip()
    if promised != _CSV:  # a table's title may be anything
        _refuse_other_formats(path, opening)
    if promised == _JSON or re.match(r'\{\s*"|\[\s*[\[{"]', opening):
        _check_promise(path, promised, found=_JSON)
        return Table(_JSON, text.json_values(path))
    if promised != _CSV:
        _check_promise(path, promised, found="text")
    if header := _find_header(path, start, set(map(normal_key, columns)), named_table=promised == _CSV):
        line, delimiter = header
        title = f", under a title that ends before line {line}" if line > start[0][0] else ""
        return Table(f"CSV with {delimiter!r} between cells{title}", _table(path, line, delimiter))
    if promised == _CSV and start:
        _refuse_other_formats(path, opening)
        raise ValueError(f"{path}, line {start[0][0]}: found no header with one of the columns {', '.join(columns)}")
    rows = ((f"{path}, line {number}", line.removesuffix("\n")) for number, line in text.lines(path) if line.strip())
    return Table("plain text, a row on each line", rows)


def _refuse_other_formats(path: Path, opening: str) -> None:
    for name, pattern in _OTHER_OPENINGS.items():
        if re.match(pattern, opening, re.IGNORECASE):
            raise ValueError(f"{path} holds {name}, which isn't read. Fetch it again if a download failed. {_SAVE_AS}")


def _find_header(
    path: Path, start: list[tuple[int, str]], columns: set[str], *, named_table: bool
) -> tuple[int, str] | None:
    """The header's line and delimiter. Unless the file's name says that it is a table, a line may be prose."""
    for number, line in start:
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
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
    source = (line for number, line in text.lines(path) if number >= header_line)
    header = next(source)
    # A cell keeps its leading spaces, as in any other container, unless the header shows that they are only layout.
    is_spaced = header.startswith(" ") or f"{delimiter} " in header
    reader = csv.reader(itertools.chain([header], source), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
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
