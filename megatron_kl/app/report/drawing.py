"""Draw one chart. Titles and legends stay in the page, so that matplotlib never takes a user's text for a formula."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_kl._support import require
from megatron_kl.app.report.wording import number

_STYLES: dict[str, dict[str, Any]] = {
    "line": {"linewidth": 1.3},
    "steps": {"linewidth": 1.3, "drawstyle": "steps-post"},
    "marked": {"linewidth": 1.3, "marker": "o", "markersize": 4},
    "dots": {"linestyle": "", "marker": ".", "alpha": 0.5},
}
_WIDE_RANGE = 30  # below this ratio, a logarithmic axis has hardly a tick
_MANY_DECADES = 1000  # below this ratio, the powers of ten alone are too few ticks


class Curve(NamedTuple):
    points: list[tuple[float, float]]
    colour: str
    style: str
    target: float | None = None


def _plot(axis: Any, curve: Curve) -> None:
    x, y = np.reshape(curve.points, (-1, 2)).T
    axis.plot(x, y, color=curve.colour, **_STYLES[curve.style])
    # A line doesn't show a value between two gaps.
    gaps = np.pad(np.isnan(y), 1, constant_values=True)
    alone = gaps[:-2] & gaps[2:]
    axis.plot(x[alone], y[alone], color=curve.colour, linestyle="", marker=".")
    if curve.target is not None:
        axis.axhline(curve.target, color=curve.colour, linestyle="--", linewidth=1)


def draw(curves: Sequence[Curve], *, across: str | None, logarithmic: bool, share: bool) -> str:
    """Return a PNG in base64. `across` labels an x axis that isn't the step."""
    ticker = require("matplotlib.ticker", "plot")
    figure = require("matplotlib.figure", "plot").Figure((3.9, 2.3), layout="constrained")
    axis = figure.subplots()
    for curve in curves:
        _plot(axis, curve)
    values = [y for curve in curves for _, y in curve.points]
    if logarithmic and np.nanmax(values) > _WIDE_RANGE * np.nanmin(values) > 0:
        axis.set_yscale("log")
        if np.nanmax(values) < _MANY_DECADES * np.nanmin(values):
            axis.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axis.yaxis.set_major_formatter(lambda value, _: number(value))
        axis.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif share:
        axis.yaxis.set_major_formatter(ticker.PercentFormatter(xmax=1))
    else:
        axis.yaxis.set_major_formatter(lambda value, _: f"{round(value, 15):zg}")
    if across is None:
        axis.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    else:
        axis.locator_params("x", nbins=5)
    axis.set_xlabel(across or "step", fontsize=9)
    axis.tick_params(labelsize=9, color="#999")
    axis.spines[["top", "right"]].set_visible(False)
    axis.spines[["left", "bottom"]].set_color("#999")
    axis.grid(alpha=0.3)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return base64.b64encode(buffer.getvalue()).decode()
