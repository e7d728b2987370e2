"""Show training runs and score files as one self-contained HTML page."""

import argparse
import itertools
from pathlib import Path

from megatron_kl._support import check_integer, require
from megatron_kl.app import files
from megatron_kl.app.report import panels, settings
from megatron_kl.app.report.runs import HEADLINES, Run, read_run
from megatron_kl.app.report.scores import Scores, read_scores, read_tokens
from megatron_kl.app.report.wording import counted, number, percent
from megatron_kl.app.run_folder import METRICS
from megatron_kl.data import text
from megatron_kl.data.records import Record

_TITLE = b"<title>megatron-kl report</title>"
_COLOURS = ("#1f77b4", "#d95f02", "#2ca02c", "#9467bd", "#d62728", "#8c564b", "#e377c2", "#7f7f7f", "#17becf")


def _is_run(path: Path) -> bool:
    first = next(text.json_values(path), None)
    if first is None:
        raise ValueError(f"{path} is empty")
    record = Record(*first)
    if "policy_logprobs" in record:
        return False
    if "response_ids" in record:
        raise record.error("these are rollouts. Give their run's folder, or what `score` makes of them.")
    if "step" not in record or any(name.startswith("seconds/") for name in record.fields):
        raise record.error("this is neither a run's metrics nor the output of `score`")
    return True


def _is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _TITLE in file.read(1024)


def _page(runs: list[Run], scores: list[Scores]) -> str:
    jinja2 = require("jinja2", "plot")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, percent=percent, counted=counted, tokens=read_tokens)
    charts, constants = panels.charts_and_constants(runs)
    return templates.get_template("page.html").render(
        runs=runs,
        scores=scores,
        headlines=[headline for headline in HEADLINES if any(run.series(headline.metric) for run in runs)],
        charts=charts,
        constants=constants,
        other_metrics=panels.other_metrics(runs),
        describe=settings.describe,
        settings=settings.table([run.settings for run in runs]),
    )


def main(arguments: argparse.Namespace) -> None:
    worst = check_integer("--worst", arguments.worst)
    output = Path(arguments.output)
    paths = [path / METRICS if path.is_dir() else path for path in map(Path, arguments.runs)]
    run_paths = [path for path in paths if _is_run(path)]
    files.check_output(output, is_ours=_is_our_page, inputs=paths)
    runs = list(map(read_run, run_paths, itertools.cycle(_COLOURS)))
    scores = [read_scores(path, worst) for path in paths if path not in run_paths]
    page = _page(runs, scores)
    with files.written_whole(output) as file:
        file.write(page)
    print(f"Wrote {output}")
