"""Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, and print the KL on held-out prompts before and after.

    python examples/distill/run.py

It runs `megatron-kl train --config config.yaml` three times. With a learning rate of 0, `train` only samples and
measures, so the first and the last run give the KL on the student's own responses to prompts that it never trains on.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def train(output: Path, *flags: object) -> list[dict[str, float]]:
    """Each step's metrics."""
    command = ["-m", "megatron_kl", "train", "--config", HERE / "config.yaml", "--output", output, "--overwrite"]
    if status := subprocess.run([sys.executable, *map(str, [*command, *flags])], check=False).returncode:
        raise SystemExit(status)
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def held_out_kl(output: Path, steps: int, *flags: object) -> str:
    """The mean over all sampled tokens, and its standard error over the batches."""
    rows = train(output, "--prompts", HERE / "held_out.jsonl", "--steps", steps, "--lr", 0, "--no-export", *flags)
    kls = [row["kl/mean"] for row in rows]
    mean = statistics.fmean(kls, weights=[row["response_length"] for row in rows])
    return f"{mean:.3f} +- {statistics.stdev(kls) / len(kls) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], epilog="Other flags go to all three runs.")
    parser.add_argument("--output", type=Path, default=Path("runs/distill"))
    parser.add_argument("--steps", type=int, help="training steps, in place of config.yaml's")
    parser.add_argument("--held-out-steps", type=int, default=4, help="batches of held-out prompts; 4 cover them once")
    options, flags = parser.parse_known_args()
    if options.held_out_steps < 2:
        parser.error("a standard error needs --held-out-steps 2 or more")
    steps = [] if options.steps is None else ["--steps", options.steps]
    trained = options.output / "train"

    before = held_out_kl(options.output / "before", options.held_out_steps, *flags)
    train(trained, "--prompts", HERE / "prompts.jsonl", *steps, *flags)
    after = held_out_kl(options.output / "after", options.held_out_steps, *flags, "--model", trained / "hf")
    print(f"KL(student || teacher) on held-out prompts, in nats a token: {before} before, and {after} after.")
    print(f"The distilled student is in {trained / 'hf'}.")


if __name__ == "__main__":
    main()
