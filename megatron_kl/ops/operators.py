"""The contract's steps on the chosen back end, as operators that torch.compile treats as opaque."""

import torch
from torch import Tensor

from megatron_kl.ops import groups
from megatron_kl.ops.kernels.contract import Merged, Targets, Upstream, empty_merged
from megatron_kl.ops.kernels.per_token import check_values
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.records import operator


def check_on_host(targets: Targets) -> None:
    """Refuse bad values before the collective, where that costs no sync. On a device the merge asserts them."""
    if targets.labels.is_cpu:
        check_values(targets)


@operator(fake=lambda targets, **_: targets.empty_stats())
def shard_stats(*, targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    check_on_host(targets)
    return kernels_for(targets).shard_stats(targets, logits=logits, ref_logits=ref_logits)


@operator(fake=lambda stats, **_: empty_merged(stats))
def merge_stats(*, targets: Targets, stats: Tensor) -> Merged:
    return kernels_for(targets).merge(targets, stats=stats)


def gather_and_merge(*, targets: Targets, stats: Tensor, group: groups.Group) -> Merged:
    """The forward pass's one collective, and the merge of what it brings."""
    return merge_stats(targets=targets, stats=groups.all_gather(stats[None], group))


@operator(fake=lambda logits, **_: torch.empty_like(logits))
def shard_grad(
    *, targets: Targets, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> Tensor:
    out = torch.empty_like(logits)
    kernels = kernels_for(targets)
    kernels.shard_grad(targets, out=out, logits=logits, ref_logits=ref_logits, saved=saved, upstream=upstream)
    return out
