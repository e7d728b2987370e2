"""`megatron-kl report`: training runs and score files as one self-contained HTML page."""

import argparse
from importlib import resources
from pathlib import Path

from megatron_kl._support import check_integer, require
from megatron_kl.app.files import written_whole
from megatron_kl.app.report import runs, sequences
from megatron_kl.app.run_folder import METRICS
from megatron_kl.data import text
from megatron_kl.data.records import Record


def _is_run(path: Path) -> bool:
    first = next(text.json_values(path), None)
    if first is None:
        raise ValueError(f"{path} is empty")
    if not ({"step", "policy_logprobs"} & (record := Record(*first)).fields.keys()):
        raise record.error("this is neither a run's metrics nor the output of `score`")
    return "policy_logprobs" not in record


def main(arguments: argparse.Namespace) -> None:
    jinja2 = require("jinja2", "plot")
    worst = check_integer("--worst", arguments.worst)
    output = Path(arguments.output)
    trainings = []
    scores = []
    for path in (path / METRICS if path.is_dir() else path for path in map(Path, arguments.runs)):
        if path.resolve() == output.resolve():
            raise ValueError(f"--output would replace the input {path}")
        if _is_run(path):
            trainings.append(runs.read_run(path))
        else:
            scores.append(sequences.read_scores(path, worst))
    template = jinja2.Template((resources.files(__name__) / "page.html").read_text("utf-8"), autoescape=True)
    with written_whole(output) as file:
        file.write(template.render(runs=trainings, charts=runs.charts(trainings) if trainings else [], scores=scores))
    print(f"Wrote {output}")
