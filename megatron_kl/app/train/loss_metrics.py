"""Sum the metrics of a step's training passes: the policy loss, the entropy and the share of clipped tokens."""

from typing import NamedTuple

from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.step.microbatch import Current
from megatron_kl.rl.aggregation import weighted_sum
from megatron_kl.rl.meters import Totals, flattened
from megatron_kl.rl.policy_loss import is_clipped


class _LossTerms(NamedTuple):
    loss: Tensor
    weights: Tensor
    mask: Tensor
    entropy: Tensor
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor


class LossMetrics:
    """A micro-batch only leaves its tensors here, so that the launches don't grow with the micro-batches."""

    def __init__(self, group: groups.Group, *, clip_low: float, clip_high: float) -> None:
        self._totals = Totals(["policy_loss", "entropy", "clipped", "tokens"], group)
        self._clip_low = clip_low
        self._clip_high = clip_high
        self._taken: list[_LossTerms] = []

    def add(self, micro: Current, *, loss: Tensor, advantages: Tensor) -> None:
        """Call this on one of the ranks that hold the micro-batch's tokens."""
        assert micro.entropy is not None
        tokens = _LossTerms(
            loss=loss.detach(),
            weights=micro.weights,
            mask=micro.mask,
            entropy=micro.entropy.detach(),
            logprobs=micro.logprobs.detach(),
            old_logprobs=micro.old_logprobs,
            advantages=advantages,
        )
        self._taken.append(tokens)

    def reduce(self) -> dict[str, float]:
        """Return the sums over all ranks. It starts again from nothing."""
        if self._taken:
            tokens = _LossTerms._make(flattened(parts) for parts in zip(*self._taken, strict=True))
            self._taken = []
            clipped = is_clipped(
                tokens.logprobs, tokens.old_logprobs, tokens.advantages, self._clip_low, self._clip_high
            )
            self._totals.add(
                policy_loss=weighted_sum(tokens.loss.double(), tokens.weights),
                entropy=tokens.entropy,
                clipped=clipped & tokens.mask,
                tokens=tokens.mask,
            )
        return self._totals.reduce()
