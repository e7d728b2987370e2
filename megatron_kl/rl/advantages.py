"""Compute advantages, and put the KL into them."""

import torch
from torch import Tensor

from megatron_kl._support import check_number
from megatron_kl.distributed import groups
from megatron_kl.ops.estimators import check_like


def group_advantages(rewards: Tensor, group_ids: Tensor, *, normalize: bool = True) -> Tensor:
    """Return GRPO's (reward - its group's mean) / (its group's sample standard deviation + 1e-6), in fp32.

    `rewards` and `group_ids` (0, 1, ...) are [n], on the CPU. A group of one has no baseline, and gets 0.
    """

    def group_sum(values: Tensor) -> Tensor:
        return torch.bincount(group_ids, weights=values)[group_ids]

    rewards = rewards.double()
    count = group_sum(torch.ones_like(rewards))
    centred = rewards - group_sum(rewards) / count
    if normalize:
        centred /= (group_sum(centred * centred) / (count - 1).clamp(min=1)).sqrt() + 1e-6
    return centred.float()


def masked_totals(kl: Tensor, mask: Tensor) -> Tensor:
    """Return fp64 [sum, count] of the unmasked tokens."""
    live = mask != 0
    return torch.stack([torch.where(live, kl.detach().double(), 0).sum(), live.sum().double()])


def centred_penalty(kl: Tensor, mask: Tensor, totals: Tensor) -> Tensor:
    """Return mask * (mean KL - kl), given the whole batch's `masked_totals`."""
    return torch.where(mask != 0, totals[0] / totals[1].clamp(min=1) - kl.detach().double(), 0)


@groups.required_with_several_ranks("group")
def kl_penalized_advantages(
    advantages: Tensor, kl: Tensor, mask: Tensor | None, coef: float, *, group: groups.Group = None
) -> Tensor:
    """Return A + coef * mask * (mean KL - kl): tokens that drifted more than the mean lose advantage, and others gain.

    `kl` and `mask` are per token [..., s]; `advantages` is too, or [..., 1]. A `mask` of None scores every token.
    The mean is over the whole batch on all of `group`, so call this outside the pipeline schedule. The result is
    fp32 (fp64 for fp64 input), and has no gradient.
    """
    coef = check_number("coef", coef, allow_zero=True)
    for name, tensor in {"advantages": advantages, "kl": kl}.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if mask is None:
        mask = torch.ones_like(kl, dtype=torch.bool)
    check_like("mask", mask, "kl", kl, floating=False)
    if advantages.shape == (*kl.shape[:-1], 1):
        advantages = advantages.expand(kl.shape)
    check_like("advantages", advantages, "kl", kl, floating=False)
    dtype = torch.float64 if torch.float64 in (advantages.dtype, kl.dtype) else torch.float32
    totals = masked_totals(kl, mask)
    if groups.size(group) > 1:
        totals = groups.all_reduce(totals.to(groups.device_for(group)), group).to(kl.device)
    result = advantages.detach().double()
    if coef > 0:  # 0 * inf is NaN, and coefficient 0 has to mean no KL at all
        result = result + coef * centred_penalty(kl, mask, totals)
    return result.to(dtype, copy=True)
