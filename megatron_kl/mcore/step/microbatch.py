"""What the last pipeline stage knows about each micro-batch: its inputs, and what each pass has found."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.mcore.head.request import HeadInput
from megatron_kl.mcore.step.inputs import Inputs
from megatron_kl.mcore.step.loss_scale import LossScale
from megatron_kl.mcore.step.replay import Replay
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import values_of


class ReferenceScores(NamedTuple):
    """What the reference's pass found."""

    logprobs: Tensor | None = None  # for a sampled estimator
    teacher: HeadInput | None = None  # for a dense divergence
    initial_logprobs: Tensor | None = None  # those of step 0, with kl_log_initial


class StartScores(NamedTuple):
    """What was found on the weights that the rollout batch started with."""

    logprobs: Tensor
    dense_kl: Tensor | None
    importance_weights: Tensor | float


@dataclasses.dataclass(kw_only=True)
class Penalty:
    """The KL times its coefficient, where it isn't placed in the loss. The loop has to take it."""

    values: Tensor
    per_sequence: bool  # [n] to come off the rewards, and not [b, s] to come off the advantages
    taken: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MicroBatch(Inputs):
    """The inputs, their share of the optimizer step, and the results of the passes that have run so far.

    Attributes:
        weights: sum(weights * x) over the optimizer step's micro-batches and ranks aggregates x.
        seq_tokens: For each token, the number of scored tokens in its whole sequence.
    """

    weights: Tensor
    seq_tokens: Tensor
    scale: LossScale
    reference: ReferenceScores
    start: StartScores | None = None
    penalty: Penalty | None = None

    @property
    def ref_logprobs(self) -> Tensor | None:
        """The reference's logprobs. None if kl_estimator names full, forward or jsd, or no reference is kept."""
        return self.reference.logprobs

    @property
    def start_logprobs(self) -> Tensor | None:
        """The policy's logprobs on the weights that the rollout batch started with. None where nothing needs them."""
        return None if self.start is None else self.start.logprobs

    @property
    def importance_weights(self) -> Tensor | float:
        """The correction for the sampler's mismatch, or 1 without `importance_sampling`."""
        return 1.0 if self.start is None else self.start.importance_weights

    def penalize_rewards(self, rewards: Tensor) -> Tensor:
        """Per-sequence `rewards` [n], less the KL if it is placed in the reward per sequence."""
        if self.penalty is None or not self.penalty.per_sequence:
            return rewards
        check_like("rewards", rewards, "the list of sequences", self.penalty.values, floating=False)
        self.penalty.taken = True
        return rewards - self.penalty.values

    def penalize_advantages(self, advantages: Tensor) -> Tensor:
        """Per-token `advantages` [b, s] or [b, 1], less the KL if it is placed in them or in the reward per token."""
        if self.penalty is None or self.penalty.per_sequence:
            return advantages
        self.penalty.taken = True
        return advantages - self.penalty.values

    def aggregate(self, per_token: Tensor) -> tuple[Tensor, Tensor]:
        """The (loss, num_tokens) for `loss_func` to return, so that the step's loss is the global aggregate."""
        total = (torch.where(self.mask, per_token, 0) * self.weights).sum()
        return total * self.scale.factor(self.num_scored), self.num_tokens()

    def num_tokens(self) -> Tensor:
        """The scored tokens, as Megatron's schedule takes their count."""
        return torch.full((), self.num_scored, dtype=torch.int32, device=self.mask.device)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Current(MicroBatch):
    """What `KLRegularizer.current` shows to `loss_func`: the micro-batch, and the results of its training pass.

    Attributes:
        logprobs: The policy's logprobs, with gradient. They are over the keep sets, if there are any.
        entropy: The entropy, with gradient. None without `entropy=True`.
        kl: The KL, with gradient. A sampled estimator's is None unless it is in the loss with a coefficient above 0.
        old_logprobs: The anchor of the policy ratio: the sampler's logprobs, or `start_logprobs`.
    """

    logprobs: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    old_logprobs: Tensor

    @classmethod
    def of(cls, micro: MicroBatch, scores: Scores, *, old_logprobs: Tensor) -> "Current":
        known = values_of(micro, MicroBatch)
        return cls(**known, logprobs=scores.logprobs, entropy=scores.entropy, kl=scores.kl, old_logprobs=old_logprobs)

    def spent(self) -> "Current":
        """Without the graph, which nothing needs after the loss."""
        return dataclasses.replace(self, logprobs=self.logprobs.detach(), entropy=None, kl=None)


@dataclasses.dataclass(eq=False)
class MiniBatch:
    """One optimizer step's share of a rollout batch.

    Attributes:
        microbatches: This rank's micro-batches. The list is empty except on the last pipeline stage.
        num_tokens: The scored tokens of the optimizer step, on all ranks.
        num_sequences: Its sequences that have a scored token, on all ranks.
    """

    replay: Replay
    microbatches: list[MicroBatch]
    num_tokens: int = 0
    num_sequences: int = 0

    def release_teacher(self) -> None:
        """Free the reference's hidden states and head, once no further pass will come."""
        self.microbatches[:] = [
            dataclasses.replace(micro, reference=micro.reference._replace(teacher=None)) for micro in self.microbatches
        ]
