"""A whole training step of a real model, beside the same step with Megatron's gathered logits.

    python tools/bench_step.py [MODEL]

Both run a reference pass, a training pass and Adam on 4 sequences of 64 prompt and 64 response tokens, in fp32 on one
rank. The plain step swaps its reference as Megatron RL does, through host copies of the state dict.
"""

import functools
import random
import statistics
import sys
import time

import torch

from megatron_kl.app import job
from megatron_kl.app.bench import meters

job.import_megatron()

from megatron.core.pipeline_parallel import schedules

from megatron_kl import KLRegularizer
from megatron_kl.app.model import build
from megatron_kl.app.model.batches import VARIABLE_SHAPES, Example, collate
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.layout import Layout
from megatron_kl.app.train.optimizer import Optimizer

ROUNDS = 7


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    files = ModelFiles(name)
    layout = Layout(dtype="fp32")
    rng = random.Random(0)
    build.start_model_parallel(layout)
    optimizer = Optimizer(build.build_model(files.folder, layout), lr=1e-6)
    chunks = optimizer.chunks
    vocab = files.architecture.vocab_size
    tokens = [rng.choices(range(vocab), k=128) for _ in range(4)]
    batch = collate(
        [Example(row[:64], row[64:], {"loss_mask": [1] * 64}) for row in tokens], ["loss_mask"], layout, chunks
    )
    sizes = {"data_iterator": None, "model": chunks.wrapped, "num_microbatches": 1, **VARIABLE_SHAPES}
    kl = KLRegularizer(chunks.wrapped, vocab_size=vocab)
    mask = batch["loss_mask"]
    schedule = schedules.forward_backward_no_pipelining
    spent = []

    def timed_schedule(**arguments):
        start = time.perf_counter()
        result = schedule(**arguments)
        spent.append(1000 * (time.perf_counter() - start))
        return result

    def loss_func(losses):
        return (losses * mask).sum(), mask.sum().int(), {}

    def ours():
        optimizer.zero_grad()
        spent.clear()
        total = meters.milliseconds(
            lambda: kl.forward_backward(forward_step_func=lambda _, m: (m(**batch), loss_func), **sizes)
        )
        optimizer.step()
        bookkeeping.append(total - sum(spent) + meters.milliseconds(kl.step))

    def gathered(_, model, ref=None):
        logits = model(batch["input_ids"], batch["position_ids"], None, runtime_gather_output=True)
        logprobs = logits.log_softmax(-1).gather(-1, batch["labels"][..., None])[..., 0]
        return (
            (logprobs, None)
            if ref is None
            else (0.04 * ((ref - logprobs).exp() - (ref - logprobs) - 1) - logprobs, loss_func)
        )

    def copies():
        return [parameter.detach().to("cpu", copy=True) for parameter in chunks.models[0].parameters()]

    @torch.no_grad()
    def plain():
        optimizer.zero_grad()
        policy = copies()
        torch._foreach_copy_(list(chunks.models[0].parameters()), reference)
        (ref,) = schedule(forward_step_func=gathered, forward_only=True, **sizes)
        torch._foreach_copy_(list(chunks.models[0].parameters()), policy)
        del policy
        with torch.enable_grad():
            schedule(forward_step_func=functools.partial(gathered, ref=ref), **sizes)
        optimizer.step()

    reference = copies()
    bookkeeping = []
    steps = {"megatron-kl": ours, "gathered logits": plain}
    schedules.forward_backward_no_pipelining = timed_schedule
    ours()
    peaks = {name: meters.peak_bytes(step) for name, step in steps.items()}
    rounds = [{name: meters.milliseconds(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in steps}
    for name in steps:
        print(f"{name}: {medians[name]:.0f} ms, {peaks[name] / 2**20:.0f} MiB above the resting level")
    own = statistics.median(bookkeeping[-ROUNDS:])
    print(f"Survey, weight swap and controller: {own:.0f} ms, {own / medians['megatron-kl']:.1%}")


if __name__ == "__main__":
    with job.process_group(600):
        main(*sys.argv[1:])
