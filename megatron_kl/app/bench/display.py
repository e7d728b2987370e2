"""A benchmark's results as a Markdown table and as a plot."""

from pathlib import Path
from typing import Any

from megatron_kl._support import require
from megatron_kl.app.bench.contenders import OURS

Table = dict[str, Any]
_HEADINGS = (
    "Contender", "Entropy", "Median ms (10%-90%)", "Time / ours", "Extra MiB (x logits)", "Collectives", "Launches",
    "Of copy bandwidth", "Logprob error", "Gradient error",
)  # fmt: skip


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _time(milliseconds: float) -> str:
    return format(milliseconds, ".0f" if milliseconds >= 100 else ".3g")


def _describe(machine: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def as_text(table: Table, machine: dict[str, Any]) -> str:
    lines = [list(_HEADINGS), ["-"] * len(_HEADINGS)]
    for row in table["rows"]:
        peak = row["peak_bytes"]
        lines.append(
            [
                row["name"],
                "yes" if row["entropy"] else "no",
                f"{_time(row['median_ms'])} ({_time(row['p10_ms'])}-{_time(row['p90_ms'])})",
                f"{row['time_ratio']:.2f}",
                "-" if peak is None else f"{peak / 2**20:.0f} ({peak / table['logits_bytes']:.2f})",
                *(_cell(row[name], "d") for name in ("collectives", "launches")),
                _cell(row["bandwidth_share"], ".0%"),
                *(_cell(row[name], ".0e") for name in ("logprob_error", "grad_error")),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    grid = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    heading = [table["title"], f"{_describe(machine)}, copy bandwidth {table['copy_bandwidth'] / 1e9:.0f} GB/s", ""]
    return "\n".join([*heading, *grid, "", *(f"Skipped {name}: {why}" for name, why in table["skipped"].items()), ""])


def plot(tables: list[Table], machine: dict[str, Any], path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 4 * len(tables)), layout="constrained")
    for table, (times, memory) in zip(
        tables, figure.subplots(len(tables), 2, sharey="row", squeeze=False), strict=True
    ):
        rows = table["rows"][::-1]
        names = [row["name"] + (" (with entropy)" if row["entropy"] else "") for row in rows]
        colours = ["tab:blue" if name.startswith(OURS) else "0.65" for name in names]
        spread = [
            [row["median_ms"] - row["p10_ms"] for row in rows],
            [row["p90_ms"] - row["median_ms"] for row in rows],
        ]
        times.barh(names, [row["median_ms"] for row in rows], xerr=spread, color=colours)
        memory.barh(names, [(row["peak_bytes"] or 0) / 2**20 for row in rows], color=colours)
        times.set_title(table["title"], loc="left", fontsize=9)
        times.set_xlabel("ms")
        memory.set_xlabel("extra MiB")
    figure.suptitle(_describe(machine), fontsize=9)
    figure.savefig(path, dpi=90)
