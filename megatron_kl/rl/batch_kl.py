"""Estimate a batch's KL from its sampled tokens, over all ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.ops.divergences import LOW_VAR_CAP

_MOST_WAITING = 2**20  # tokens that are kept before they are summed, at 40 bytes each
_K1_MARGIN = 4.0  # standard errors of k1 by which the true KL may lie below it


class Moments(NamedTuple):
    total: float
    sequence_means: float  # of each sequence's mean
    squares: float
    sizes: float  # of |x|


class Mean(NamedTuple):
    value: float
    error: float  # its standard error

    def is_below_zero(self, *, errors: float) -> bool:
        return self.value + errors * self.error < 0


class BatchKL(NamedTuple):
    """A BatchKL holds a whole batch's sums. Without log ratios, `k1` and `k3` take the observed values for them."""

    tokens: float
    sequences: float
    squared_shares: float  # of 1 / (the tokens in the token's sequence)
    has_log_ratios: bool
    observed: Moments
    weighted: Moments  # the observed values times their importance ratios, which are in k1 and k3 too
    k1: Moments
    k3: Moments  # capped as low_var_kl is

    def mean(self, moments: Moments, unit: str) -> Mean:
        spread = math.sqrt(max(moments.squares - moments.total * moments.total / self.tokens, 0) / self.tokens)
        if unit == "sequence_mean":
            return Mean(
                moments.sequence_means / self.sequences, spread * math.sqrt(self.squared_shares) / self.sequences
            )
        count = self.tokens if unit == "token" else self.sequences
        return Mean(moments.total / count, spread * math.sqrt(self.tokens) / count)

    @property
    def observed_is_signed(self) -> bool:
        """Return whether more than rounding lies below 0. Of the sampled estimators, only k1 does that."""
        return self.observed.sizes > 1.01 * self.observed.total

    def true_kl(self, unit: str) -> float:
        """Estimate it with little noise and bias, as max(mean of min(k3, 10), mean of k1 - 4 standard errors).

        With d = log p - log q, k1 = d has a relative noise of sqrt(2 / (KL tokens)), and k3 = e^-d - 1 + d one of
        about sqrt(2 / tokens). But k3 owes a part of its mean to tokens that the policy has all but dropped: a batch
        reads low without one, and far too high with one. The cap removes the second fault. k1 has no such tail, and
        is precise where the KL is large, so it bounds the first.
        """
        k1 = self.mean(self.k1, unit)
        if not math.isfinite(k1.value):
            return math.nan
        return max(self.mean(self.k3, unit).value, k1.value - _K1_MARGIN * k1.error)


class ObservedTokens:
    """This holds a rank's part of a batch. A micro-batch costs one copy, and the sums are taken for many at once."""

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []  # each [5, tokens]
        self._num_waiting = 0
        self._sums: list[Tensor] = []
        self._has_log_ratios = False

    def add(
        self, *, kl: Tensor, mask: Tensor, seq_tokens: Tensor, log_ratio: Tensor | None, importance_ratio: Tensor | None
    ) -> None:
        """Add tensors that are all of one shape. They are copied, so the caller may use its tensors again."""
        rows = [mask, seq_tokens, kl, kl if log_ratio is None else log_ratio]
        rows.append(torch.ones_like(kl) if importance_ratio is None else importance_ratio)
        copy = torch.empty(len(rows), *kl.shape, dtype=torch.float64, device=kl.device)
        with torch.no_grad():
            torch.stack(rows, out=copy)
        self._waiting.append(copy.view(len(rows), kl.numel()))
        self._num_waiting += kl.numel()
        self._has_log_ratios |= log_ratio is not None
        if self._num_waiting >= _MOST_WAITING:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        if self._waiting:
            self._sums.append(_batch_sums(torch.cat(self._waiting, 1)))
        self._waiting = []
        self._num_waiting = 0

    def sums(self, device: torch.device) -> Tensor:
        """Return this rank's sums [5, 4], also if it has observed nothing."""
        self._sum_waiting()
        sums = torch.zeros(5, 4, dtype=torch.float64, device=device)
        for part in self._sums:
            sums += part.to(device)
        sums[0, 3:].fill_(self._has_log_ratios)
        return sums


def reduce_batches(observed: Sequence[ObservedTokens], group: groups.Group) -> list[BatchKL]:
    """Sum each of these over `group`, all in one all-reduce."""
    sums = torch.stack([each.sums(groups.device_for(group)) for each in observed])
    return [_from_sums(rows) for rows in groups.all_reduce(sums, group).tolist()]


def _from_sums(rows: list[list[float]]) -> BatchKL:
    counts, observed, weighted, k1, k3 = rows
    tokens, sequences, squared_shares, ranks_with_log_ratios = counts
    if math.isfinite(sequences) and math.isclose(sequences, round(sequences), rel_tol=1e-9):
        sequences = round(sequences)  # the shares' rounding depends on the layout
    return BatchKL(
        tokens=tokens,
        sequences=sequences,
        squared_shares=squared_shares,
        has_log_ratios=ranks_with_log_ratios > 0,
        observed=Moments(*observed),
        weighted=Moments(*weighted),
        k1=Moments(*k1),
        k3=Moments(*k3),
    )


def _batch_sums(rows: Tensor) -> Tensor:
    """Return sums [5, 4]: a row of counts, and a row for each of the `Moments` of `BatchKL`."""
    mask, seq_tokens, kl, log_ratio, weight = rows
    live = mask != 0
    share = torch.where(live, 1 / seq_tokens, 0)
    k3 = (weight * (torch.expm1(-log_ratio) + log_ratio)).clamp(0, LOW_VAR_CAP)
    values = torch.where(live, torch.stack([kl, weight * kl, weight * log_ratio, k3]), 0)
    counts = torch.stack([live.double(), share, share * share, torch.zeros_like(share)]).sum(1)
    moments = [values.sum(1), (values * share).sum(1), values.square().sum(1), values.abs().sum(1)]
    return torch.cat([counts[None], torch.stack(moments, 1)])
