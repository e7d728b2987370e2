"""How time and memory grow with the input.

python tools/bench_scaling.py head        score_hidden(recompute=True) at T and 10 T
python tools/bench_scaling.py dispatch    100,000 items over 64 ranks
python tools/bench_scaling.py score       `megatron-kl score` on 2,000 and 20,000 rollouts of 128 tokens
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def head() -> None:
    import torch

    from megatron_kl import score_hidden
    from megatron_kl.app.bench.meters import peak_bytes

    device, first = ("cuda", 2048) if torch.cuda.is_available() else ("cpu", 256)
    weight = torch.randn(49152, 576, device=device, requires_grad=True)
    extra = []
    for tokens in (first, first, 10 * first):  # the first warms up
        hidden = torch.randn(tokens, 576, device=device, requires_grad=True)
        labels = torch.arange(tokens, device=device)

        def work(hidden=hidden, labels=labels):
            torch.autograd.grad(score_hidden(hidden, weight, labels, recompute=True).logprobs.sum(), [hidden, weight])

        extra.append((peak_bytes(work) - hidden.nbytes - weight.nbytes) / 2**20)
    print(f"Beyond inputs and gradients: {extra[1]:.0f} MiB at T={first}, {extra[2]:.0f} MiB at 10 T")


def dispatch() -> None:
    from megatron_kl.rl.dispatch import dispatch

    rng = random.Random(0)
    lengths = [min(32768, 1 + int(rng.lognormvariate(7, 1))) for _ in range(100_000)]
    for items in (lengths[:4096], lengths):
        for limit in ({"micro_batch_size": 4}, {"max_tokens": 32768}):
            start = time.perf_counter()
            plan = dispatch(items, dp_size=64, **limit)
            seconds = time.perf_counter() - start
            busiest = max(sum(items[i] for i in plan.indices(r)) for r in range(64))
            print(f"{len(items)} items, {limit}: {seconds:.2f} s, busiest / mean {busiest * 64 / sum(items):.4f}")


def score() -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        for count in (2000, 20000):
            rows = (
                {"prompt_ids": rng.choices(range(16), k=32), "response_ids": rng.choices(range(16), k=96)}
                for _ in range(count)
            )
            (path := Path(name) / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            command = [
                sys.executable,
                "-m",
                "megatron_kl",
                "score",
                "--model=builtin",
                "--ref-model=builtin",
                "--micro-batch-size=32",
            ]
            start = time.perf_counter()
            process = subprocess.Popen(
                [*command, "--rollouts", path, "--output", path.with_stem("out")], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            print(f"{count} rollouts: {time.perf_counter() - start:.0f} s, peak {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    studies = {"head": head, "dispatch": dispatch, "score": score}
    sys.exit(studies[sys.argv[1]]() if sys.argv[1:] and sys.argv[1] in studies else __doc__)
