"""The divergences between two whole distributions, from the shards' statistics. Tensors are [T], or [tp, T].

Each formula gives the value, and what the backward pass needs by the names in kernels/contract.py.
Only rounding makes a value negative, so it is clamped at 0 and its gradient isn't.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.softmax import Softmax, combine, ordered_sum_, weighted

Named = Mapping[str, Tensor]
Outcome = tuple[Tensor, dict[str, Tensor]]
_FLOOR = -200.0  # of a logprob: its probability is 0, and its difference from another is never NaN


class _Gaps(NamedTuple):
    """A gap is the difference of the two models' exponents at a token. They are weighted as in `Softmax`."""

    kl: Tensor
    sum_off_label: Tensor
    at_label: Tensor


def _reference(stats: Named, inverse_temperature: Tensor) -> Softmax:
    return combine(
        maxima=stats["ref_maximum"],
        totals=stats["ref_total"],
        label_logits=stats["ref_target"],
        inverse_temperature=inverse_temperature,
    )


def _saved_of(reference: Softmax) -> dict[str, Tensor]:
    return {
        "ref_maximum": reference.maximum,
        "ref_log_total": reference.log_total,
        "ref_logprob": reference.label_exponent - reference.log_total,
        "ref_off_label_share": reference.off_label / reference.total,
    }


def _kl(first: Softmax, second: Softmax, *, gaps: Tensor, totals: Tensor, inverse_temperature: Tensor) -> _Gaps:
    """KL(first || second) = E_first[gap] - log(S_first / S_second), with gap = ((x - M_first) - (r - M_second)) / t.

    `gaps` and `totals` are each shard's sums, from its own maxima. No logit meets one of the other model before both
    have lost their maxima, so an offset between the two costs no digits.
    """
    from_row_maxima = gaps + weighted(totals, first.drops - second.drops)
    sum_off_label = ordered_sum_(weighted(first.factors, from_row_maxima), 0) * inverse_temperature
    at_label = ((first.target - first.maximum) - (second.target - second.maximum)) * inverse_temperature
    # Each term is as small as 1 - p where both models are near certain of the label.
    mean = (sum_off_label + weighted(first.label_weight, at_label)) / first.total
    value = mean - _log_ratio_of_totals(first, second)
    return _Gaps(kl=value.clamp(min=0), sum_off_label=sum_off_label, at_label=at_label)


def _log_ratio_of_totals(first: Softmax, second: Softmax) -> Tensor:
    """Return log(S_first / S_second). The difference of the two logarithms would have the rounding of their size."""
    excess = (first.off_label - second.off_label) + (first.label_weight - second.label_weight)
    return (excess.abs() / torch.minimum(first.total, second.total)).log1p().copysign(excess)


def reverse_kl(policy: Softmax, stats: Named, inverse_temperature: Tensor) -> Outcome:
    """sum p (log p - log q). Its gradient for x is p (gap - E_p[gap]) / t."""
    reference = _reference(stats, inverse_temperature)
    gaps = _kl(policy, reference, gaps=stats["gap"], totals=stats["total"], inverse_temperature=inverse_temperature)
    saved = {
        **_saved_of(reference),
        "mean_gap": (gaps.sum_off_label + weighted(policy.label_weight, gaps.at_label)) / policy.total,
        "label_gap": (policy.off_label * gaps.at_label - gaps.sum_off_label) / policy.total,
    }
    return gaps.kl, saved


def forward_kl(policy: Softmax, stats: Named, inverse_temperature: Tensor) -> Outcome:
    """sum q (log q - log p). Its gradient for x is (p - q) / t."""
    reference = _reference(stats, inverse_temperature)
    gaps = _kl(
        reference, policy, gaps=stats["ref_gap"], totals=stats["ref_total"], inverse_temperature=inverse_temperature
    )
    return gaps.kl, _saved_of(reference)


def before_mixture(policy: Softmax, stats: Named, inverse_temperature: Tensor) -> Outcome:
    """The first round of the JSD has no value yet. It finds the two normalisers, which the mixture depends on."""
    return torch.zeros_like(policy.total), _saved_of(_reference(stats, inverse_temperature))


def log_over_mixture(log_ratio: Tensor, *, beta: float) -> Tensor:
    """log(p / M) for M = beta q + (1 - beta) p, from a finite log(p / q). Nothing in it overflows."""
    smaller = (-log_ratio.abs()).exp_()  # the smaller of p and q, over the larger
    mixture = torch.where(log_ratio < 0, beta + (1 - beta) * smaller, (1 - beta) + beta * smaller)
    return log_ratio.clamp(max=0).sub_(mixture.log_())


def jsd(saved: Named, sums: Named, *, beta: float) -> Outcome:
    """beta KL(q || M) + (1 - beta) KL(p || M), from the first round's `saved` and the second's sums.

    With gap = log(p / M), its gradient for x is (1 - beta) p (gap - E_p[gap]) / t.
    """
    logprob = saved["logprob"].clamp(min=_FLOOR)
    ref_logprob = saved["ref_logprob"].clamp(min=_FLOOR)
    log_ratio = logprob - ref_logprob
    gap_at_label = log_over_mixture(log_ratio, beta=beta)
    gap_off_label = ordered_sum_(sums["mixture"].clone(), 0)
    policy_kl = gap_off_label + logprob.exp() * gap_at_label
    reference_kl = ordered_sum_(sums["ref_mixture"].clone(), 0) + ref_logprob.exp() * (gap_at_label - log_ratio)
    value = beta * reference_kl + (1 - beta) * policy_kl
    return value.clamp(min=0), {
        "mean_gap": policy_kl,
        "label_gap": saved["off_label_share"] * gap_at_label - gap_off_label,
    }
