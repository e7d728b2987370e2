"""Draw random sets of token ids: a teacher's top k, and the keep sets of truncated sampling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_TOP_MASS = 0.95
_TOP_SPREAD = 2.0
# The sizes of keep sets are log-normal, with the far end cut off. At a mean of 16 these two give what a small model
# sampled at top-p 0.95: a median of 2, over a third with one id, and the largest near 600.
_SIZE_SPREAD = 2.6
_MOST_DEVIATIONS = 2.5


class TopK(NamedTuple):
    """A TopK holds ids and logprobs [T, K], best first."""

    ids: Tensor
    logprobs: Tensor


class RandomKeepSets(NamedTuple):
    """RandomKeepSets hold flat ids, and T + 1 offsets."""

    ids: Tensor
    offsets: Tensor

    def lists(self) -> tuple[Tensor, ...]:
        return self.ids.split(self.offsets.diff().tolist())

    def summary(self) -> str:
        sizes = self.offsets.diff().float()
        return (
            f"The keep sets have {sizes.mean():.1f} ids on average. The median is {sizes.median():.0f}, "
            f"the largest has {sizes.max():.0f}, and {(sizes == 1).float().mean():.0%} have one."
        )


def _distinct_ids(labels: Tensor, places: Tensor, vocab: int) -> Tensor:
    """Return the id at each place of a label's set. Place 0 is the label, and the others are drawn at random."""
    order = torch.randperm(vocab, device=labels.device)
    return order[(order.argsort()[labels] + places) % vocab]


def top_k(labels: Tensor, *, k: int, vocab: int) -> TopK:
    places = torch.arange(k, device=labels.device)
    logits = _TOP_SPREAD * torch.randn(len(labels), k, device=labels.device)
    logprobs = logits.sort(descending=True).values.log_softmax(1) + math.log(_TOP_MASS)
    return TopK(ids=_distinct_ids(labels[:, None], places, vocab), logprobs=logprobs)


def keep_sets(labels: Tensor, *, mean_size: int, vocab: int) -> RandomKeepSets:
    """The mean is exact, unless a set would outgrow the vocabulary."""
    tokens = len(labels)
    deviations = torch.randn(tokens, dtype=torch.float64, device=labels.device).clamp(max=_MOST_DEVIATIONS)
    shares = (_SIZE_SPREAD * deviations).softmax(0)
    # Rounding the running total, and not each size, keeps the sum.
    others = (shares.cumsum(0) * tokens * (mean_size - 1)).round().long()
    sizes = (1 + others.diff(prepend=others.new_zeros(1))).clamp(max=vocab)
    offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    rows = torch.repeat_interleave(sizes)
    places = torch.arange(len(rows), device=labels.device) - offsets[rows]
    return RandomKeepSets(ids=_distinct_ids(labels[rows], places, vocab), offsets=offsets)
