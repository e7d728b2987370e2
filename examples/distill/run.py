"""Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, and print the KL on held-out prompts before and after.

    python examples/distill/run.py

It runs `megatron-kl train --config config.yaml` once. With --eval-prompts, `train` measures the KL on the student's
own responses to prompts that it never trains on, before the first step and after the last.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], epilog="Other flags go to train.")
    parser.add_argument("--output", type=Path, default=Path("runs/distill/train"))
    options, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "megatron_kl", "train", "--config", HERE / "config.yaml"]
    command += ["--prompts", HERE / "prompts.jsonl", "--eval-prompts", HERE / "held_out.jsonl"]
    command += ["--output", options.output, "--overwrite", *flags]
    if status := subprocess.run(command, check=False).returncode:
        raise SystemExit(status)

    steps = [json.loads(line) for line in (options.output / "metrics.jsonl").read_text().splitlines()]
    before = steps[0]["eval/initial/kl"]
    after = steps[-1]["eval/kl"]
    print(f"KL(student || teacher) on held-out prompts, in nats a token: {before:.3f} before, and {after:.3f} after.")
    print(f"The distilled student is in {options.output / 'hf'}.")


if __name__ == "__main__":
    main()
