"""Take one step of GRPO, distillation or fine-tuning, built on `KLRegularizer` as a user's loop would be."""

import functools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.model.batches import VARIABLE_SHAPES
from megatron_kl.app.model.build import build_model, reference_layout
from megatron_kl.app.model.folder import ModelFiles
from megatron_kl.app.model.optimizer import Optimizer
from megatron_kl.app.options import TrainOptions
from megatron_kl.app.train.file_source import episode_starts
from megatron_kl.app.train.learning_rate import learning_rate
from megatron_kl.app.train.loss_metrics import LossMetrics
from megatron_kl.app.train.rank_batches import RankBatches
from megatron_kl.app.train.rollout_metrics import response_metrics, signal_metrics
from megatron_kl.app.train.timings import Timings
from megatron_kl.data.rollouts import Rollout
from megatron_kl.distributed import groups
from megatron_kl.mcore.step.microbatch import Current, MicroBatch, MiniBatch
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.ops.request import Scores
from megatron_kl.rl.advantages import group_advantages
from megatron_kl.rl.policy_loss import clipped_policy_loss
from megatron_kl.settings import RegularizerSettings, values_of

_FULL_RECOMPUTATION = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def is_precomputed(fields: Sequence[str]) -> bool:
    """Return whether the rollouts bring their reference along."""
    return "ref_logprobs" in fields or "ref_top_ids" in fields


def _is_unscored(rollout: Rollout) -> bool:
    return (rollout.fields.get("reward_metrics") or {}).get("unscored") == 1


def _reference(options: TrainOptions, model: ModelFiles, reference: ModelFiles | None) -> dict[str, Any]:
    """Return `KLRegularizer`'s keywords. Weights that fit the policy's tensors are swapped in, and stay on the host."""
    if reference is None:
        return {}
    if reference.architecture == model.architecture or not options.uses_kl:
        return {"ref_checkpoint": reference.folder}
    teacher = build_model(reference.folder, reference_layout(reference.architecture, options))
    return {"ref_model": [chunk.requires_grad_(False) for chunk in teacher]}


