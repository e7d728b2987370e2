"""Time `train --sft` without a KL beside TRL's SFTTrainer, and compare their losses.

    python tools/bench_sft.py [--steps 4] [--rows 8] [--turns 2]

Both fine-tune SmolLM2-135M-Instruct in fp32, each in its own process, and they take their steps in turn. The file is
one batch, so that their orders don't matter. TRL has its defaults but for a constant learning rate, and no gradient
checkpointing, which would slow it down. Its own template also scores the line break after a turn's end token, so that
is moved out of the marked part. The first step warms up, and isn't counted.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-5
LOSS_TOLERANCE = 1e-3
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()


class Stopwatch:
    """It waits for its turn at each start, and hands the turn on at each stop."""

    def __init__(self, mine, theirs) -> None:
        self._mine = mine
        self._theirs = theirs
        self.times: list[tuple[float, float]] = []

    def _now(self) -> tuple[float, float]:
        import torch

        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter(), time.process_time()

    def start(self) -> None:
        if not self._mine.acquire(timeout=600):
            raise TimeoutError("the other trainer has stopped")
        self._began = self._now()

    def stop(self) -> None:
        clock, processor = self._now()
        self.times.append((clock - self._began[0], processor - self._began[1]))
        self._theirs.release()


def write_chats(path: Path, *, rows: int, turns: int) -> None:
    rng = random.Random(0)

    def message(role: str, most: int) -> dict[str, str]:
        start = rng.randrange(len(WORDS) - most)
        return {"role": role, "content": " ".join(WORDS[start : start + rng.randint(most // 2, most)])}

    chats = [
        [each for _ in range(turns) for each in (message("user", 12), message("assistant", 24))] for _ in range(rows)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def ours(folder: Path, options: argparse.Namespace, watch: Stopwatch) -> list[float]:
    from megatron_kl._support import patched
    from megatron_kl.app import cli, job, train

    job.import_megatron()
    from megatron_kl.app.train.trainer import Trainer

    step = Trainer.step
    losses = []

    def timed(*args):
        watch.start()
        metrics = step(*args)
        watch.stop()
        losses.append(metrics["loss"])
        return metrics

    words = f"--kl-coef 0 --dtype fp32 --lr {LEARNING_RATE} --save-interval 0 --no-export --model {MODEL}".split()
    words += f"--steps {options.steps} --batch-size {options.rows} --micro-batch-size {options.rows}".split()
    _, chosen = cli.parse(["train", *words, "--sft", str(folder / "chats.jsonl"), "--output", str(folder / "ours")])
    with patched(Trainer, step=timed):
        train.main(chosen)
    return losses


def trls(folder: Path, options: argparse.Namespace, watch: Stopwatch) -> list[float]:
    import datasets
    import torch
    import transformers
    import trl

    class Timed(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            watch.start()

        def on_step_end(self, *_, **__):
            watch.stop()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    template = (Path(trl.__file__).parent / "chat_templates" / "smollm2_training.jinja").read_text()
    marked = "\\n' }}\n        {%- endgeneration %}"
    assert template.count(marked) == 1
    tokenizer.chat_template = template.replace(marked, "' }}{%- endgeneration %}{{- '\\n' }}")
    config = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        max_steps=options.steps,
        per_device_train_batch_size=options.rows,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        assistant_only_loss=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = [json.loads(line) for line in (folder / "chats.jsonl").read_text().splitlines()]
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Timed()],
    )
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def run(trainer, folder: Path, options: argparse.Namespace, watch: Stopwatch) -> None:
    losses = trainer(folder, options, watch)
    (folder / f"{trainer.__name__}.json").write_text(json.dumps({"losses": losses, "times": watch.times[1:]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--turns", type=int, default=2, help="of the assistant, in each chat")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    first, second = context.Semaphore(1), context.Semaphore(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_chats(folder / "chats.jsonl", rows=options.rows, turns=options.turns)
        watches = {ours: Stopwatch(first, second), trls: Stopwatch(second, first)}
        processes = [context.Process(target=run, args=(each, folder, options, watches[each])) for each in watches]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        results = [json.loads((folder / f"{each.__name__}.json").read_text()) for each in watches]

    print("\n| Trainer | Median seconds a step | Of the processor | Losses |\n|---|---|---|---|")
    for label, result in zip(("train --sft", "SFTTrainer"), results, strict=True):
        clock, processor = map(statistics.median, zip(*result["times"], strict=True))
        print(f"| {label} | {clock:.2f} | {processor:.2f} | {' '.join(f'{loss:.5f}' for loss in result['losses'])} |")
    mine, theirs = results
    ratios = [a[0] / b[0] for a, b in zip(mine["times"], theirs["times"], strict=True)]
    gap = max(abs(a / b - 1) for a, b in zip(mine["losses"], theirs["losses"], strict=True))
    print(f"\nOurs takes {statistics.median(ratios):.2f} of TRL's time ({min(ratios):.2f} to {max(ratios):.2f}).")
    print(f"The losses differ by at most {gap:.1e} of their size.")
    if gap > LOSS_TOLERANCE:
        raise SystemExit("The losses aren't the same.")


if __name__ == "__main__":
    main()
