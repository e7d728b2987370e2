"""Compare a step of ms-swift with and without megatron-kl, at Qwen's vocabulary of 151936: memory and time.

    MS_SWIFT_PATH=FOLDER python tools/bench_swift.py [--trainer gkd] [--dtype bf16] [--tokens 2048] [--shrink 16]

It runs the real trainer on one rank of the simulated device, with our C kernels in place of Triton's. The layers are so
small that the logits are nearly all of the memory. A step includes the scoring passes, and leaves out the optimizer's.

Stock's logits of real micro-batches are too large for that, so --shrink divides both the tokens and the rows of a GPU's
chunk. Times are the process's CPU time. Most CPUs multiply bf16 slowly, so compare times in fp32.
"""

import argparse
import dataclasses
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
from megatron_kl.ops import chunk_head, hidden
from megatron_kl.ops.kernels import registry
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


def _take_turns(command, output, args):
    from swift.megatron.trainers.base import BaseMegatronTrainer

    from megatron_kl.hosts.ms_swift import ADAPTER

    torch.set_num_threads(1)
    native = next(backend for backend in registry.BACKENDS if backend.name == "native")
    registry.BACKENDS.insert(0, dataclasses.replace(native, device="cuda"))
    hidden._GPU_CHUNK //= args.shrink
    chunk_head._GPU_CHUNK //= args.shrink
    jobs.Engine.lengths = (args.tokens // args.shrink,) * 2
    results = []

    def train(trainer, *datasets):
        data, _ = trainer.setup_training(*datasets)
        trainer.optimizer.step = lambda: (True, 0.0, None)

        def step(hooks):
            with patched(ADAPTER, hooks=hooks), patched(torch.cuda, is_available=lambda: True):
                trainer.train_step(data)

        turns = {"stock": lambda: step(None), "megatron-kl": lambda hooks=ADAPTER.hooks: step(hooks)}
        turns["megatron-kl"]()  # the first step loads the kernels
        results.extend({name: _measured(turn) for name, turn in turns.items()} for _ in range(args.rounds))

    with patched(BaseMegatronTrainer, train=train):
        jobs.run(command, "1", output=output)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", choices=("gkd", "sft", "grpo"), default="gkd")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=2048, help="of each response, which is one micro-batch")
    parser.add_argument("--shrink", type=int, default=16)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--beta", type=float, default=1.0, help="GKD's, where 1 needs the least of stock's memory")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    if not server.FOLDER:
        parser.error("MS_SWIFT_PATH must name the folder that has ms-swift: see docs/internals/contributing.md")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    with tempfile.TemporaryDirectory() as folder, server.swift_ranks() as on_ranks:
        files = jobs.Files(Path(folder))
        student, teacher = (files.model(drift=drift, vocab_size=VOCAB, num_hidden_layers=1) for drift in (0.0, 0.05))
        draw = random.Random(0)
        lengths = {"user": PROMPT, "assistant": args.tokens // args.shrink}
        chats = [
            {"messages": [{"role": role, "content": "".join(draw.choices("abc", k=k))} for role, k in lengths.items()]}
            for _ in range(2 * args.micro_batches)
        ]
        gkd = f"{jobs.GKD} --teacher_model {teacher} --beta {args.beta} --lmbda 0"
        trainer = {"gkd": gkd, "sft": jobs.SFT, "grpo": jobs.GRPO}[args.trainer]
        command = f"""{trainer} {DTYPES[args.dtype]} --model {student}
            --dataset {write_jsonl(files.root / "long.jsonl", chats)} --max_length {lengths["assistant"] + 64}
            --micro_batch_size 1 --global_batch_size {args.micro_batches} --lr 1e-4 --train_iters 100"""
        (rounds,) = on_ranks(1, _take_turns, command, files.root / "run", args, timeout=3000)

    print("| Head | A step, s | Its peak, MiB |\n|---|---|---|")
    medians = {name: [statistics.median(each[name][part] for each in rounds) for part in (0, 1)] for name in rounds[0]}
    for name, (seconds, peak) in medians.items():
        print(f"| {name} | {seconds:.2f} | {peak / 2**20:.0f} |")
    time_ratio, memory_ratio = (ours / stock for stock, ours in zip(*medians.values(), strict=True))
    print(f"megatron-kl / stock: {time_ratio:.2f} of the time, and {memory_ratio:.3f} of the memory.")


if __name__ == "__main__":
    main()
