"""Decide which metrics get a chart, and what each means. One that never moves gets a sentence instead."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatron_kl.app.report.drawing import Curve, draw
from megatron_kl.app.report.runs import Run
from megatron_kl.app.report.wording import number, percent

KL_ROUNDING = 1e-6  # a KL is a difference of fp32 logprobs
_RELATIVE_ROUNDING = 1e-5
_MISMATCH = "mismatch/mean_abs_diff"
_HALF_PRECISION_MISMATCH = 0.05


@dataclasses.dataclass(frozen=True)
class Panel:
    """Values that all lie within `rounding` of 0 are noise. `against` is a metric for the x axis, in place of steps."""

    title: str
    metric: str
    meaning: str
    rounding: float = 1e-12
    logarithmic: bool = False
    share: bool = False
    against: "Panel | None" = None


class Chart(NamedTuple):
    panel: Panel
    png: str


class Constant(NamedTuple):
    """`runs` has the runs that each description fits."""

    panel: Panel
    runs: dict[str, list[Run]]


_KL = Panel(
    "KL", "kl/mean", "The drift from the reference, in nats. A dashed line is the target.", rounding=KL_ROUNDING
)
_PANELS = (
    Panel("Reward", "reward", "The mean over each step's responses."),
    Panel("Held-out reward", "eval/reward", "The mean on prompts that are never trained on."),
    Panel("Cross-entropy", "cross_entropy", "The mean over the assistant's tokens, in nats."),
    Panel("Held-out cross-entropy", "eval/cross_entropy", "The mean on chats that are never trained on."),
    _KL,
    Panel("Held-out KL", "eval/kl", "The drift on responses to the held-out prompts.", rounding=KL_ROUNDING),
    Panel("Coefficient", "kl/coef", "The KL term's weight, which a controller moves.", logarithmic=True),
    Panel("Reward against KL", "reward", "What the drift has bought. Each dot is a step.", against=_KL),
    Panel("KL to step 0", "kl/initial", "The whole drift, wherever the reference has moved.", rounding=KL_ROUNDING),
    Panel("Reference step", "kl/ref_step", "The step whose policy is the reference."),
    Panel("Response length", "response_length", "The mean, in tokens."),
    Panel("Cut off", "truncated", "Responses that hit the length limit.", share=True),
    Panel("Held-out length", "eval/response_length", "The mean, in tokens."),
    Panel("Held-out cut off", "eval/truncated", "Held-out responses that hit the length limit.", share=True),
    Panel("Entropy", "entropy", "In nats per token. Near 0, the policy has stopped exploring."),
    Panel("Spread of rewards", "reward_std", "Their standard deviation within a step."),
    Panel("Groups with no signal", "no_signal", "Their rewards are all equal, so they teach nothing.", share=True),
    Panel("Gradient norm", "grad_norm", "Before clipping.", rounding=1e-6, logarithmic=True),
    Panel("Learning rate", "lr", "After warm-up and decay."),
    Panel("Clipped tokens", "clipped", "Tokens whose gradient PPO's clip took away.", share=True),
    Panel("Sampler mismatch", _MISMATCH, "How far its logprobs are from training's.", rounding=1e-4, logarithmic=True),
    Panel("Skipped updates", "skipped", "Updates whose gradient wasn't finite."),
    Panel("Loss scale", "loss_scale", "In fp16, it falls when a gradient overflows.", logarithmic=True),
)


def _metrics(runs: Sequence[Run]) -> list[str]:
    names = (name for run in runs for row in run.rows for name in row)
    return sorted({name.replace("eval/initial/", "eval/", 1) for name in names} - {"step"})


def _panels(runs: Sequence[Run]) -> list[Panel]:
    """Return the fixed ones, and one for each entry of a reward's dictionary."""
    panels = list(_PANELS)
    for metric in _metrics(runs):
        prefix, _, name = metric.partition("reward/")
        if name and prefix in ("", "eval/"):
            title = f"Held-out reward's {name}" if prefix else f"Reward's {name}"
            panels.append(Panel(title, metric, "The mean of this entry of the reward's dictionary."))
    return panels


def _may_sample_in_half_precision(run: Run) -> bool:
    """Its sampler is then the trained model, rounded in another order. Without --dtype, a GPU takes bf16."""
    return bool(run.settings.get("prompts")) and run.settings.get("dtype") != "fp32"


def _as_constant(panel: Panel, run: Run) -> str | None:
    """Describe the metric in words, if the run's values are one number or rounding noise. There must be some."""
    values = run.series(panel.metric).values()
    written: Callable[[float], str] = percent if panel.share else number
    largest = max(map(abs, values))
    if 0 < largest <= panel.rounding:
        return f"at most {number(largest)}, which is only rounding"
    if panel.metric == _MISMATCH and 0 < largest <= _HALF_PRECISION_MISMATCH and _may_sample_in_half_precision(run):
        return f"at most {number(largest)}, which is within the rounding of half precision"
    if len(values) == 1:
        return f"{written(max(values))}, measured once"
    if max(values) - min(values) <= _RELATIVE_ROUNDING * largest:
        return f"{written(max(values))} throughout"
    return None


def _moves(panel: Panel, run: Run) -> bool:
    return bool(run.series(panel.metric)) and _as_constant(panel, run) is None


def _curve(panel: Panel, run: Run) -> Curve:
    series = run.series(panel.metric)
    if panel.against is not None:
        across = run.series(panel.against.metric)
        return Curve([(across[step], series[step]) for step in series if step in across], run.colour, "dots")
    if panel.metric.startswith("eval/") or len(series) == 1:
        return Curve(list(series.items()), run.colour, "marked")
    # A step that has no value leaves a gap.
    points = [(row["step"], series.get(row["step"], float("nan"))) for row in run.rows]
    style = "steps" if panel.metric == "kl/ref_step" else "line"
    return Curve(points, run.colour, style, target=run.settings.get("kl_target") if panel is _KL else None)


def _constant(panel: Panel, runs: Sequence[Run]) -> Constant:
    described: dict[str, list[Run]] = {}
    for run in runs:
        described.setdefault(str(_as_constant(panel, run)), []).append(run)
    return Constant(panel, described)


def charts_and_constants(runs: Sequence[Run]) -> tuple[list[Chart], list[Constant]]:
    """A panel is drawn, with all the runs, if it moves in one of them."""
    charts = []
    constants = []
    for panel in _panels(runs):
        measured = [run for run in runs if run.series(panel.metric)]
        if any(_moves(panel, run) and _moves(panel.against or panel, run) for run in measured):
            png = draw(
                [_curve(panel, run) for run in measured],
                across=panel.against.title if panel.against else None,
                logarithmic=panel.logarithmic,
                share=panel.share,
            )
            charts.append(Chart(panel, png))
        elif measured and panel.against is None:
            constants.append(_constant(panel, measured))
    return charts, constants


def other_metrics(runs: Sequence[Run]) -> list[str]:
    shown = {panel.metric for panel in _panels(runs)}
    return [metric for metric in _metrics(runs) if metric not in shown]
