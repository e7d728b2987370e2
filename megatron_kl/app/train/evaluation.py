"""Measure the reward and the KL on held-out prompts."""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.rank_batches import RankBatches
from megatron_kl.app.train.rollout_metrics import response_metrics
from megatron_kl.app.train.sampler import Sampler, Tokenized
from megatron_kl.app.train.seeding import seed_globally
from megatron_kl.app.train.timings import Timings
from megatron_kl.app.train.trainer import Trainer
from megatron_kl.data.rollouts import Rollout


def _forward_step(data: Iterator[dict[str, Any]], model: Any) -> tuple[Tensor, None]:
    return model(**next(data)), None


class Evaluation:
    """An Evaluation samples each prompt once, always from the same random numbers, so that a change is the policy's.

    It has a `Reward` of its own, and so a reward's file has another copy of its globals here than in training.
    `precomputed` says that the run's reference is only numbers in its file of rollouts.
    """

    def __init__(self, options: TrainOptions, model: ModelFiles, vocab_size: int, *, precomputed: bool) -> None:
        self._options = options
        self._has_reference = options.uses_kl and not precomputed
        if options.reward is None and not self._has_reference:
            raise ValueError("--eval-prompts has nothing to measure: the run has no reference's weights, nor --reward")
        self._sampler = Sampler(options, model, vocab_size, held_out=True)

    def warn_of_overlap(self, training: Sequence[Tokenized]) -> None:
        seen = {tuple(ids) for _, ids in training}
        shared = [prompt for prompt, ids in self._sampler.prompts if tuple(ids) in seen]
        if shared:
            warnings.warn(
                f"{len(shared)} of the {len(self._sampler.prompts)} prompts of --eval-prompts are training prompts "
                f"too, and so aren't held out. The first is {shared[0].where}.",
                stacklevel=1,
            )

    def is_due(self, steps_done: int) -> bool:
        options = self._options
        return steps_done % (options.eval_interval or options.steps) == 0 or steps_done == options.steps

    def run(self, trainer: Trainer, prefix: str) -> dict[str, float | None]:
        """Evaluate on the weights and the reference as they are between two steps. This is a collective."""
        seed_globally(self._options.seed, "held-out")
        with trainer.timings.phase("eval"):
            rollouts = self._sampler.rollouts(
                trainer.chunks,
                self._sampler.prompts,
                group_size=1,
                seed=f"held-out samples {self._options.seed}",
                step=trainer.kl.steps_done,
                timings=Timings(),  # not training's
            )
            kl = self._mean_kl(trainer, rollouts) if self._has_reference else None
        trainer.timings.count("eval", sum(len(rollout.response_ids) for rollout in rollouts))
        return {prefix + name: value for name, value in {**response_metrics(rollouts), "kl": kl}.items()}

    def _mean_kl(self, trainer: Trainer, rollouts: Sequence[Rollout]) -> float | None:
        """Return None if it isn't finite. It takes one training batch's worth at a time, which fits in memory."""
        options = self._options
        means = []
        weights = []
        for start in range(0, len(rollouts), options.batch_size):
            batch = rollouts[start : start + options.batch_size]
            local = RankBatches(batch, self._sampler.fields, options, trainer.chunks, step=None)
            measured = trainer.kl.evaluate(
                forward_step_func=_forward_step,
                data_iterator=[iter(local.batches) for _ in trainer.chunks.wrapped],
                num_microbatches=len(local.batches),
                **VARIABLE_SHAPES,
            )
            if measured["kl/mean"] is None:
                return None
            means.append(measured["kl/mean"])
            weights.append(measured["kl/tokens" if options.kl_unit == "token" else "kl/sequences"] or 0)
        return statistics.fmean(means, weights)
