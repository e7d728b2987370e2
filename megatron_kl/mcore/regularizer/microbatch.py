"""What the last pipeline stage knows about each micro-batch of a rollout batch."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.mcore.model.head import HeadInput
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.regularizer.loss_scale import LossScale
from megatron_kl.mcore.regularizer.replay import EXTRA_ARGUMENTS, Replay
from megatron_kl.ops import groups
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import IGNORE_LABEL
from megatron_kl.rl.aggregation import weighted_sum
from megatron_kl.rl.sequences import Sequences

_PLACEHOLDER = -9999.0  # what OpenAI-style servers write for a logprob that they don't have


class MicroBatch:
    """Per-token tensors [b, s] of one micro-batch, as this rank holds them.

    Attributes:
        labels, mask: The tokens, and which of them are scored.
        sequences: Reductions over whole sequences, packed or not, across context-parallel ranks.
        weights: sum(weights * x) over the optimizer step's micro-batches and ranks aggregates x.
        ref_logprobs, sampler_logprobs: Each None if there are none.
        start_logprobs: The policy's, on the weights that the rollout batch started with.
        old_logprobs: The anchor of the policy ratio: the sampler's, or `start_logprobs`.
        importance_weights: The correction for the sampler's mismatch, or 1.
        logprobs, entropy, kl: Of the training pass, with gradient. They exist inside `loss_func`.
    """

    seq_tokens: Tensor
    weights: Tensor
    scale: LossScale
    logprobs: Tensor
    old_logprobs: Tensor
    importance_weights: Tensor | float = 1.0
    start_logprobs: Tensor | None = None
    start_kl: Tensor | None = None
    initial_logprobs: Tensor | None = None
    exact_reference: HeadInput | None = None
    entropy: Tensor | None = None
    kl: Tensor | None = None
    # Already times the coefficient. At most one is set, and `penalty_pending` until the loop has taken it.
    reward_penalty: Tensor | None = None
    advantage_penalty: Tensor | None = None
    penalty_pending: bool = False

    def __init__(self, call: Arguments, vocab_size: int, cp_group: groups.Group) -> None:
        """From the arguments of the model's call. Checks them, and makes no collective."""
        self.labels: Tensor = call["labels"]
        if self.labels.dim() != 2 or self.labels.is_floating_point():
            raise ValueError(f"labels must be integers [b, s], got {self.labels.dtype} {tuple(self.labels.shape)}")
        self.mask = self.labels != IGNORE_LABEL
        if call.get("loss_mask") is not None:
            check_like("loss_mask", call["loss_mask"], "labels", self.labels, floating=False)
            self.mask &= call["loss_mask"] != 0
        elif self.mask.all():
            warn_once("The model got no loss_mask= and no label of -100, so the KL covers every token, padding too.")
        outside = self.labels[self.mask & ((self.labels < 0) | (self.labels >= vocab_size))]
        if len(outside):
            raise ValueError(f"label {outside[0].item()} is outside the vocabulary of {vocab_size} tokens")
        self.ref_logprobs, self.sampler_logprobs = (self._logprobs(name, call.get(name)) for name in EXTRA_ARGUMENTS)

        packed, boundaries = call.get("packed_seq_params"), None
        if packed is not None and packed.qkv_format == "thd":
            boundaries = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
            if getattr(packed, "local_cp_size", None) is not None:
                raise ValueError("dynamic context parallelism isn't supported: use one context-parallel size")
        self.sequences = Sequences.of(self.labels, boundaries, cp_group)

    def _logprobs(self, name: str, values: Tensor | None) -> Tensor | None:
        check_like(name, values, "labels", self.labels)
        if values is None:
            return None
        values = torch.where(self.mask, values.detach().float(), 0)
        missing = values[~values.isfinite() | (values == _PLACEHOLDER)]
        if len(missing):
            raise ValueError(f"{name} holds {missing[0].item()} at a scored token: mask the token, or recompute it")
        return values

    def penalize_rewards(self, rewards: Tensor) -> Tensor:
        """Per-sequence `rewards` [n], less the KL if it is placed in the reward per sequence."""
        if self.reward_penalty is None:
            return rewards
        check_like("rewards", rewards, "the list of sequences", self.reward_penalty, floating=False)
        self.penalty_pending = False
        return rewards - self.reward_penalty

    def penalize_advantages(self, advantages: Tensor) -> Tensor:
        """Per-token `advantages` [b, s] or [b, 1], less the KL if it is placed in them or in the reward per token."""
        if self.advantage_penalty is None:
            return advantages
        self.penalty_pending = False
        return advantages - self.advantage_penalty

    def aggregate(self, per_token: Tensor) -> tuple[Tensor, Tensor]:
        """The (loss, num_tokens) for `loss_func` to return, so that the step's loss is the global aggregate."""
        num_tokens = self.mask.sum().int()
        return weighted_sum(per_token, self.weights) * self.scale.factor(num_tokens), num_tokens


@dataclasses.dataclass
class MiniBatch:
    """One optimizer step's share of a rollout batch. `microbatches` is empty except on the last pipeline stage."""

    replay: Replay
    microbatches: list[MicroBatch]
    num_tokens: int = 0
    num_sequences: int = 0
