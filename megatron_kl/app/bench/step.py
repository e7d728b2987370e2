"""Time a real GPTModel's whole RL step without a KL, with it, and with a share of it. This module needs Megatron.

A step is one rollout batch: the reference's pass, several optimizer steps, and the regularizer's own step. The
sampler's logprobs are the anchor of a clipped policy loss. The ranks are data-parallel.
"""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_kl.app.bench import meters
from megatron_kl.app.model import build, builtin
from megatron_kl.app.model.batches import VARIABLE_SHAPES
from megatron_kl.app.model.layout import Layout
from megatron_kl.app.model.optimizer import Optimizer
from megatron_kl.app.options.bench import STEP_HEAD_SIZE, BenchOptions
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.rl.policy_loss import clipped_policy_loss

OPTIMIZER_STEPS = 4
MICRO_BATCHES = 8  # of an optimizer step, so that an eighth of them is a whole one
_LEARNING_RATE = 1e-6  # so that the policy stays near the sampler
_BASELINE = "without a KL"

Batch = dict[str, Any]


class _Step:
    """A step trains on the same rollout batch each time that it is called, under a regularizer of its own."""

    def __init__(self, optimizer: Optimizer, batches: list[Batch], **settings: Any) -> None:
        self._optimizer = optimizer
        self._batches = batches
        self._kl = KLRegularizer(optimizer.chunks.wrapped, **settings)
        self.metrics: dict[str, float | None] = {}

    def __call__(self) -> None:
        self._optimizer.zero_grad()  # so that the policy can wait in the gradients' memory during the swap
        minibatches = self._kl.prepare(
            forward_step_func=self._forward_step,
            data_iterator=iter(self._batches),
            num_microbatches=[MICRO_BATCHES] * OPTIMIZER_STEPS,
            **VARIABLE_SHAPES,
        )
        for index, minibatch in enumerate(minibatches):
            if index:
                self._optimizer.zero_grad()
            self._kl.train(minibatch)
            self._optimizer.step()
        self.metrics = self._kl.step()

    def _forward_step(self, data: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        batch = dict(next(data))
        advantages = batch.pop("advantages")

        def loss_func(_: Tensor) -> tuple[Any, ...]:
            micro = self._kl.current
            return *micro.aggregate(clipped_policy_loss(micro.logprobs, micro.old_logprobs, advantages)), {}

        return model(**batch), loss_func


def _random_llama(layout: Layout, *, tokens: int, vocab: int, hidden: int, layers: int | None) -> list[Any]:
    heads = hidden // STEP_HEAD_SIZE
    config = {
        **builtin.CONFIG,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": tokens,
    }
    with tempfile.TemporaryDirectory() as folder:
        builtin.write_model(Path(folder), seed=0, config=config)
        return build.build_model(Path(folder), layout, for_ddp=True)


@torch.no_grad()
def _micro_batch(optimizer: Optimizer, *, tokens: int, vocab: int, masked: float) -> Batch:
    """Return one random sequence, whose masked tokens are its prompt."""
    device = optimizer.chunks.device
    ids = torch.randint(vocab, (1, tokens + 1), device=device)
    positions = torch.arange(tokens, device=device)[None]
    scored = max(1, round(tokens * (1 - masked)))
    inputs = {"input_ids": ids[:, :-1], "position_ids": positions, "attention_mask": None, "labels": ids[:, 1:]}
    (model,) = optimizer.chunks.wrapped
    return {
        **inputs,
        "loss_mask": (positions >= tokens - scored).float(),
        "sampler_logprobs": -model(**inputs).float(),
        "advantages": torch.randn(1, 1, device=device),
    }


def _rows(options: BenchOptions, optimizer: Optimizer, batches: list[Batch]) -> list[dict[str, Any]]:
    """The steps share the model and take turns, so they meet the same memory and the same load on the machine."""
    with_kl = {"kl_estimator": options.estimator}
    settings: dict[str, dict[str, Any]] = {
        _BASELINE: {"kl_coef": 0.0},
        "with the KL": with_kl,
        "kl_fraction=0.125": {**with_kl, "kl_fraction": 0.125},
    }
    (backend,) = options.backends
    steps = {}
    peaks = {}
    for name, own in settings.items():
        steps[name] = _Step(optimizer, batches, kl_backend=backend, **own)
        steps[name]()  # in a regularizer's first step the reference still equals the policy
        peaks[name] = meters.peak_bytes(steps[name])
    rounds = [{name: meters.milliseconds(step) for name, step in steps.items()} for _ in range(options.rounds)]
    return [
        {
            "name": name,
            "entropy": False,
            "backend": backend,
            **meters.summary([times[name] for times in rounds]),
            "time_ratio": statistics.median(times[name] / times[_BASELINE] for times in rounds),
            "peak_bytes": peaks[name],
            "kl_mean": step.metrics["kl/mean"],
        }
        for name, step in steps.items()
    ]


def compare(options: BenchOptions) -> dict[str, Any]:
    """Return the table, as it goes into the JSON. A row's ratio is the median of the rounds' own ratios."""
    tokens, vocab, hidden = (options.sizes(name)[0] for name in ("tokens", "vocab", "hidden"))
    layout = Layout(dtype=options.dtypes)  # type: ignore[arg-type]
    parallel_state.destroy_model_parallel()  # an op's peers may have made groups of another layout
    build.start_model_parallel(layout)
    model = _random_llama(layout, tokens=tokens, vocab=vocab, hidden=hidden, layers=options.layers)
    optimizer = Optimizer(model, lr=_LEARNING_RATE)
    torch.manual_seed(dist.get_rank())
    count = OPTIMIZER_STEPS * MICRO_BATCHES
    batches = [_micro_batch(optimizer, tokens=tokens, vocab=vocab, masked=options.masked) for _ in range(count)]
    rows = _rows(options, optimizer, batches)
    parallel_state.destroy_model_parallel()

    dtype = build.dtype_name(layout)
    sizes = f"{options.layers} layers, H={hidden}, V={vocab}, {dtype}"
    work = f"{OPTIMIZER_STEPS} optimizer steps of {MICRO_BATCHES} micro-batches of {tokens} tokens"
    return {
        "title": f"a step, {sizes}, {work}, {options.estimator}, {options.masked:.0%} masked",
        "op": options.op,
        "tokens": tokens,
        "vocab": vocab,
        "hidden": hidden,
        "layers": options.layers,
        "dtype": dtype,
        "masked": options.masked,
        "estimator": options.estimator,
        "ranks": dist.get_world_size(),
        "rows": rows,
        "notes": [],
    }
