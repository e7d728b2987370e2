"""Read what a training run's folder holds."""

import dataclasses
import statistics
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_kl.app.options import TrainOptions
from megatron_kl.app.report.samples import EarlyAndLate, Pair, read_sample
from megatron_kl.app.report.wording import number, percent
from megatron_kl.app.run_folder import METRICS, ROLLOUTS, TIMINGS, config_file
from megatron_kl.app.run_folder.logs import has_a_step
from megatron_kl.data import text
from megatron_kl.data.records import Record, as_number, normal_key
from megatron_kl.flags import read_config

Series = dict[float, float]  # the value after so many steps
Row = dict[str, float]


class Headline(NamedTuple):
    title: str
    metric: str
    written: Callable[[float], str] = number


HEADLINES = (
    Headline("Reward", "reward"),
    Headline("Held-out reward", "eval/reward"),
    Headline("Cross-entropy", "cross_entropy"),
    Headline("Held-out cross-entropy", "eval/cross_entropy"),
    Headline("KL", "kl/mean"),
    Headline("Coefficient", "kl/coef"),
    Headline("Entropy", "entropy"),
    Headline("Length", "response_length"),
    Headline("Cut off", "truncated", percent),
)


class Phase(NamedTuple):
    name: str
    seconds: float
    tokens_per_second: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """`rows` are the lines of the metrics, without their nulls. `settings` is empty where the folder has none."""

    name: str
    colour: str
    rows: list[Row]
    settings: dict[str, Any]
    phases: list[Phase]
    samples: list[Pair]

    def series(self, metric: str) -> Series:
        """A step's own metrics come from the weights before its update, and its evaluation from those after."""
        if not metric.startswith("eval/"):
            return {row["step"]: row[metric] for row in self.rows if metric in row}
        initial = metric.replace("eval/", "eval/initial/", 1)
        before = {row["step"]: row[initial] for row in self.rows if initial in row}
        return before | {row["step"] + 1: row[metric] for row in self.rows if metric in row}

    def change(self, headline: Headline) -> str:
        """Compare the first tenth's mean with the last tenth's, or the first evaluation with the last."""
        values = list(self.series(headline.metric).values())
        if not values:
            return "-"
        count = 1 if headline.metric.startswith("eval/") else max(1, len(values) // 10)
        start = headline.written(statistics.mean(values[:count]))
        end = headline.written(statistics.mean(values[-count:]))
        return start if start == end else f"{start} \N{RIGHTWARDS ARROW} {end}"


def _records(path: Path) -> Iterator[Record]:
    for line_number, line in text.lines(path):
        if not line.strip():
            continue
        where = f"{path}, line {line_number}"
        try:
            row = text.parse_json(line, path, line_number)
        except ValueError:
            if line.endswith("\n"):
                raise
            warnings.warn(f"{where}: left out, because the run is still writing it.", stacklevel=1)
        else:
            yield Record(where, row)


def _rows(path: Path) -> list[Row]:
    rows = []
    for record in _records(path):
        # A reward's entries keep the spelling that their author gave them.
        named = {key if "reward/" in key else normal_key(key): value for key, value in record.raw.items()}
        numbers = {name: parsed for name, value in named.items() if (parsed := as_number(value)) is not None}
        rows.append({**numbers, "step": record.number("step")})
    return rows


def _phases(rows: list[Row]) -> list[Phase]:
    """Return the totals over the run. A rate is that of all the phase's tokens over all its time."""
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith("seconds/"))
    phases = []
    # A step's parts stand above its total, and evaluation, which is none of them, below.
    for key in sorted(keys, key=lambda key: (key == "seconds/eval", key == "seconds/step")):
        name = key.removeprefix("seconds/")
        timed = [row for row in rows if key in row]
        seconds = sum(row[key] for row in timed)
        tokens = sum(row[key] * row.get(f"tokens_per_second/{name}", 0) for row in timed)
        if seconds > 0:
            phases.append(Phase(name, seconds, tokens / seconds or None))
    return phases


def _samples(path: Path) -> list[Pair]:
    chosen = EarlyAndLate()
    for record in _records(path):
        chosen.add(read_sample(record))
    return chosen.pairs()


def read_run(path: Path, colour: str) -> Run:
    """`path` is the file of metrics. The folder's other files are each optional."""
    folder = path.parent
    config = config_file(folder)
    settings = read_config(config, TrainOptions) if config.is_file() else {}
    in_folder = path.name == METRICS

    def holds(name: str) -> bool:
        """A file of that name may also be the user's, such as the rollouts that the run trained on."""
        return in_folder and (folder / name).is_file() and has_a_step(folder / name)

    return Run(
        name=str(folder if in_folder else path),
        colour=colour,
        rows=_rows(path),
        settings=settings,
        phases=_phases(_rows(folder / TIMINGS)) if holds(TIMINGS) else [],
        samples=_samples(folder / ROLLOUTS) if holds(ROLLOUTS) else [],
    )
