"""A softmax over the whole vocabulary, from each shard's statistics. Tensors are [T], or [tp, T] for the shards.

The label is in no shard's sums, and joins them here as one more shard. So 1 - p keeps its digits when p is near 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_FLOOR = -200.0  # e^_FLOOR is 0, and 0 * _FLOOR is 0, where 0 * -inf would be NaN


class Softmax(NamedTuple):
    """With M the row's largest logit and t its temperature, a logit x has the weight e^((x - M) / t)."""

    maximum: Tensor  # M
    target: Tensor  # the label's logit
    label_exponent: Tensor  # (target - M) / t
    label_weight: Tensor
    drops: Tensor  # [tp, T]: the shard's maximum - M
    shifts: Tensor  # [tp, T]: drops / t, down to a floor
    factors: Tensor  # [tp, T]: e^shifts, which turns a shard's own weights into the row's
    off_label: Tensor  # the sum of all weights but the label's
    total: Tensor
    log_total: Tensor


def ordered_sum_(values: Tensor, dim: int) -> Tensor:
    """Sum over `dim` by folding it in half, again and again. It overwrites `values`.

    torch.sum picks its order by the number of rows and threads. This order depends on the length alone.
    """
    length = values.shape[dim]
    while length > 1:
        half = length // 2
        values.narrow(dim, 0, half).add_(values.narrow(dim, length - half, half))
        length -= half
    return values.select(dim, 0)


def weighted(weight: Tensor, value: Tensor) -> Tensor:
    """Return weight * value, where no weight means no contribution, even from an infinite value."""
    return torch.where(weight == 0, 0, weight * value)


def combine(*, maxima: Tensor, totals: Tensor, label_logits: Tensor, inverse_temperature: Tensor) -> Softmax:
    """Combine each shard's `maximum`, `total` and `target`."""
    target = label_logits.sum(0)  # all but one are 0
    maximum = torch.maximum(maxima.amax(0), target)
    label_exponent = (target - maximum) * inverse_temperature
    label_weight = label_exponent.exp()
    drops = maxima - maximum
    shifts = (drops * inverse_temperature).clamp(min=_FLOOR)
    factors = shifts.exp()
    off_label = ordered_sum_(factors * totals, 0)
    total = off_label + label_weight
    return Softmax(
        maximum=maximum,
        target=target,
        label_exponent=label_exponent,
        label_weight=label_weight,
        drops=drops,
        shifts=shifts,
        factors=factors,
        off_label=off_label,
        total=total,
        log_total=torch.where(label_exponent == 0, off_label.log1p(), total.log()),
    )


def entropy_of(softmax: Softmax, *, totals: Tensor, moments: Tensor) -> Tensor:
    """log S - sum(e^z z) / S, from each shard's `total` and `moment`. No two terms cancel."""
    sum_off_label = ordered_sum_(softmax.factors * (moments + softmax.shifts * totals), 0)
    at_label = weighted(softmax.label_weight, softmax.label_exponent)
    return softmax.log_total - (sum_off_label + at_label) / softmax.total
