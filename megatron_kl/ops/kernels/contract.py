"""What a back end computes on one shard of the vocabulary. No back end communicates.

Let x be a row of logits, r the reference's row, t the temperature, and z = (x - maximum) / t. `shard_stats` reduces
the row to those of these statistics that `Targets.statistics` names. The maximum and the sums leave the label out:

    maximum = max x        total = sum e^z        target = x[label], or 0 on other shards
    moment = sum e^z z     gap = sum e^z (x - r)  ref_maximum, ref_total, ref_target, ref_gap: with x and r exchanged

`merge` takes every shard's statistics. It gives logprob, entropy and KL (see ops/softmax.py and ops/dense.py), and
saves what `Targets.saved` names. The JSD then takes a second round, because M = beta q + (1 - beta) p depends on both
normalisers. `shard_mixture` reads the rows again, and leaves the label out again:

    mixture = sum p log(p / M)        ref_mixture = sum q log(q / M)

`shard_grad` needs only the rows and what was saved. For upstream gradients g, h, k and n of the logprob, the entropy,
the KL and the normaliser log sum e^(x / t):

    dx = (p (n - g - h (log p + entropy)) + k term) / t                        off the label
    dx = (g rest_share + p (n - h (logprob + entropy)) + k term) / t           at the label

    term          off the label                             at the label
    gap           p ((x - r) / t - mean_gap)                p label_gap
    reference     p - q                                     ref_rest_share - rest_share
    mixture       (1 - beta) p (log(p / M) - mean_gap)      (1 - beta) p label_gap

A sampled estimator depends on the logprob alone, so its k folds into g, times the estimator's slope.

The columns in `Targets.omitted` count as -inf in the statistics, and `shard_grad` may write anything to them. They are
a top-k reference's, so the sums are those of its tail. ops/gathered deals with them, and with every other id.

With a soft cap c, every x above is c tanh(x / c) of the stored logit, and dx is multiplied by 1 - tanh(x / c)^2.
The reference's logits may have a cap of their own.

A row's results depend on that row alone: not on the other rows, and not on the number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_kl.ops.divergences import DEFAULT_BETA, Dense, divergence_of

IGNORE_LABEL = -100
LOWEST = torch.finfo(torch.float32).min  # stands in for the maximum of no logits, where -inf would give NaN
NO_COLUMN = torch.iinfo(torch.int32).max

SAVED = (
    "maximum",  # of the whole row, the label included
    "log_total",
    "logprob",
    "rest_share",  # 1 - p of the label
    "entropy",
    "slope",  # of a sampled estimator
    "mean_gap",  # E_p[(x - r) / t], or E_p[log(p / M)]
    "label_gap",  # the label's own, less that mean
)
SAVED_OF_REFERENCE = ("ref_maximum", "ref_log_total", "ref_logprob", "ref_rest_share")  # where the gradient has q in it
MIXTURE = ("mixture", "ref_mixture")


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
    jsd_beta: float = DEFAULT_BETA
    # int32 [T, K]: columns of the shard or past its end, ascending. The label's is among them, and NO_COLUMN is last.
    omitted: Tensor | None = None
    top_k: int = 0
    notice: str | None = None  # a warning about the call, which compiled code can give only from inside an operator

    def live(self) -> Tensor:
        """The effective mask."""
        scored = self.labels != IGNORE_LABEL
        return scored if self.mask is None else scored.logical_and_(self.mask)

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

    def term(self) -> str | None:
        """The dense divergence's term of the gradient."""
        divergence = divergence_of(self.estimator) if self.estimator else None
        return divergence.term if isinstance(divergence, Dense) else None

    def needs(self) -> tuple[str, ...]:
        """What a back end must offer."""
        of_mixture = MIXTURE if self.term() == "mixture" else ()
        of_omitted = () if self.omitted is None else ("omitted",)
        return (*self.statistics(), *of_mixture, *of_omitted)

    def saved(self) -> tuple[str, ...]:
        """The rows of `Merged.saved`."""
        return SAVED if self.term() in (None, "gap") else SAVED + SAVED_OF_REFERENCE

    def empty_mixture(self) -> Tensor:
        return self.labels.new_empty(len(MIXTURE), self.labels.shape[0], dtype=torch.float32)

    def empty_stats(self) -> Tensor:
        return self.labels.new_empty(len(self.statistics()), self.labels.shape[0], dtype=torch.float32)

    def for_backward(self) -> "Targets":
        """Without what only the forward pass reads, so that callers may reuse those tensors."""
        return self._replace(ref_logprobs=None, old_logprobs=None, omitted=None)


class Merged(NamedTuple):
    """Each is [T] and 0 where masked, except that `saved` has a row for each name of `Targets.saved`."""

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
    normalizer: Tensor | None = None


def empty_merged(targets: Targets, stats: Tensor) -> Merged:
    rows = stats.shape[-1]
    return Merged(
        logprobs=stats.new_empty(rows),
        entropy=stats.new_empty(rows),
        kl=stats.new_empty(rows),
        live=stats.new_empty(rows, dtype=torch.bool),
        saved=stats.new_empty(len(targets.saved()), rows),
    )


def by_name(names: Sequence[str], rows: Tensor) -> dict[str, Tensor]:
    """Views of `rows` [..., len(names), T]."""
    return dict(zip(names, rows.unbind(-2), strict=True))


class Kernels(Protocol):
    """A back end's module. Logits are [A, B, V] with any strides, A * B = T, so that views need no copy.

    The reference's may have more or less padding than the policy's.
    """

    def shard_stats(self, targets: Targets, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
        """fp32 [statistics, T]. Masked rows hold anything."""

    def merge(self, targets: Targets, *, stats: Tensor) -> Merged:
        """From [tp, statistics, T]. Off the CPU it also asserts that labels and temperatures are valid."""

    def shard_mixture(self, targets: Targets, *, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
        """fp32 [MIXTURE, T]. Masked rows hold anything."""

    def shard_grad(
        self, targets: Targets, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor,
        upstream: Upstream,
    ) -> None:  # fmt: skip
        """Write the gradient to `out`, which may be `logits`. Masked rows and padding get zeros."""
