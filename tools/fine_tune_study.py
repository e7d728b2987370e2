"""Fine-tune SmolLM2 through the README's diff, stop it half-way, resume it, and measure its KL with transformers.

    python tools/fine_tune_study.py FOLDER [--dropout 0.1]

The text is Python's language reference, which comes with the interpreter. No window of it is trained on twice, and the
KL is measured on windows that training never sees.
"""

import argparse
import functools
import json
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_kl.app import job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TP, PP = 3, 2
LENGTH = 64
MICRO_BATCH, MICRO_BATCHES = 2, 2
HELD_OUT = 48


def windows() -> tuple[torch.Tensor, torch.Tensor]:
    """Those for training and those held out, each [n, LENGTH + 1]."""
    paragraphs = (part for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    rows = [ids[start : start + LENGTH + 1] for start in range(0, len(ids) - LENGTH, LENGTH + 1)]
    random.Random(0).shuffle(rows)
    return torch.tensor(rows[HELD_OUT:]), torch.tensor(rows[:HELD_OUT])


def loss_func(loss_mask, losses):
    total = (losses * loss_mask).sum()
    return total, loss_mask.sum().int(), {"lm loss": total.item() / loss_mask.sum().item()}


def forward_step(data, model):
    rows = next(data)
    loss_mask = torch.ones_like(rows[:, 1:])
    positions = torch.arange(LENGTH).expand(len(rows), -1)
    losses = model(rows[:, :-1], positions, None, labels=rows[:, 1:], loss_mask=loss_mask)
    return losses, functools.partial(loss_func, loss_mask)


def measured_steps(args) -> range:
    """The run's last third, at five points."""
    return range(args.steps, args.steps * 2 // 3, -(args.steps // 15))[:5]


def fine_tune(args) -> None:
    """One rank of the job. The lines marked `# KL` are the README's."""
    job.import_megatron()
    from megatron.core import dist_checkpointing

    import megatron_kl
    from megatron_kl.app.model import build
    from megatron_kl.app.model.folder import ModelFiles
    from megatron_kl.app.model.layout import Layout
    from megatron_kl.app.model.optimizer import Optimizer
    from megatron_kl.mcore.hf.export import export

    layout = Layout(tp=TP, pp=PP, dtype="fp32")
    source = ModelFiles(MODEL).folder
    checkpoint = args.folder / "checkpoint"
    resuming = checkpoint.exists()
    build.start_model_parallel(layout, seed=int(resuming))
    noise = {"hidden_dropout": args.dropout, "attention_dropout": args.dropout}
    optimizer = Optimizer(build.build_model(source, layout, **noise), lr=args.lr)
    model = optimizer.chunks.wrapped

    kl = megatron_kl.KLRegularizer(model, kl_coef=0.1, kl_target=0.05)  # KL
    start, stop = 0, args.steps // 2
    if resuming:
        sharded = {**optimizer.sharded_state_dict(loading=True), "kl": kl.sharded_state_dict()}  # KL
        loaded = dist_checkpointing.load(sharded, str(checkpoint))
        optimizer.load_state_dict(loaded)
        kl.load_state_dict(loaded["kl"])  # KL
        start, stop = stop, args.steps
        del sharded, loaded
    batches = windows()[0].split(MICRO_BATCH)
    for step in range(start, stop):
        optimizer.zero_grad()
        reports = kl.forward_backward(  # KL
            forward_step_func=forward_step,
            data_iterator=iter(batches[step * MICRO_BATCHES :]),
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        updated, *_ = optimizer.megatron.step()
        metrics = kl.step(updated)  # KL
        if dist.get_rank() == TP * PP - 1:
            loss = statistics.fmean(report["lm loss"] for report in reports)
            with (args.folder / "metrics.jsonl").open("a") as log:
                print(json.dumps({"step": step, "loss": loss, **metrics}), file=log)
        if step + 1 in measured_steps(args):
            folder = args.folder / f"hf_{step + 1}"
            folder.mkdir(exist_ok=True)
            export(optimizer.chunks, source, folder if dist.get_rank() == 0 else None)
    if not resuming:
        checkpoint.mkdir(exist_ok=True)
        sharded = {**optimizer.sharded_state_dict(loading=False), "kl": kl.sharded_state_dict()}  # KL
        dist_checkpointing.save(sharded, str(checkpoint))


@torch.no_grad()
def distributions(folder, rows: torch.Tensor, *, dropout: float) -> torch.Tensor:
    """By transformers, with dropout where Megatron has it, and the same masks in every call."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attention_dropout=dropout).train()
    for name, module in model.named_modules():
        if name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.register_forward_hook(lambda _, __, output: torch.nn.functional.dropout(output, dropout))
    torch.manual_seed(0)
    return model(rows[:, :-1], use_cache=False).logits.log_softmax(-1)


def report(args) -> None:
    log = [json.loads(line) for line in (args.folder / "metrics.jsonl").read_text().splitlines()]
    late = log[args.steps * 2 // 3 :]
    logged = {name: statistics.fmean(row[name] for row in late) for name in ("kl/mean", "kl/coef", "loss")}
    print("Means of the last third:", ", ".join(f"{name} {value:.4f}" for name, value in logged.items()))
    rows = windows()[1]
    for dropout in sorted({0.0, args.dropout}):
        reference = distributions(MODEL, rows, dropout=dropout)
        kls = []
        for step in reversed(measured_steps(args)):
            policy = distributions(args.folder / f"hf_{step}", rows, dropout=dropout)
            kls.append((policy.exp() * (policy - reference)).sum(-1).mean(-1))
        by_window = torch.stack(kls).mean(0)
        error = by_window.std() / len(by_window) ** 0.5
        each = ", ".join(f"{kl.mean():.4f}" for kl in kls)
        print(f"The KL by transformers, with dropout {dropout}: {by_window.mean():.4f} ± {error:.4f} ({each})")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        with job.process_group(600):
            fine_tune(args)
        return
    args.folder.mkdir(parents=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    for _ in ("the first half", "the second half"):
        subprocess.run([*launcher, f"--nproc-per-node={TP * PP}", *sys.argv, "--as-rank"], check=True)
    report(args)


if __name__ == "__main__":
    main()
