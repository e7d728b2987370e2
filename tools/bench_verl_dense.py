"""Compare the exact KL with k3 in verl's real workers, on one rank of the CPU: the actor's time and peak memory.

    python tools/bench_verl_dense.py [--dtype bf16] [--rounds 5]

It needs verl. Times are the process's CPU time, and the two estimators take turns.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from megatron_kl._support import patched
from megatron_kl.app.bench import meters
from tests.hosts import by_sample
from tests.support.models import TinyModels
from tests.support.ranks import on_ranks

ESTIMATORS = ("k3", "full")
SAMPLES = 4  # in one optimizer step, of two micro-batches
PROMPT = 16


class Shape(NamedTuple):
    sizes: dict[str, int]
    response: int


# Qwen2.5-7B with each width divided by 14, which keeps the head at a twelfth of the layers' weights.
FOR_TIME = Shape(
    {"num_hidden_layers": 28, "hidden_size": 256, "intermediate_size": 1352, "vocab_size": 10880}
    | {"num_attention_heads": 8, "num_key_value_heads": 1},
    response=240,
)
# The logits dominate here, so that any tensor of their size shows.
FOR_MEMORY = Shape({"num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 49152}, response=1008)


def _turns(models, shape, dtype):
    """Return, for each estimator, a function that runs a rollout batch and measures its update with a given meter."""
    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.sample_job import SampleJob

    torch.set_num_threads(1)
    draw = random.Random(0)
    tokens = [draw.choices(range(shape.sizes["vocab_size"]), k=PROMPT + shape.response) for _ in range(SAMPLES)]
    about = {"loss_mask": [1] * shape.response, "reward": 1.0}
    rows = [{"prompt_ids": each[:PROMPT], "response_ids": each[PROMPT:], **about} for each in tokens]

    def start(estimator):
        job = SampleJob(models, f"kl_estimator={estimator}", step_size=SAMPLES, precision=dtype)
        hooks = adapter.ADAPTER.hooks

        def turn(meter):
            with patched(adapter.ADAPTER, hooks=hooks):
                columns = {}
                scoring = _cpu_seconds(lambda: columns.update(job.score(rows)))
                return meter(lambda: job.update(rows, columns)), scoring

        turn(_cpu_seconds)  # the first allocates the optimizer's state
        return turn

    return {estimator: start(estimator) for estimator in ESTIMATORS}


def _cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def _measure(models, shape, dtype, meter, rounds):
    turns = _turns(models, shape, dtype)
    return [{estimator: turn(meter) for estimator, turn in turns.items()} for _ in range(rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def measure(shape, meter, rounds):
        with tempfile.TemporaryDirectory() as folder:
            tiny = TinyModels(Path(folder))
            policy, reference = (tiny(drift=drift, **shape.sizes) for drift in (0.0, 0.002))
            models = by_sample.Models(policy, reference, math=reference, code=reference)
            return on_ranks(1, _measure, models, shape, args.dtype, meter, rounds, timeout=3000)[0]

    times = measure(FOR_TIME, _cpu_seconds, args.rounds)
    peaks = measure(FOR_MEMORY, meters.peak_bytes, 3)
    print("| Estimator | The update, s | The two scoring passes, s | The update's peak, MiB |\n|---|---|---|---|")
    for name in ESTIMATORS:
        update, scoring = (statistics.median(each[name][part] for each in times) for part in (0, 1))
        peak = statistics.median(each[name][0] for each in peaks)
        print(f"| {name} | {update:.2f} | {scoring:.2f} | {peak / 2**20:.0f} |")
    ratios = sorted(each["full"][0] / each["k3"][0] for each in times)
    print(f"full / k3 in the update: {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}")
    logits = 2 * FOR_MEMORY.response * FOR_MEMORY.sizes["vocab_size"] * (4 if args.dtype == "fp32" else 2)
    print(f"A micro-batch's logits take {logits / 2**20:.0f} MiB in {args.dtype}.")


if __name__ == "__main__":
    main()