class Trainer:
    """`fields` names the per-token data of the rollouts that it will get.

    Rollouts without rewards have no advantage, so the divergence from the reference is their whole loss. With --sft,
    their cross-entropy is added to it.
    `is_mid_update` says that the weights may have moved in a step that hasn't ended, and so can't be saved.
    """

    def __init__(
        self,
        options: TrainOptions,
        model: ModelFiles,
        reference: ModelFiles | None,
        fields: Sequence[str],
        *,
        vocab_size: int,
    ) -> None:
        self._options = options
        self._fields = fields
        overrides = _FULL_RECOMPUTATION if options.recompute_activations else {}
        per_token = options.calculate_per_token_loss
        self.optimizer = Optimizer(
            build_model(model.folder, options, for_ddp=True, calculate_per_token_loss=per_token, **overrides),
            distributed=options.distributed_optimizer,
            overlap=options.overlap,
            lr=options.lr,
            adam_eps=options.adam_eps,
            weight_decay=options.weight_decay,
            clip_grad=options.clip_grad,
            initial_loss_scale=options.initial_loss_scale,
            hysteresis=1,
        )
        self.chunks = self.optimizer.chunks
        self.kl = KLRegularizer(
            self.chunks.wrapped,
            vocab_size=vocab_size,
            entropy=True,
            ref_precomputed=is_precomputed(fields),
            **_reference(options, model, reference),
            **values_of(options, RegularizerSettings),
        )
        self._metrics = LossMetrics(self.chunks.world, clip_low=options.clip_low, clip_high=options.clip_high)
        self.timings = Timings()
        self._advantages = torch.zeros(0)
        self.is_mid_update = False

    def step(self, rollouts: Sequence[Rollout]) -> dict[str, Any]:
        """Train on a rollout batch, which every rank holds whole, and return its metrics."""
        step = self.kl.steps_done
        lr = learning_rate(self._options, step)
        with self.timings.phase("reference"):
            minibatches = self._prepare(rollouts)
        with self.timings.phase("train"):
            norms = self._update(minibatches, lr)
            kl_metrics = self.kl.step(updated=bool(norms))
            self.is_mid_update = False
        for phase in ("reference", "train"):
            self.timings.count(phase, sum(len(rollout.prompt_ids) + len(rollout.response_ids) for rollout in rollouts))
        if skipped := len(minibatches) - len(norms):
            warnings.warn(
                f"step {step}: the gradient wasn't finite, so all ranks skipped {skipped} update(s).", stacklevel=1
            )
        totals = self._metrics.reduce()
        own_loss = totals["policy_loss"] / len(minibatches)
        return {
            "step": step,
            **response_metrics(rollouts),
            **signal_metrics(rollouts),
            "loss": own_loss + (kl_metrics["kl/loss"] or 0),
            "grad_norm": statistics.fmean(norms) if norms else None,
            "lr": lr,
            **{name: totals[name] / totals["tokens"] if totals["tokens"] else None for name in ("entropy", "clipped")},
            **({"cross_entropy": own_loss, "clipped": None} if self._options.sft else {}),
            "skipped": skipped,
            **({"loss_scale": self.optimizer.loss_scale} if self.chunks.config.fp16 else {}),
            **kl_metrics,
        }

    def _prepare(self, rollouts: Sequence[Rollout]) -> list[MiniBatch]:
        """Do everything before the first update: the reference's pass, and the advantages."""
        self.optimizer.zero_grad()  # here, so that the policy can wait in the gradients' memory during the swap
        local = RankBatches(rollouts, self._fields, self._options, self.chunks, step=self.kl.steps_done)
        minibatches = self.kl.prepare(
            forward_step_func=self._forward_step,
            data_iterator=[zip(local.rows, local.batches, strict=True) for _ in self.chunks.wrapped],
            num_microbatches=local.counts,
            kl_shares=local.kl_shares,
            **VARIABLE_SHAPES,
        )
        # One more for filler, whose advantage is 0.
        self._advantages = torch.zeros(len(rollouts) + 1, device=self.chunks.device)
        if rollouts[0].reward is not None:
            self._advantages[:-1] = self._compute_advantages(rollouts, minibatches, local.rows)
        microbatches = (micro for minibatch in minibatches for micro in minibatch.microbatches)
        for micro, rows in zip(microbatches, local.rows, strict=False):  # only the last stage has any
            micro.declare_loss(self._token_loss, self._token_advantages(micro, rows))
        return minibatches

    def _update(self, minibatches: list[MiniBatch], lr: float) -> list[float]:
        """Take the optimizer steps, and return the gradient's norm for each that wasn't skipped."""
        self.optimizer.set_lr(lr)
        norms = []
        for index, minibatch in enumerate(minibatches):
            if index:
                self.optimizer.zero_grad()
            self.kl.train(minibatch)
            self.is_mid_update = True
            if (norm := self.optimizer.step()) is not None:
                norms.append(norm)
        return norms

    def _compute_advantages(
        self, rollouts: Sequence[Rollout], minibatches: list[MiniBatch], indices: list[Tensor]
    ) -> Tensor:
        rewards = torch.tensor([rollout.reward for rollout in rollouts], dtype=torch.float64)
        if self._options.kl_reward_level == "sequence":
            # A group's rollouts may be on different ranks, and its baseline has to see all their penalties.
            change = torch.zeros(len(rollouts) + 1, device=self.chunks.device)
            for micro, rows in zip((m for batch in minibatches for m in batch.microbatches), indices, strict=False):
                change[rows] = micro.penalize_rewards(change.new_zeros(len(rows)))
            rewards += groups.all_reduce(change * self.chunks.counts_sequences, self.chunks.world)[:-1].cpu()
        # A sample that the reward couldn't judge stands alone, so that it doesn't shrink its group's deviation.
        names = [index if _is_unscored(rollout) else rollout.group for index, rollout in enumerate(rollouts)]
        ids: dict[str | int | None, int] = {}
        group_ids = torch.tensor([ids.setdefault(name, len(ids)) for name in names])
        # An episode counts once in its group's baseline, however many parts it has.
        starts, episodes = torch.tensor(episode_starts(rollouts)).unique(return_inverse=True)
        advantages = group_advantages(rewards[starts], group_ids[starts], normalize=self._options.normalize_advantages)
        return advantages[episodes].to(self.chunks.device)

    def _forward_step(self, data: Iterator[tuple[Tensor, dict[str, Any]]], model: Any) -> tuple[Tensor, Any]:
        rows, batch = next(data)
        return model(**batch), functools.partial(self._loss, rows)

    def _token_advantages(self, micro: MicroBatch | Current, rows: Tensor) -> Tensor:
        return micro.penalize_advantages(micro.sequences.spread(self._advantages[rows]))

    def _token_loss(
        self, scores: Scores | Current, old_logprobs: Tensor, importance_weights: Tensor | float, advantages: Tensor
    ) -> Tensor:
        options = self._options
        if options.sft:
            return -scores.logprobs
        clipped = clipped_policy_loss(scores.logprobs, old_logprobs, advantages, options.clip_low, options.clip_high)
        if not options.entropy_coef:
            return importance_weights * clipped
        assert scores.entropy is not None
        return importance_weights * clipped - options.entropy_coef * scores.entropy

    def _loss(self, rows: Tensor, _: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        micro = self.kl.current
        advantages = self._token_advantages(micro, rows)
        per_token = self._token_loss(micro, micro.old_logprobs, micro.importance_weights, advantages)
        if self.chunks.counts_tokens:
            self._metrics.add(micro, loss=per_token, advantages=advantages)
        loss, num_tokens = micro.aggregate(per_token)
        return loss, num_tokens, {}
