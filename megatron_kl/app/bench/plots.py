"""Draw a benchmark's results as a picture: bars for single sizes, and lines for a sweep."""

import dataclasses
import itertools
import textwrap
from collections import defaultdict
from typing import Any

from megatron_kl._support import require
from megatron_kl.app.bench.display import Row, Table
from megatron_kl.app.bench.problem import Case
from megatron_kl.app.options import BENCH_SIZES

_MIB = 2**20
_OUR_COLOURS = ("tab:blue", "navy", "tab:cyan", "slateblue", "teal", "lightsteelblue")
_PEER_COLOURS = ("tab:orange", "tab:green", "gold", "tab:purple", "tab:brown", "tab:pink", "tab:gray", "tab:olive")
_PEER_MARKERS = "s^vD<>P"
_WRONG_COLOUR = "red"


def draw(tables: list[Table], caption: str) -> Any:
    """Return a matplotlib figure. A sweep is drawn against the size that has the most values."""
    counts = {name: len({table[name] for table in tables}) for name in BENCH_SIZES}
    swept = max(BENCH_SIZES, key=counts.__getitem__)
    figure = require("matplotlib.figure", "plot").Figure(layout="constrained")
    if counts[swept] == 1:
        _draw_bars(figure, tables)
    else:
        _draw_sweeps(figure, tables, swept)
    figure.suptitle(textwrap.fill(caption, width=140), fontsize=9)
    return figure


def _label(row: Row) -> str:
    if row["entropy"] and "entropy" not in row["name"]:
        return f"{row['name']} (with entropy)"
    return row["name"]


def _is_ours(row: Row) -> bool:
    return row["backend"] is not None


def _is_wrong(row: Row) -> bool:
    return row.get("correct") is False


def _marked(label: str, *, is_wrong: bool) -> str:
    return f"WRONG: {label}" if is_wrong else label


def _draw_bars(figure: Any, tables: list[Table]) -> None:
    figure.set_size_inches(11, 4 * len(tables))
    panels = figure.subplots(nrows=len(tables), ncols=2, sharey="row", squeeze=False)
    for table, (times, memory) in zip(tables, panels, strict=True):
        rows = table["rows"][::-1]
        places = range(len(rows))
        colours = [_WRONG_COLOUR if _is_wrong(row) else "tab:blue" if _is_ours(row) else "0.65" for row in rows]
        below = [row["median_ms"] - row["p10_ms"] for row in rows]
        above = [row["p90_ms"] - row["median_ms"] for row in rows]
        times.barh(places, [row["median_ms"] for row in rows], xerr=[below, above], color=colours)
        labels = [_marked(_label(row), is_wrong=_is_wrong(row)) for row in rows]
        times.set_yticks(places, labels=labels, parse_math=False)
        times.set_title(table["title"], loc="left", fontsize=9)
        times.set_xlabel("ms")
        memory.barh(places, [(row["peak_bytes"] or 0) / _MIB for row in rows], color=colours)
        memory.set_xlabel("extra MiB")


def _draw_sweeps(figure: Any, tables: list[Table], swept: str) -> None:
    """Draw a strip of panels for each combination of the other settings."""
    sweeps = defaultdict(list)
    for table in tables:
        case = Case(**{field.name: table[field.name] for field in dataclasses.fields(Case)})
        sweeps[case.title(without=swept)].append(table)
    styles = _styles(tables)
    figure.set_size_inches(15, 0.5 + 4 * len(sweeps))
    strips = figure.subfigures(nrows=len(sweeps), squeeze=False)[:, 0]
    for strip, (title, sweep) in zip(strips, sweeps.items(), strict=True):
        strip.suptitle(title, fontsize=10)
        _draw_sweep(strip, sorted(sweep, key=lambda table: table[swept]), swept, styles)


def _styles(tables: list[Table]) -> dict[str, dict[str, Any]]:
    """A contender looks the same in every panel. Ours are blue and thick, and those without entropy are dashed."""
    our_colours = itertools.cycle(_OUR_COLOURS)
    peer_looks = zip(itertools.cycle(_PEER_COLOURS), itertools.cycle(_PEER_MARKERS))
    by_name: dict[str, dict[str, Any]] = {}
    styles = {}
    for row in itertools.chain.from_iterable(table["rows"] for table in tables):
        name = row["name"]
        if name not in by_name and _is_ours(row):
            by_name[name] = {"color": next(our_colours), "marker": "o", "linewidth": 2.5}
        elif name not in by_name:
            colour, marker = next(peer_looks)
            by_name[name] = {"color": colour, "marker": marker, "linewidth": 1.2}
        styles[_label(row)] = {**by_name[name], "linestyle": "-" if row["entropy"] else "--"}
    return styles


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Panel:
    field: str
    label: str
    unit: float = 1.0
    scale: str = "linear"


_TIME = _Panel(field="median_ms", label="median ms", scale="log")
_SHARE = _Panel(field="bandwidth_share", label="% of copy bandwidth", unit=0.01)
_MEMORY = _Panel(field="peak_bytes", label="extra MiB", unit=_MIB)


def _draw_sweep(strip: Any, tables: list[Table], swept: str, styles: dict[str, dict[str, Any]]) -> None:
    panels = [_TIME, _SHARE, _MEMORY] if tables[0]["op"] == "logits" else [_TIME, _MEMORY]
    sizes = [table[swept] for table in tables]
    all_axes = strip.subplots(ncols=len(panels))
    wrong = {(_label(row), table[swept]) for table in tables for row in table["rows"] if _is_wrong(row)}
    handles = {}
    for panel, axes in zip(panels, all_axes, strict=True):
        for label, points in _lines(tables, swept, panel).items():
            (handles[label],) = axes.plot(list(points), list(points.values()), markersize=4, **styles[label])
            if crossed := {size: value for size, value in points.items() if (label, size) in wrong}:
                axes.scatter(list(crossed), list(crossed.values()), s=80, marker="x", color=_WRONG_COLOUR, zorder=3)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, labels=[str(size) for size in sizes])
        axes.set(xlabel=swept, ylabel=panel.label, yscale=panel.scale)
        axes.grid(alpha=0.3)
    # The labels come afterwards, because a legend may leave out those that begin with an underscore.
    placing = {"loc": "upper left", "bbox_to_anchor": (1.02, 1)}
    legend = all_axes[-1].legend(handles.values(), ["?"] * len(handles), fontsize=8, handlelength=3.5, **placing)
    for text, label in zip(legend.get_texts(), handles, strict=True):
        text.set(text=_marked(label, is_wrong=any((label, size) in wrong for size in sizes)), parse_math=False)


def _lines(tables: list[Table], swept: str, panel: _Panel) -> dict[str, dict[int, float]]:
    """Return each contender's values by size. One that failed at a size, say for lack of memory, has no point there."""
    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for table in tables:
        for row in table["rows"]:
            if row[panel.field] is not None:
                lines[_label(row)][table[swept]] = row[panel.field] / panel.unit
    return lines
