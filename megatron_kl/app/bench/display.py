"""Format a benchmark's results as a Markdown table."""

from typing import Any

Table = dict[str, Any]
Row = dict[str, Any]


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _time(milliseconds: float) -> str:
    return format(milliseconds, ".0f" if milliseconds >= 100 else ".3g")


def _memory(peak_bytes: int | None, logits_bytes: int) -> str:
    if peak_bytes is None:
        return "-"
    return f"{peak_bytes / 2**20:.0f} ({peak_bytes / logits_bytes:.2f})"


def _times(row: Row) -> str:
    return f"{_time(row['median_ms'])} ({_time(row['p10_ms'])}-{_time(row['p90_ms'])})"


def _step_cells(row: Row) -> dict[str, str]:
    return {
        "Step": row["name"],
        "Median ms (10%-90%)": _times(row),
        "Time / without a KL": _cell(row["time_ratio"], ".3f"),
        "Extra MiB": _cell(row["peak_bytes"] and row["peak_bytes"] / 2**20, ".0f"),
        "Last kl/mean": _cell(row["kl_mean"], ".1e"),
    }


def _cells(table: Table, row: Row) -> dict[str, str]:
    cells = {
        "Contender": row["name"].replace("|", r"\|"),
        "Correct": {True: "yes", False: "WRONG", None: "-"}[row["correct"]],
        "Entropy": "yes" if row["entropy"] else "no",
        "Median ms (10%-90%)": _times(row),
        "Time / ours": _cell(row["time_ratio"], ".2f"),
        "Extra MiB (x logits)": _memory(row["peak_bytes"], table["logits_bytes"]),
        "Collectives": _cell(row["collectives"], "d"),
        "Launches": _cell(row["launches"], "d"),
        "Of copy bandwidth": _cell(row["bandwidth_share"], ".0%"),
        "Logprob error": _cell(row["logprob_error"], ".0e"),
        "Entropy error": _cell(row["entropy_error"], ".0e"),
        "KL error": _cell(row["kl_error"], ".0e"),
        "Gradient error": _cell(row["grad_error"], ".0e"),
    }
    if any(other["top_error"] is not None for other in table["rows"]):
        cells["Top-k error"] = _cell(row["top_error"], ".0e")
    return cells


def _grid(rows: list[dict[str, str]]) -> list[str]:
    headings = list(rows[0])
    lines = [headings, ["-"] * len(headings), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]


def caption(machine: dict[str, Any], backends: dict[str, str]) -> str:
    """Return what all of a run's tables share."""
    parts = [f"{name} {value}" for name, value in machine.items()]
    for asked, ran in backends.items():
        parts.append(f"backend {ran}" if asked == ran else f"backend {asked} ({ran})")
    return ", ".join(parts)


def as_text(table: Table, caption: str) -> str:
    copy = f"copy bandwidth {table['copy_bandwidth'] / 1e9:.0f} GB/s"
    in_place = f"in place {table['inplace_bandwidth'] / 1e9:.0f} GB/s"
    skipped = [f"Skipped {name}: {why}" for name, why in table["skipped"].items()]
    wrong = [f"WRONG {row['name']}: {'; '.join(row['faults'])}" for row in table["rows"] if row["faults"]]
    heading = [table["title"], f"{caption}, {copy}, {in_place}"]
    grid = _grid([_cells(table, row) for row in table["rows"]])
    return "\n".join([*heading, "", *grid, "", *wrong, *table["notes"], *skipped, ""])


def step_as_text(table: Table, caption: str) -> str:
    return "\n".join([table["title"], caption, "", *_grid([_step_cells(row) for row in table["rows"]]), ""])
