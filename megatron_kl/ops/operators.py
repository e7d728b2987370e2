"""The contract's steps on the chosen back end, as operators that torch.compile treats as opaque."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.distributed import groups
from megatron_kl.ops.gathered import entries as sparse
from megatron_kl.ops.gathered import top_k
from megatron_kl.ops.gathered.entries import Entries
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels.contract import LOWEST, Merged, Targets, Upstream, by_name, empty_merged
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.records import operator


class Found(NamedTuple):
    """What the forward pass gives each rank. The first five have a gradient, in the order of `Upstream`."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor | None  # float64 log sum e^(x / t), where anything is picked or a top k is wanted
    picked: Tensor | None  # the stored logit of each entry
    live: Tensor
    top_ids: Tensor | None
    top_logits: Tensor | None


def upstream_of(grads: tuple[Tensor | None, ...]) -> tuple[Upstream, Tensor | None]:
    """From the gradients of `Found`: those for the kernels, and that of the entries."""
    logprobs, entropy, kl, normalizer, of_entries, *_ = grads
    normalizer = None if normalizer is None else normalizer.float()
    return Upstream(logprobs=logprobs, entropy=entropy, kl=kl, normalizer=normalizer), of_entries


def check_on_host(targets: Targets) -> None:
    """Refuse bad values before the collective, where that costs no sync. On a device the merge asserts them."""
    if targets.notice is not None:
        warn_once(targets.notice)
    if targets.labels.is_cpu:
        per_token.check_values(targets)


@operator(fake=lambda targets, **_: targets.empty_stats())
def shard_stats(*, targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    check_on_host(targets)
    return kernels_for(targets).shard_stats(targets, logits=logits, ref_logits=ref_logits)


@operator(fake=lambda entries, **_: torch.empty_like(entries.ids, dtype=torch.float32))
def shard_entries(*, targets: Targets, entries: Entries, logits: Tensor) -> Tensor:
    return sparse.read(targets, entries, logits=logits)


@operator(fake=lambda targets, **_: top_k.empty_candidates(targets))
def shard_candidates(*, targets: Targets, logits: Tensor) -> Tensor:
    return top_k.shard_candidates(targets, logits=logits)


@operator(fake=lambda targets, **_: targets.empty_mixture())
def shard_mixture(*, targets: Targets, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
    return kernels_for(targets).shard_mixture(targets, logits=logits, ref_logits=ref_logits, saved=saved)


@operator(fake=lambda targets, stats, **_: empty_merged(targets, stats))
def merge_stats(*, targets: Targets, stats: Tensor) -> Merged:
    if targets.omitted is not None:
        # The label is omitted too. LOWEST gives it no weight, yet keeps the merge finite where nothing else is left.
        stats = stats.clone()
        of_label = by_name(targets.statistics(), stats)["target"]
        of_label[0].fill_(LOWEST)
        of_label[1:].zero_()
    return kernels_for(targets).merge(targets, stats=stats)


@operator(fake=lambda targets, sums, **_: empty_merged(targets, sums))
def merge_mixture(*, targets: Targets, first: Merged, sums: Tensor) -> Merged:
    return per_token.merge_mixture(targets, first=first, sums=sums)


def _empty_best(*, candidates: Tensor, **_: Any) -> top_k.Best:
    shape = (candidates.shape[1], candidates.shape[2] // 2)
    return top_k.Best(ids=candidates.new_empty(shape, dtype=torch.long), logits=candidates.new_empty(shape).float())


@operator(fake=_empty_best)
def merge_candidates(*, candidates: Tensor) -> top_k.Best:
    return top_k.merge_candidates(candidates)


class Message(NamedTuple):
    """What one shard has found. After `gather`, each has the shards as its first dimension."""

    stats: Tensor
    picked: Tensor | None
    candidates: Tensor | None

    def gather(self, group: groups.Group) -> "Message":
        """In one collective."""
        parts = [part for part in self if part is not None]
        got = groups.all_gather_each(parts, group)
        return Message(
            stats=got[0],
            picked=None if self.picked is None else got[1],
            candidates=None if self.candidates is None else got[-1],
        )


def found_in(targets: Targets, merged: Merged, gathered: Message) -> Found:
    best = None if gathered.candidates is None else merge_candidates(candidates=gathered.candidates)
    picked = None if gathered.picked is None else gathered.picked.sum(0)  # all but one are 0
    return Found(
        logprobs=merged.logprobs,
        entropy=merged.entropy,
        kl=merged.kl,
        normalizer=None if picked is None and best is None else per_token.normalizer(targets, merged),
        picked=picked,
        live=merged.live,
        top_ids=None if best is None else best.ids,
        top_logits=None if best is None else best.logits,
    )


@operator(fake=lambda logits, **_: torch.empty_like(logits))
def shard_grad(
    *,
    targets: Targets,
    entries: Entries,
    logits: Tensor,
    ref_logits: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    of_entries: Tensor | None,
) -> Tensor:
    out = torch.empty_like(logits)
    sparse.write_gradient(
        targets,
        entries,
        out=out,
        logits=logits,
        ref_logits=ref_logits,
        saved=saved,
        upstream=upstream,
        of_entries=of_entries,
    )
    return out
