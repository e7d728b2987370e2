"""Measure the KL on held-out data, with the reward of prompts or the cross-entropy of chats."""

import math
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train import sft_source
from megatron_kl.app.train.rank_batches import RankBatches
from megatron_kl.app.train.rollout_metrics import response_metrics
from megatron_kl.app.train.sampler import Sampler
from megatron_kl.app.train.seeding import seed_globally
from megatron_kl.app.train.timings import Timings
from megatron_kl.app.train.trainer import Trainer
from megatron_kl.data.rollouts import Rollout
from megatron_kl.rl.meters import Totals


def _forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, None]:
    return model(**next(data)), None


class Evaluation:
    """An Evaluation samples each prompt once, always from the same random numbers, so that a change is the policy's.

    With --sft and no reward, the file holds chats, and those are scored as they are.
    It has a `Reward` of its own, and so a reward's file has another copy of its globals here than in training.
    `precomputed` says that the run's reference is only numbers in its file of rollouts.
    """

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int, *, precomputed: bool) -> None:
        self._options = options
        self._has_reference = options.uses_kl and not precomputed
        self._sampler = None
        self._rows = []
        if options.sft and options.reward is None:
            self._rows = sft_source.read_rows(str(options.eval_prompts), options, model, vocab_size)
        elif options.reward is None and not self._has_reference:
            raise ValueError("--eval-prompts has nothing to measure: the run has no reference's weights, nor --reward")
        else:
            self._sampler = Sampler(options, model, vocab_size, held_out=True)

    def texts(self) -> list[tuple[str, Sequence[int]]]:
        """Return each prompt's or chat's place in the file, and its ids."""
        if self._sampler is None:
            return [(row[-1].where, row[-1].ids) for row in self._rows]
        return [(prompt.where, ids) for prompt, ids in self._sampler.prompts]

    def warn_of_overlap(self, training: Iterable[Sequence[int]]) -> None:
        held_out = [(where, tuple(ids)) for where, ids in self.texts()]
        seen = {ids for _, ids in held_out}.intersection(map(tuple, training))
        if shared := [where for where, ids in held_out if ids in seen]:
            warnings.warn(
                f"{len(shared)} of the {len(held_out)} prompts of --eval-prompts are training prompts too, and so "
                f"aren't held out. The first is {shared[0]}.",
                stacklevel=1,
            )

    def is_due(self, steps_done: int) -> bool:
        options = self._options
        return steps_done % (options.eval_interval or options.steps) == 0 or steps_done == options.steps

    def run(self, trainer: Trainer, prefix: str) -> dict[str, float | None]:
        """Evaluate on the weights and the reference as they are between two steps. This is a collective."""
        seed_globally(self._options.seed, "held-out")
        with trainer.timings.phase("eval"):
            if self._sampler is None:
                rollouts = sft_source.rollouts_of(self._rows)
                metrics: dict[str, float | None] = {"cross_entropy": self._cross_entropy(trainer, rollouts)}
            else:
                rollouts = self._sampler.rollouts(
                    trainer.chunks,
                    self._sampler.prompts,
                    group_size=1,
                    seed=f"held-out samples {self._options.seed}",
                    step=trainer.kl.steps_done,
                    timings=Timings(),  # not training's
                )
                metrics = response_metrics(rollouts)
            metrics["kl"] = self._mean_kl(trainer, rollouts) if self._has_reference else None
        trainer.timings.count("eval", sum(len(rollout.response_ids) for rollout in rollouts))
        return {prefix + name: value for name, value in metrics.items()}

    def _batches(self, trainer: Trainer, rollouts: Sequence[Rollout]) -> Iterator[dict[str, Any]]:
        """Yield the schedule's keywords for one training batch's worth at a time, which fits in memory."""
        options = self._options
        fields = sft_source.FIELDS if self._sampler is None else self._sampler.fields
        for start in range(0, len(rollouts), options.batch_size):
            batch = rollouts[start : start + options.batch_size]
            local = RankBatches(batch, fields, options, trainer.chunks, step=None)
            data = [iter(local.batches) for _ in trainer.chunks.wrapped]
            yield {"data_iterator": data, "num_microbatches": len(local.batches), **VARIABLE_SHAPES}

    def _cross_entropy(self, trainer: Trainer, rollouts: Sequence[Rollout]) -> float | None:
        """Return the mean over the scored tokens, or None if it isn't finite."""
        totals = Totals(["logprobs", "tokens"], trainer.chunks.world)

        def loss(_: Tensor) -> tuple[Tensor, dict[str, Any]]:
            micro = trainer.kl.current
            if trainer.chunks.counts_tokens:
                totals.add(logprobs=micro.logprobs, tokens=micro.mask)  # the ops give 0 where masked
            return micro.logprobs.sum(), {}

        def forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, Any]:
            return model(**next(data)), loss

        for batch in self._batches(trainer, rollouts):
            with torch.no_grad():
                trainer.kl.forward_backward(forward_step_func=forward_step, forward_only=True, **batch)
        sums = totals.reduce()
        return -sums["logprobs"] / sums["tokens"] if math.isfinite(sums["logprobs"]) else None

    def _mean_kl(self, trainer: Trainer, rollouts: Sequence[Rollout]) -> float | None:
        """Return None if it isn't finite."""
        means = []
        weights = []
        for batch in self._batches(trainer, rollouts):
            measured = trainer.kl.evaluate(forward_step_func=_forward_step, **batch)
            if measured["kl/mean"] is None:
                return None
            means.append(measured["kl/mean"])
            weights.append(measured["kl/tokens" if self._options.kl_unit == "token" else "kl/sequences"] or 0)
        return statistics.fmean(means, weights)
