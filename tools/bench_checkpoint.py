"""What a checkpoint's checksums cost on each rank, beside Megatron's own save and load of the same checkpoint.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 tools/bench_checkpoint.py FOLDER

It trains a random Llama for one step in a temporary folder inside FOLDER, saves, and resumes five times. The files
are in the page cache by then, so this shows the processor's part, and not the disk's.
"""

import collections
import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
import transformers

from megatron_kl._support import patched
from megatron_kl.app import checksums, cli, job
from megatron_kl.distributed import groups

job.import_megatron()

from megatron.core import dist_checkpointing, parallel_state

from megatron_kl.app.train import checkpoints
from megatron_kl.app.train.loop import train

RESUMES = 5
SIZES = {"vocab_size": 8192, "hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}


def write_inputs(folder: Path) -> None:
    config = transformers.LlamaConfig(num_hidden_layers=6, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = [{"prompt_ids": [1], "response_ids": [index], "reward": index, "group": 0} for index in range(4)]
    (folder / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def timed(function, samples: list[tuple[float, float]]):
    """Each call adds its seconds on the clock, and of this thread's processor time."""

    def wrapper(*args, **keywords):
        dist.barrier()
        clock = time.perf_counter()
        processor = time.thread_time()
        result = function(*args, **keywords)
        samples.append((time.perf_counter() - clock, time.thread_time() - processor))
        return result

    return wrapper


def measure(folder: Path) -> dict[str, list[tuple[float, float]]]:
    samples = collections.defaultdict(list)
    parts = {
        "Megatron's save": (dist_checkpointing, "save"),
        "Megatron's load": (dist_checkpointing, "load"),
        "verifying the checkpoint": (checkpoints, "verify"),
        "the checksum of --ref-model": (checksums, "hash_weights"),
    }
    words = ["train", "--steps=1", "--batch-size=4", "--no-export", f"--pp={dist.get_world_size()}"]
    words += [f"--model={folder}/model", f"--ref-model={folder}/model", f"--rollouts={folder}/rollouts.jsonl"]
    with contextlib.ExitStack() as stack:
        for label, (owner, name) in parts.items():
            stack.enter_context(patched(owner, **{name: timed(getattr(owner, name), samples[label])}))
        for launch in ["--no-resume", *["--resume"] * RESUMES]:
            train(cli.parse([*words, f"--output={folder}/run", launch])[1])
            parallel_state.destroy_model_parallel()
    return samples


def main(parent: str) -> None:
    world = dist.group.WORLD
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder = Path(groups.gather_objects(name, world)[0])
        with groups.failing_together(world):
            if dist.get_rank() == 0:
                write_inputs(folder)
        by_rank = groups.gather_objects(measure(folder), world)
        if dist.get_rank() == 0:
            size = sum(path.stat().st_size for path in folder.glob("run/checkpoints/*/*"))
            weights = (folder / "model" / "model.safetensors").stat().st_size
            print(f"{size / 2**20:.0f} MiB of checkpoint, {weights / 2**20:.0f} MiB of reference. Medians:")
            for label in by_rank[0]:
                clock = statistics.median(clock for clock, _ in by_rank[0][label])
                shares = [f"{statistics.median(used for _, used in rank[label]):.2f}" for rank in by_rank]
                print(f"{label}: {clock:.2f} s on the clock, and {' + '.join(shares)} s of processor time by rank")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with job.process_group(600):
        main(sys.argv[1])
