"""A training run's metrics, and charts that overlay several runs."""

import base64
import dataclasses
import io
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl._support import require
from megatron_kl.app.run_folder import CONFIG, METRICS
from megatron_kl.data import text
from megatron_kl.data.records import Record, as_number


class _Chart(NamedTuple):
    title: str
    x: str
    y: str
    logarithmic: bool = False


_CHARTS = (
    _Chart("Reward", x="step", y="reward"),
    _Chart("KL, with its target dashed", x="step", y="kl/mean"),
    _Chart("Coefficient", x="step", y="kl/coef", logarithmic=True),
    _Chart("Entropy", x="step", y="entropy"),
    _Chart("Sampler mismatch", x="step", y="mismatch/mean_abs_diff", logarithmic=True),
    _Chart("Reference step", x="step", y="kl/ref_step"),
    _Chart("KL to step 0", x="step", y="kl/initial"),
    _Chart("Reward against KL", x="kl/mean", y="reward"),
)
_COLOURS = ("#1f77b4", "#d95f02", "#2ca02c", "#9467bd", "#d62728", "#8c564b", "#e377c2", "#7f7f7f", "#17becf")


@dataclasses.dataclass
class Run:
    name: str
    rows: list[dict[str, float | None]]
    target: float | None
    colour: str = ""

    def column(self, name: str) -> list[float]:
        return [math.nan if (value := row.get(name)) is None else value for row in self.rows]

    def late_mean(self, name: str) -> str:
        """Over the last tenth of the steps."""
        values = [value for value in self.column(name)[-max(1, len(self.rows) // 10) :] if not math.isnan(value)]
        return f"{sum(values) / len(values):.3g}" if values else "-"


def read_run(path: Path) -> Run:
    rows = []
    for number, line in text.lines(path):
        if not line.endswith("\n") and not line.rstrip().endswith("}"):
            warnings.warn(f"{path}, line {number}: left out, because the run is still writing it.", stacklevel=1)
        elif line.strip():
            record = Record(f"{path}, line {number}", text.parse_json(line, path, number))
            rows.append(
                {**{name: as_number(value) for name, value in record.fields.items()}, "step": record.number("step")}
            )
    target = None
    config = path.with_name(CONFIG)
    if config.is_file():
        from megatron_kl.app.options import TrainOptions
        from megatron_kl.flags import read_config

        target = read_config(config, TrainOptions).get("kl_target")
    return Run(str(path.parent if path.name == METRICS else path), rows, target)


def _draw(axis: Any, runs: list[Run], x: str, y: str) -> None:
    for run in runs:
        style = (
            {"linestyle": "", "marker": ".", "alpha": 0.5} if x != "step" or len(run.rows) == 1 else {"linewidth": 1.2}
        )
        axis.plot(
            run.column(x),
            run.column(y),
            color=run.colour,
            drawstyle="steps-post" if y == "kl/ref_step" else "default",
            **style,
        )
        if y == "kl/mean" and run.target is not None:
            axis.axhline(run.target, color=run.colour, linestyle="--", linewidth=1)
    axis.set(xlabel=x, ylabel=y)
    axis.grid(alpha=0.3)


def charts(runs: list[Run]) -> list[tuple[str, str]]:
    """(title, PNG in base64) for each quantity that some run has. The page holds the legend, as text."""
    for index, run in enumerate(runs):
        run.colour = _COLOURS[index % len(_COLOURS)]
    drawn = []
    for title, x, y, logarithmic in _CHARTS:
        values = [b for run in runs for a, b in zip(run.column(x), run.column(y), strict=True) if not math.isnan(a + b)]
        if values:
            figure = require("matplotlib.figure", "plot").Figure((4.6, 3), layout="constrained")
            buffer = io.BytesIO()
            axis = figure.subplots()
            _draw(axis, runs, x, y)
            axis.set_yscale("log" if logarithmic and min(values) > 0 else "linear")
            figure.savefig(buffer, format="png", dpi=140)
            drawn.append((title, base64.b64encode(buffer.getvalue()).decode()))
    return drawn
