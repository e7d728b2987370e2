"""What a back end computes on one shard of the vocabulary. No back end communicates.

Let x be a row of logits, r the reference's row, t the temperature, and z = (x - maximum) / t. `shard_stats` reduces
the row to those of these statistics that `Targets.statistics` names. The maximum and the sums leave the label out:

    maximum = max x        total = sum e^z        target = x[label], or 0 on other shards
    moment = sum e^z z     gap = sum e^z (x - r)  ref_maximum, ref_total, ref_target: the same for r

`merge` takes every shard's statistics. It gives logprob, entropy and KL (see ops/softmax.py and ops/divergences.py),
and saves what `SAVED` names. `shard_grad` needs only the row and those. For upstream gradients g, h and k of the three:

    dx = p (-g - h (log p + entropy) + k ((x - r) / t - mean_gap)) / t           off the label
    dx = (g rest_share + p (-h (logprob + entropy) + k label_gap)) / t           at the label

A sampled estimator depends on the logprob alone, so its k folds into g, times the estimator's slope.

With a soft cap c, every x above is c tanh(x / c) of the stored logit, and dx is multiplied by 1 - tanh(x / c)^2.
The reference's logits may have a cap of their own.

A row's results depend on that row alone: not on the other rows, and not on the number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_kl.ops.divergences import divergence_of

IGNORE_LABEL = -100
LOWEST = torch.finfo(torch.float32).min  # stands in for the maximum of no logits, where -inf would give NaN

SAVED = (
    "maximum",  # of the whole row, the label included
    "log_total",
    "logprob",
    "rest_share",  # 1 - p of the label
    "entropy",
    "slope",  # of a sampled estimator
    "mean_gap",  # E_p[(x - r) / t]
    "label_gap",  # the label's (x - r) / t, less that mean
)


class Targets(NamedTuple):
    """What to score in T rows, and where this shard lies in the vocabulary. Tensors are contiguous, [T]."""

    labels: Tensor
    vocab_size: int
    start: int = 0  # the token id of the shard's first column
    mask: Tensor | None = None
    temperatures: Tensor | None = None
    temperature: float = 1.0  # used when there are no per-token temperatures
    softcap: float | None = None
    ref_softcap: float | None = None
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    estimator: str | None = None  # canonical
    entropy: bool = False
    backend: str = "auto"

    def live(self) -> Tensor:
        """The effective mask."""
        scored = self.labels != IGNORE_LABEL
        return scored if self.mask is None else scored & (self.mask != 0)

    def columns(self, width: int) -> int:
        """How many of the shard's `width` columns are real tokens, not padding."""
        return max(0, min(width, self.vocab_size - self.start))

    def label_columns(self, width: int) -> Tensor:
        """Each label's column in the shard, or -1 where the shard doesn't have it."""
        column = self.labels.long() - self.start
        return torch.where((column >= 0) & (column < self.columns(width)), column, -1)

    def inverse_temperature(self) -> Tensor:
        if self.temperatures is None:
            return torch.full_like(self.labels, 1 / self.temperature, dtype=torch.float32)
        return 1 / self.temperatures.float()

    def statistics(self) -> tuple[str, ...]:
        """The statistics that the results need, in the order of the rows that hold them."""
        of_entropy = ("moment",) if self.entropy else ()
        of_divergence = divergence_of(self.estimator).statistics if self.estimator else ()
        return ("maximum", "total", "target", *of_entropy, *of_divergence)

    def empty_stats(self) -> Tensor:
        return self.labels.new_empty(len(self.statistics()), self.labels.shape[0], dtype=torch.float32)

    def for_backward(self) -> "Targets":
        """Without what only the merge reads, so that callers may reuse those tensors."""
        return self._replace(ref_logprobs=None, old_logprobs=None)


class Merged(NamedTuple):
    """Each is [T] and 0 where masked, except that `saved` has a row for each name in `SAVED`."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    live: Tensor
    saved: Tensor


class Upstream(NamedTuple):
    """The gradients [T] of the results, with any stride. None stands for 0."""

    logprobs: Tensor | None
    entropy: Tensor | None
    kl: Tensor | None


def empty_merged(stats: Tensor) -> Merged:
    rows = stats.shape[-1]
    return Merged(
        logprobs=stats.new_empty(rows),
        entropy=stats.new_empty(rows),
        kl=stats.new_empty(rows),
        live=stats.new_empty(rows, dtype=torch.bool),
        saved=stats.new_empty(len(SAVED), rows),
    )


def by_name(names: Sequence[str], rows: Tensor) -> dict[str, Tensor]:
    """Views of `rows` [..., len(names), T]."""
    return dict(zip(names, rows.unbind(-2), strict=True))


class Kernels(Protocol):
    """A back end's module. Logits are [A, B, V] with any strides, A * B = T, so that views need no copy."""

    def shard_stats(self, targets: Targets, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
        """fp32 [statistics, T]. Masked rows hold anything."""

    def merge(self, targets: Targets, *, stats: Tensor) -> Merged:
        """From [tp, statistics, T]. Off the CPU it also asserts that labels and temperatures are valid."""

    def shard_grad(
        self, targets: Targets, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor,
        upstream: Upstream,
    ) -> None:  # fmt: skip
        """Write the gradient to `out`, which may be `logits`. Masked rows and padding get zeros."""
