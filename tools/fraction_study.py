"""Does a KL on a share of the sequences reach the same reward and KL as one on all of them?

    python tools/fraction_study.py builtin runs/fraction
    python tools/fraction_study.py smollm2 runs/fraction

It runs `train` for each setting, fraction and seed, and prints means over the last third of the steps, with their
standard errors over the seeds. "Whole KL" comes from evaluations, which score every sequence. A run that has finished
isn't repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS = (1, 2, 3)


class Study(NamedTuple):
    flags: dict[str, Any]
    settings: dict[str, dict[str, Any]]
    fractions: tuple[float, ...]


STUDIES = {
    "builtin": Study(
        flags={
            "config": EXAMPLES / "quickstart.yaml",
            "tp": 1,
            "pp": 1,
            "eval-prompts": "builtin",
            "eval-interval": 10,
        },
        settings={
            "a coefficient of 0.3": {"kl-target": "none"},
            "a coefficient of 3": {"kl-coef": 3, "kl-target": "none"},
            "a target of 0.3": {},
        },
        fractions=(1, 1 / 8, 1 / 64),
    ),
    "smollm2": Study(
        flags={"config": EXAMPLES / "smollm2" / "config.yaml", "steps": 30, "eval-interval": 5},
        settings={"a target of 0.2": {"kl-target": 0.2}},
        fractions=(1, 1 / 8),
    ),
}


def late_means(output: Path, flags: dict[str, Any]) -> dict[str, float]:
    finished = output.with_suffix(".finished")
    if not finished.exists():
        command = [sys.executable, "-m", "megatron_kl", "train", f"--output={output}", "--overwrite", "--no-export"]
        command += ["--save-interval=0", *(f"--{name}={value}" for name, value in flags.items())]
        subprocess.run(command, check=True)
        finished.touch()
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    late = steps[2 * len(steps) // 3 :]
    columns = {"Reward": "reward", "`kl/mean`": "kl/mean", "Whole KL": "eval/kl", "Coefficient": "kl/coef"}
    return {
        title: statistics.fmean(step[name] for step in late if step.get(name) is not None)
        for title, name in columns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    folder = options.output / options.study
    folder.mkdir(parents=True, exist_ok=True)
    study = STUDIES[options.study]
    lines = []
    for index, (name, setting) in enumerate(study.settings.items()):
        for fraction in study.fractions:
            one_in = round(1 / fraction)
            flags = {**study.flags, **setting, "kl-fraction": fraction}
            runs = [late_means(folder / f"{index}-{one_in}-{seed}", {**flags, "seed": seed}) for seed in SEEDS]
            columns = {title: [run[title] for run in runs] for title in runs[0]}
            cells = [
                f"{title} {statistics.fmean(values):.3g} ± {statistics.stdev(values) / len(values) ** 0.5:.2g}"
                for title, values in columns.items()
            ]
            lines.append(f"With {name}, one sequence in {one_in}: {', '.join(cells)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
