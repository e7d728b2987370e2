"""Distil SmolLM2 from two teachers by domain, or from itself with a hint, and time two teachers against one.

    python tools/teacher_study.py {domains,hint,cost}

`KLRegularizer` trains, and transformers measures the held-out results. ± is the standard error over sequences.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fine_tune_study import windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_kl import KLRegularizer
from megatron_kl.app import job

EXAMPLES = Path(__file__).parents[1] / "examples"
STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHERS = {"chat": "HuggingFaceTB/SmolLM2-360M-Instruct", "text": "HuggingFaceTB/SmolLM2-135M"}
STEPS = 30
ROWS = 8
LEARNING_RATE = 3e-5
ROUNDS = 3


class Row(NamedTuple):
    prompt: list[int]
    response: list[int]
    domain: int | None = None
    hint: list[int] | None = None


class Trainer:
    """This is a loop on one rank, with packed micro-batches."""

    def __init__(self) -> None:
        from megatron_kl.app.model import build
        from megatron_kl.app.model.layout import Layout
        from megatron_kl.app.model.optimizer import Optimizer

        self.layout = Layout(packed=True, dtype="fp32")
        build.start_model_parallel(self.layout)
        self.optimizer = Optimizer(self.build(STUDENT), lr=LEARNING_RATE)
        self.model = self.optimizer.chunks.wrapped

    def build(self, name: str) -> list[Any]:
        from megatron_kl.app.model import build

        return build.build_model(folder_of(name), self.layout)

    def schedule(self, micro_batches: Sequence[Sequence[Row]]) -> dict[str, Any]:
        def forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Any, Any]:
            return model(**next(data)), lambda losses: (0 * losses.sum(), {})

        self.optimizer.zero_grad()
        sizes = {"num_microbatches": len(micro_batches), "seq_length": 1, "micro_batch_size": 1}
        return {"forward_step_func": forward_step, "data_iterator": map(self._batch, micro_batches), **sizes}

    def _batch(self, rows: Sequence[Row]) -> dict[str, Any]:
        from megatron_kl.app.model.batches import Example, collate

        fields = ["loss_mask"] if rows[0].domain is None else ["loss_mask", "domain_ids"]
        examples = [
            Example(row.prompt, row.response, {"loss_mask": [1] * size, "domain_ids": [row.domain or 0] * size})
            for row, size in ((row, len(row.response)) for row in rows)
        ]
        batch = collate(examples, fields, self.layout, self.optimizer.chunks)
        if "domain_ids" in batch:
            batch["domain_ids"] = batch["domain_ids"].long()
        if rows[0].hint:
            batch["ref_inputs"] = self._batch([hinted(row) for row in rows])
        return batch

    def distil(self, rows: list[Row], held_out: list[Row], **settings: Any) -> Any:
        """Return the student as a transformers model."""
        from megatron_kl.mcore.hf.export import export

        kl = KLRegularizer(self.model, kl_coef=1.0, kl_estimator="forward", plain_loss="zero", **settings)
        generator = random.Random(0)
        for _ in range(STEPS):
            kl.forward_backward(**self.schedule([generator.sample(rows, ROWS)]))
            kl.step(self.optimizer.megatron.step()[0])
        micro_batches = [held_out[start : start + ROWS] for start in range(0, len(held_out), ROWS)]
        print("evaluate, afterwards:", kl.evaluate(**self.schedule(micro_batches)))
        with tempfile.TemporaryDirectory() as folder:
            export(self.optimizer.chunks, folder_of(STUDENT), Path(folder))
            return load(folder)


def folder_of(name: str) -> Path:
    from megatron_kl.app.model.folder import ModelFiles

    return ModelFiles(name).folder


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def records(name: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in (EXAMPLES / name).read_text().splitlines()]


def hinted(row: Row) -> Row:
    return Row([*(row.hint or ()), *row.prompt], row.response)


@torch.no_grad()
def distributions(model: Any, rows: Sequence[Row]) -> list[torch.Tensor]:
    """Return log p over the vocabulary at each response token."""
    return [
        model(torch.tensor([row.prompt + row.response[:-1]]), logits_to_keep=len(row.response))
        .logits[0]
        .log_softmax(-1)
        for row in rows
    ]


def mean_kl(teacher: list[torch.Tensor], student: list[torch.Tensor]) -> str:
    """Return KL(teacher || student) as a mean over tokens."""
    sums = torch.stack([(q.exp() * (q - p)).sum() for q, p in zip(teacher, student, strict=True)])
    lengths = torch.tensor([len(q) for q in teacher])
    mean = sums.sum() / lengths.sum()
    return f"{mean:.4f} ± {(sums - mean * lengths).std() * len(sums) ** 0.5 / lengths.sum():.4f}"


def chats(name: str, teacher: Any) -> list[Row]:
    """The chat teacher writes the responses, greedily and up to 24 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    prompts = tokenizer([record["prompt"] for record in records(name)], return_tensors="pt", padding=True)
    responses = teacher.generate(**prompts, max_new_tokens=24, do_sample=False)[:, prompts.input_ids.shape[1] :]
    rows = []
    for ids, mask, response in zip(prompts.input_ids, prompts.attention_mask, responses.tolist(), strict=True):
        length = [*response, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1
        rows.append(Row(ids[mask.bool()].tolist(), response[:length], domain=0))
    return rows


def domains() -> None:
    teachers = {name: load(model) for name, model in TEACHERS.items()}
    texts, held_out_texts = ([Row(row[:8], row[8:32], domain=1) for row in part.tolist()] for part in windows())
    rows = chats("distill/prompts.jsonl", teachers["chat"])
    rows += texts[: len(rows)]
    held_out = {"chat": chats("distill/held_out.jsonl", teachers["chat"]), "text": held_out_texts}
    trainer = Trainer()
    settings = {
        "chat": {"ref_model": trainer.build(TEACHERS["chat"])},
        "text": {"ref_checkpoint": folder_of(TEACHERS["text"])},
    }
    students = [load(STUDENT), trainer.distil(rows, held_out["chat"] + held_out["text"], domains=settings)]
    for domain, its_rows in held_out.items():
        before, after = (distributions(student, its_rows) for student in students)
        for name, teacher in teachers.items():
            theirs = distributions(teacher, its_rows)
            print(
                f"On {domain}, to the {name} teacher: {mean_kl(theirs, before)} before, {mean_kl(theirs, after)} after"
            )


def hint() -> None:
    """The hint is four questions with their one-word answers, which aren't trained on."""
    encode = AutoTokenizer.from_pretrained(STUDENT).encode
    questions = records("smollm2/questions.jsonl")
    shown = questions[::24]
    examples = encode("".join(f"{record['prompt']} {record['answer']}\n" for record in shown))
    rows, held_out = (
        [Row(encode(each["prompt"]), encode(f" {each['answer']}\n"), hint=examples) for each in part]
        for part in ([each for each in questions if each not in shown], records("smollm2/held_out.jsonl"))
    )
    start = load(STUDENT)
    teacher = distributions(start, [hinted(row) for row in held_out])
    results = {
        "The start, with the hint": teacher,
        "The start": distributions(start, held_out),
        "The student": distributions(Trainer().distil(rows, held_out), held_out),
    }
    for name, found in results.items():
        right = sum(p.argmax(-1).tolist() == row.response for p, row in zip(found, held_out, strict=True))
        print(f"{name}: a KL of {mean_kl(teacher, found)}, and {right} of {len(held_out)} greedy answers exactly right")


def cost() -> None:
    """Both teachers are second models, so that no swap is timed. The times are the process's CPU time."""
    trainer = Trainer()
    first, second = (trainer.build(TEACHERS["text"]) for _ in range(2))
    tokens = torch.randint(49152, (8, 129), generator=torch.Generator().manual_seed(0)).tolist()
    two = {"domains": {"a": {"ref_model": first}, "b": {"ref_model": second}}}
    cases = {
        "one teacher": ({"ref_model": first}, [None] * 8),
        "two, mixed in each micro-batch": (two, [0, 1] * 4),
        "two, each with its own micro-batches": (two, [0] * 4 + [1] * 4),
    }
    regularizers = {name: KLRegularizer(trainer.model, **settings) for name, (settings, _) in cases.items()}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _ in range(ROUNDS + 1):
        for name, kl in regularizers.items():
            rows = [Row(row[:32], row[32:], domain=domain) for row, domain in zip(tokens, cases[name][1], strict=True)]
            schedule = trainer.schedule([rows[:4], rows[4:]])
            start = time.process_time()
            (minibatch,) = kl.prepare(**schedule)
            scored = time.process_time()
            kl.train(minibatch)
            kl.step()
            times[name].append((scored - start, time.process_time() - start))
    medians = {
        name: [statistics.median(each) for each in zip(*pairs[1:], strict=True)] for name, pairs in times.items()
    }
    for name, seconds in medians.items():
        teachers, step = (f"{a:.2f} s ({a / b:.3f})" for a, b in zip(seconds, medians["one teacher"], strict=True))
        print(f"{name}: the teachers' passes take {teachers}, and with the training pass {step}")


def main() -> None:
    studies = {"domains": domains, "hint": hint, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    study = studies[parser.parse_args().study]
    job.import_megatron()
    with job.process_group(600):
        study()


if __name__ == "__main__":
    main()
