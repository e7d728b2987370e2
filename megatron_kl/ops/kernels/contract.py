"""What a back end computes on one shard of the vocabulary. No back end communicates.

Let x be a row of logits, r the reference's row, t the temperature, and z = (x - maximum) / t. `shard_stats` reduces
the row to those of these statistics that `Request.statistics` names. The maximum and the sums leave the label out:

    maximum = max x        total = sum e^z        target = x[label], or 0 on other shards
    moment = sum e^z z     gap = sum e^z d, where d = (x - maximum) - (r - ref_maximum)
    ref_maximum, ref_total, ref_target, ref_gap: with x and r exchanged

`merge` takes every shard's statistics. It gives logprob, entropy and KL (see ops/softmax.py and ops/dense.py), and
saves what `saved_names` names. The JSD then takes a second round, because M = beta q + (1 - beta) p depends on both
normalisers. `shard_mixture` reads the rows again, and leaves the label out again:

    mixture = sum p log(p / M)        ref_mixture = sum q log(q / M)

`shard_grad` needs only the rows and what was saved. For upstream gradients g, h, k and n of the logprob, the entropy,
the KL and the normaliser log sum e^(x / t):

    dx = (p (n - g - h (log p + entropy)) + k term) / t                        off the label
    dx = (g off_label_share + p (n - h (logprob + entropy)) + k term) / t      at the label

    term          off the label                             at the label
    gap           p (d / t - mean_gap)                      p label_gap
    reference     p - q                                     ref_off_label_share - off_label_share
    mixture       (1 - beta) p (log(p / M) - mean_gap)      (1 - beta) p label_gap

There d is from the whole rows' maxima. Taking x - r first would round it to the size of any offset between the two.

A sampled estimator depends on the logprob alone, so its k folds into g, times the estimator's slope.

The columns in `Request.omitted` count as -inf in the statistics, and `shard_grad` may write anything to them. They are
a top-k reference's, so the sums are those of its tail. gathered_contract.py has the rest.

With a soft cap c, every x above is c tanh(x / c) of the stored logit, and dx is multiplied by 1 - tanh(x / c)^2.
The reference's logits may have a cap of their own.

A row's results depend on that row alone: not on the other rows, and not on the number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_kl.ops.request import Request

LOWEST = torch.finfo(torch.float32).min  # stands in for the maximum of no logits, where -inf would give NaN
NO_COLUMN = torch.iinfo(torch.int32).max

SAVED = (
    "maximum",  # of the whole row, the label included
    "log_total",
    "logprob",
    "off_label_share",  # 1 - p of the label
    "entropy",
    "slope",  # of a sampled estimator
    "mean_gap",  # E_p[d / t], or E_p[log(p / M)]
    "label_gap",  # the label's own, less that mean
)
SAVED_OF_REFERENCE = ("ref_maximum", "ref_log_total", "ref_logprob", "ref_off_label_share")  # if it has logits
MIXTURE = ("mixture", "ref_mixture")


def needs(request: Request) -> tuple[str, ...]:
    """Return what a back end must offer for `request`."""
    for_mixture = MIXTURE if request.term() == "mixture" else ()
    for_omitted = () if request.omitted is None else ("omitted",)
    return (*request.statistics(), *for_mixture, *for_omitted)


def saved_names(request: Request) -> tuple[str, ...]:
    """Return the names of the rows of `Merged.saved`."""
    return SAVED if request.term() is None else SAVED + SAVED_OF_REFERENCE


def empty_stats(request: Request) -> Tensor:
    return request.labels.new_empty(len(request.statistics()), request.labels.shape[0], dtype=torch.float32)


def empty_mixture(request: Request) -> Tensor:
    return request.labels.new_empty(len(MIXTURE), request.labels.shape[0], dtype=torch.float32)


class Merged(NamedTuple):
    """Each is [T] and 0 where masked, except that `saved` has a row for each name of `saved_names`."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    live: Tensor
    saved: Tensor


class Upstream(NamedTuple):
    """These are the gradients [T] of the results, with any stride. None stands for 0."""

    logprobs: Tensor | None
    entropy: Tensor | None
    kl: Tensor | None
    normalizer: Tensor | None = None


def empty_merged(request: Request, stats: Tensor) -> Merged:
    rows = stats.shape[-1]
    return Merged(
        logprobs=stats.new_empty(rows),
        entropy=stats.new_empty(rows),
        kl=stats.new_empty(rows),
        live=stats.new_empty(rows, dtype=torch.bool),
        saved=stats.new_empty(len(saved_names(request)), rows),
    )


def by_name(names: Sequence[str], rows: Tensor) -> dict[str, Tensor]:
    """Views of `rows` [..., len(names), T]."""
    return dict(zip(names, rows.unbind(-2), strict=True))


class Kernels(Protocol):
    """A back end has these functions. Logits are [A, B, V] with any strides, A * B = T, so that views need no copy.

    The reference's may have more or less padding than the policy's.
    """

    def shard_stats(self, request: Request, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
        """Return fp32 [statistics, T]. Masked rows hold anything."""

    def merge(self, request: Request, *, stats: Tensor) -> Merged:
        """Merge [tp, statistics, T]. Off the CPU it also asserts that labels and temperatures are valid."""

    def shard_mixture(self, request: Request, *, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
        """Return fp32 [MIXTURE, T]. Masked rows hold anything."""

    def shard_grad(
        self, request: Request, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor,
        upstream: Upstream,
    ) -> None:  # fmt: skip
        """Write the gradient to `out`, which may be `logits`. Masked rows and padding get zeros."""
