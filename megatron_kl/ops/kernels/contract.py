"""What a back end computes on one shard of the vocabulary. No back end communicates.

With x a row of logits, t its temperature and z = (x - m) / t, `shard_stats` reduces the row to

    m = max x        s = sum e^z        target = x[label], or 0 on other shards        u = sum e^z z

and for the exact KL, with r the reference's row, also to its m and s, and to w = sum e^z (x - r) / t.
`merge` takes every shard's numbers. With M the largest m, and a = e^((m - M) / t) for each shard:

    S = sum a s                                   logprob = (target - M) / t - log S
    entropy = log S - sum a (u + s (m - M) / t) / S
    KL = sum a w / S - (M - M_ref) / t - (log S - log S_ref)

`shard_grad` needs only the row and what `merge` saved. For upstream gradients g, h and k of those three:

    dx = (g onehot + p (-g - h (log p + entropy) + k (log p - log q - KL))) / t

A sampled estimator depends on the logprob alone, so its k folds into g, times the estimator's slope.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

IGNORE_LABEL = -100
LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
LOWEST = -3.4028234663852886e38  # stands in for the maximum of no logits, where -inf would give NaN

# Rows of the statistics: m, s, target, u, then the reference's m and s, and w.
SAMPLED_STATS, FULL_STATS = 4, 7
# Rows saved for backward: M, log S, entropy, the estimator's slope (or the exact KL), M_ref, log S_ref.
SAVED = 6


class Targets(NamedTuple):
    """What to score in T rows, and where this shard lies in the vocabulary. Tensors are contiguous, [T]."""

    labels: Tensor
    mask: Tensor | None
    temperatures: Tensor | None
    temperature: float  # used when there are no per-token temperatures
    start: int  # the token id of the shard's first column
    vocab_size: int
    estimator: str | None  # canonical
    entropy: bool
    backend: str

    def live(self) -> Tensor:
        """The effective mask."""
        scored = self.labels != IGNORE_LABEL
        return scored if self.mask is None else scored & (self.mask != 0)

    def columns(self, width: int) -> int:
        """How many of the shard's `width` columns are real tokens, not padding."""
        return max(0, min(width, self.vocab_size - self.start))

    def take(self, rows: slice | Tensor) -> "Targets":
        mask, temperatures = take(self.mask, rows), take(self.temperatures, rows)
        return Targets(self.labels[rows], mask, temperatures, *self[3:])


def take(tensor: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[rows]


Merged = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Backend(Protocol):
    """Logits are [A, B, V] with any strides, A * B = T, so that slices and transposes need no copy."""

    def shard_stats(self, targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
        """fp32 [4 or 7, T]. Masked rows hold anything."""

    def merge(self, targets: Targets, stats: Tensor, ref_logprobs: Tensor | None, old: Tensor | None) -> Merged:
        """From [tp, 4 or 7, T]: logprobs, entropy, KL and effective mask, each [T], and the saved [6, T]."""

    def shard_grad(
        self,
        targets: Targets,
        out: Tensor,
        logits: Tensor,
        ref_logits: Tensor | None,
        saved: Tensor,
        grad_logprobs: Tensor | None,
        grad_entropy: Tensor | None,
        grad_kl: Tensor | None,
    ) -> None:
        """Write the gradient to `out`, which may be `logits`. Masked rows and padding get zeros."""
