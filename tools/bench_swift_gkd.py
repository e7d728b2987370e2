"""Compare a step of ms-swift's GKD with and without megatron-kl, at Qwen's vocabulary of 151936: memory and time.

    MS_SWIFT_PATH=FOLDER python tools/bench_swift_gkd.py [--dtype bf16] [--tokens 512] [--micro-batches 4]

It runs the real trainer on one rank of the CPU, over the stand-ins for Transformer Engine's kernels. The layers are so
small that the logits are nearly all of the memory. A step includes the teacher's pass. Times are the process's CPU
time, and the two take turns.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from megatron_kl._support import patched
from megatron_kl.app.bench import meters
from tests.hosts.ms_swift import jobs, server
from tests.support.models import write_jsonl

VOCAB = 151936
PROMPT = 8  # characters, to which the template adds 19 tokens
DTYPES = {"fp32": "", "bf16": "--torch_dtype bfloat16 --bf16 true"}


def _measured(work):
    """Return the CPU's seconds and the rise of the resident set, which holds the simulated device too."""
    start = time.process_time()
    with patched(torch.cuda, is_available=lambda: False):
        peak = meters.peak_bytes(work)
    return time.process_time() - start, peak


def _take_turns(command, output, rounds):
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from megatron_kl.hosts.ms_swift import ADAPTER

    torch.set_num_threads(1)
    results = []

    def train(trainer, *datasets):
        data, _ = trainer.setup_training(*datasets)

        def step(hooks):
            with patched(ADAPTER, hooks=hooks), patched(torch.cuda, is_available=lambda: True):
                trainer.train_step(data)

        turns = {"stock": lambda: step(None), "megatron-kl": lambda hooks=ADAPTER.hooks: step(hooks)}
        turns["megatron-kl"]()  # the first step allocates the optimizer's state
        results.extend({name: _measured(turn) for name, turn in turns.items()} for _ in range(rounds))

    with patched(BaseMegatronTrainer, train=train):
        jobs.run(command, "1", output=output)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=512, help="of each response, which is one micro-batch")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--beta", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if not server.FOLDER:
        parser.error("MS_SWIFT_PATH must name the folder that has ms-swift: see docs/internals/contributing.md")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    with tempfile.TemporaryDirectory() as folder, server.swift_ranks() as on_ranks:
        files = jobs.Files(Path(folder))
        student, teacher = (files.model(drift=drift, vocab_size=VOCAB, num_hidden_layers=1) for drift in (0.0, 0.05))
        draw = random.Random(0)
        lengths = {"user": PROMPT, "assistant": args.tokens}
        chats = [
            {"messages": [{"role": role, "content": "".join(draw.choices("abc", k=k))} for role, k in lengths.items()]}
            for _ in range(2 * args.micro_batches)
        ]
        command = f"""{jobs.GKD} {DTYPES[args.dtype]} --model {student} --teacher_model {teacher} --beta {args.beta}
            --dataset {write_jsonl(files.root / "long.jsonl", chats)} --lmbda 0 --max_length {args.tokens + 64}
            --micro_batch_size 1 --global_batch_size {args.micro_batches} --lr 1e-4 --train_iters 100"""
        (rounds,) = on_ranks(1, _take_turns, command, files.root / "run", args.rounds, timeout=3000)

    print("| Head | A step, s | Its peak, MiB |\n|---|---|---|")
    medians = {name: [statistics.median(each[name][part] for each in rounds) for part in (0, 1)] for name in rounds[0]}
    for name, (seconds, peak) in medians.items():
        print(f"| {name} | {seconds:.2f} | {peak / 2**20:.0f} |")
    time_ratio, memory_ratio = (ours / stock for stock, ours in zip(*medians.values(), strict=True))
    print(f"megatron-kl / stock: {time_ratio:.2f} of the time, and {memory_ratio:.3f} of the memory.")


if __name__ == "__main__":
    main()
