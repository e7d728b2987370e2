"""The same rows in each container that users save them in."""

import csv
import gzip
import json

import pytest

CONTAINERS = ["jsonl", "json", "json.gz", "csv", "parquet"]


def save(folder, rows, container="jsonl"):
    path = folder / f"rows.{container}"
    names = list(dict.fromkeys(name for row in rows for name in row))
    if container == "parquet":
        table = pytest.importorskip("pyarrow").table({name: [row.get(name) for row in rows] for name in names})
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    elif container == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, names)  # lists and quotes come out as pandas writes them
            writer.writeheader()
            writer.writerows(rows)
    elif container == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        content = json.dumps(rows, indent=1).encode()
        path.write_bytes(gzip.compress(content) if container.endswith(".gz") else content)
    return path
