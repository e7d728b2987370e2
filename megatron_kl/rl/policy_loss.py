"""Compute the clipped policy-gradient loss, and the correction for a sampler that differs from the trainer."""

import dataclasses
from typing import get_args

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_number
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.rl.sequences import Sequences
from megatron_kl.settings import Correction


def check_broadcasts(name: str, other: Tensor, logprobs: Tensor) -> None:
    """Raise unless `other` has the shape of `logprobs`, or sizes of 1 in it."""
    sizes = zip(other.shape, logprobs.shape, strict=False)
    if other.dim() not in (0, logprobs.dim()) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} has shape {tuple(other.shape)}, but logprobs has {tuple(logprobs.shape)}")


def clipped_policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    *,
    dual_clip: float | None = None,
) -> Tensor:
    """Return PPO's loss max(-A r, -A clip(r, 1 - clip_low, 1 + clip_high)) by token; r = e^(logprobs - old_logprobs).

    Where A < 0, that has no bound in r. `dual_clip`, above 1, caps r there, and a capped token has no gradient.

    The other tensors have the shape of `logprobs`, or sizes of 1 in it. Gradient flows to `logprobs` alone.
    """
    check_broadcasts("old_logprobs", old_logprobs, logprobs)
    check_broadcasts("advantages", advantages, logprobs)
    ratio = (logprobs - old_logprobs.detach()).clamp(max=MAX_EXPONENT).exp()
    if dual_clip is not None:
        if check_number("dual_clip", dual_clip) <= 1:
            raise ValueError(f"dual_clip caps the ratio, so it must be above 1, got {dual_clip}")
        ratio = torch.where(advantages < 0, ratio.clamp(max=dual_clip), ratio)
    cost = -advantages.detach()
    loss = cost * ratio
    clipped = cost * ratio.detach().clamp(1 - clip_low, 1 + clip_high)
    # The same as the maximum of the two, in half the launches: where the clip wins, it is a constant.
    return torch.where(clipped > loss, clipped, loss)


def is_clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Mark where the clip removes a token's gradient: the ratio is past the bound that its advantage pushes it to."""
    ratio = (logprobs.detach() - old_logprobs.detach()).exp()
    return torch.where(advantages > 0, ratio > 1 + clip_high, (advantages < 0) & (ratio < 1 - clip_low))


@dataclasses.dataclass(frozen=True)
class ImportanceSampling:
    """ImportanceSampling gives weights w = trainer's probability / sampler's, of each token or of its whole sequence.

    "truncate" caps w at `threshold`. "mask" sets it to 0 outside [1 / threshold, threshold].
    """

    mode: str
    threshold: float = 2.0

    def __post_init__(self) -> None:
        check_choice("importance_sampling", self.mode, get_args(Correction))
        if check_number("the importance threshold", self.threshold) < 1:
            raise ValueError(f"the importance threshold must be at least 1, got {self.threshold}")

    def weights(self, log_ratio: Tensor, mask: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Return the detached weights [b, s], 0 where masked, and which of them the threshold changed."""
        log_ratio = torch.where(mask, log_ratio.detach(), 0)
        if self.mode.startswith("sequence"):
            log_ratio = sequences.spread(sequences.sum(log_ratio))
        ratio = log_ratio.clamp(max=MAX_EXPONENT).exp()
        if self.mode.endswith("truncate"):
            clipped = ratio > self.threshold
            weights = ratio.clamp(max=self.threshold)
        else:
            clipped = (ratio > self.threshold) | (ratio < 1 / self.threshold)
            weights = ratio.masked_fill(clipped, 0)
        return torch.where(mask, weights, 0), clipped & mask
