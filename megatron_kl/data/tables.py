"""Read a file's rows, from the container that its suffix names."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl.data import parquet, text
from megatron_kl.data.records import normal_key

Rows = Iterator[tuple[str, Any]]
_MOST_TITLE_LINES = 20


class Table(NamedTuple):
    """`container` says in words how the file is read. `rows` yields (where, row); plain text's rows are strings."""

    container: str
    rows: Rows


def open_table(path: Path, columns: Collection[str]) -> Table:
    """Open the container that the suffix names. A table's header is the first line with one of `columns`."""
    text.check_file(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return Table("JSON", text.json_values(path))
    if suffix in (".parquet", ".pq"):
        return Table("Parquet", parquet.rows(path))
    if suffix in (".pt", ".pth", ".pkl", ".pickle"):
        return Table("a torch dump", _torch_dump(path))
    if suffix in (".csv", ".tsv", ".txt", ""):
        return _open_text(path, columns, named_table=suffix in (".csv", ".tsv"))
    raise ValueError(
        f"{path}: {suffix} files aren't read. Save it as .jsonl, .csv or .parquet, or as .txt if each line is a prompt."
    )


def _open_text(path: Path, columns: Collection[str], *, named_table: bool) -> Table:
    """Open a table or lines of prompts. JSON and tables under a text's name must not pass for prompts."""
    filled = ((number, line) for number, line in text.lines(path) if line.strip())
    start = [(number, line[:100_000]) for number, line in itertools.islice(filled, _MOST_TITLE_LINES)]
    if not named_table and re.match(r'\s*(\{\s*"|\[\s*[\[{"])', "".join(line for _, line in start)):
        return Table("JSON", text.json_values(path))
    if header := _find_header(path, start, set(map(normal_key, columns)), named_table=named_table):
        line, delimiter = header
        title = f", under a title that ends before line {line}" if line > start[0][0] else ""
        return Table(f"CSV with {delimiter!r} between cells{title}", _table(path, line, delimiter))
    if named_table and start:
        raise ValueError(
            f"{path}, line {start[0][0]}: found no header with one of the columns {', '.join(columns)}. "
            "If it holds prompts under another name, pass --prompt-column. Remove any title that has several cells."
        )
    rows = ((f"{path}, line {number}", line.removesuffix("\n")) for number, line in text.lines(path) if line.strip())
    return Table("plain text, a row on each line", rows)


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and all(re.fullmatch(r"([\w.()#%-]+( [\w.()#%-]+){0,2})?", cell.strip()) for cell in cells)


def _find_header(
    path: Path, start: list[tuple[int, str]], columns: set[str], *, named_table: bool
) -> tuple[int, str] | None:
    """The header's line and delimiter. Unless the file's name says that it is a table, a line may be prose."""
    for index, (number, line) in enumerate(start):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            lines = (each.rstrip(f"{delimiter} \n") for _, each in start[: index + 1])
            *above, cells = (next(csv.reader([each], delimiter=delimiter, skipinitialspace=True)) for each in lines)
            # A line above that is as wide, or a row of names, is no title but a header, and this one a row under it.
            is_row = any(len(title) >= len(cells) or _are_names(title) for title in above)
            if is_row or not columns & set(map(normal_key, cells)):
                continue
            if named_table:
                return number, delimiter
            if _are_names(cells):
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
        named = sum(map(bool, names))
        raise ValueError(f"{where}: {len(cells)} cell(s) under {named} named column(s). Quote any {delimiter!r}.")
    if [cell.strip().lstrip("\ufeff").strip('"') for cell in cells] == names:  # as in files that were joined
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
        cause = f"loading its {culprit[1]} could run code" if culprit else "it is damaged, or no torch file"
        raise ValueError(f"{path} can't be loaded weights-only: {cause}") from None
    if not isinstance(dump, dict) or not isinstance(dump.get("samples"), list):
        raise ValueError(f"{path} is a torch file, but not one of slime's dumps: it has no list of samples")
    for number, sample in enumerate(dump["samples"], 1):
        yield f"{path}, sample {number}", tree_map_only(torch.Tensor, torch.Tensor.tolist, sample)
