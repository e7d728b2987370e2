"""Read Parquet's rows as the values that were written to it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.data import text


class _Struct(dict[str, Any]):
    """Parquet gives each object of a column the keys of all the others, with null for those that it lacked."""


def without_filled_keys(value: Any) -> Any:
    """Return `value` without the nulls that Parquet filled in. A null from any other container stays."""
    if isinstance(value, list):
        return [without_filled_keys(item) for item in value]
    if isinstance(value, dict):
        filled = isinstance(value, _Struct)
        return {key: without_filled_keys(item) for key, item in value.items() if not (filled and item is None)}
    return value


def _restored(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)  # as the datasets library stores values of mixed types
    if isinstance(value, dict) and kind.num_fields:
        return _Struct({field.name: _restored(value[field.name], field.type) for field in kind})
    if isinstance(value, list) and hasattr(kind, "key_type"):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner = kind.value_type
        if inner.num_fields or hasattr(inner, "extension_name"):
            return [_restored(item, inner) for item in value]
    return value


def rows(path: Path) -> Iterator[tuple[str, Any]]:
    pyarrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    try:
        with text.open_bytes(path) as file:
            table = parquet.ParquetFile(file)
            kinds = {field.name: field.type for field in table.schema_arrow}
            stored = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(stored, 1):
                yield f"{path}, row {number}", {name: _restored(value, kinds[name]) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} is a damaged Parquet file: {error}") from None
