"""From what each shard of the vocabulary has found to the results that all tensor-parallel ranks share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.distributed import groups
from megatron_kl.ops.gathered import top_k
from megatron_kl.ops.gathered.positions import Positions
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels.contract import LOWEST, Merged, Upstream, by_name, empty_merged, empty_stats
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.records import operator
from megatron_kl.ops.request import Request


class ShardResults(NamedTuple):
    """One read of a shard gives these. What isn't wanted is empty, because an operator can't return None."""

    stats: Tensor
    gathered_logits: Tensor  # 0 where another shard has the position
    candidates: Tensor  # for the top k


class Outputs(NamedTuple):
    """The forward pass gives each rank these. The first five have a gradient, the first four as in `Upstream`."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor | None  # float64 log sum e^(x / t), where ids are gathered or a top k is wanted
    gathered_logits: Tensor | None  # as stored: before the cap and the temperature
    live: Tensor
    top_ids: Tensor | None
    top_logits: Tensor | None


def empty_results(*, request: Request, positions: Positions, **_: Any) -> ShardResults:
    return ShardResults(
        stats=empty_stats(request),
        gathered_logits=request.labels.new_empty(
            0 if positions.ids is None else positions.ids.shape, dtype=torch.float32
        ),
        candidates=top_k.empty_candidates(request),
    )


def check_on_host(request: Request) -> None:
    """Refuse bad values before the collective, where that costs no sync. On a device the merge asserts them."""
    if request.notice is not None:
        warn_once(request.notice)
    if request.labels.is_cpu:
        per_token.check_values(request)


def merge_shards(
    request: Request, positions: Positions, local: ShardResults, *, group: groups.Group, mixture: Callable[..., Tensor]
) -> tuple[Outputs, Tensor]:
    """Return the outputs, and what the backward pass needs besides the logits. It takes one all-gather.

    A JSD from the reference's logits takes a second, of what `mixture(saved=...)` sums over this shard.
    """
    gathers_ids = positions.ids is not None
    sent = [local.stats]
    if gathers_ids:
        sent.append(local.gathered_logits)
    if request.top_k:
        sent.append(local.candidates)
    received = groups.all_gather_each(sent, group)
    merged = merge_stats(request=request, stats=received[0])
    if request.term() == "mixture":
        sums = groups.all_gather(mixture(saved=merged.saved)[None], group)
        merged = merge_mixture(request=request, first=merged, sums=sums)
    best = merge_candidates(candidates=received[-1]) if request.top_k else None
    outputs = Outputs(
        logprobs=merged.logprobs,
        entropy=merged.entropy,
        kl=merged.kl,
        normalizer=per_token.normalizer(request, merged) if gathers_ids or request.top_k else None,
        gathered_logits=received[1].sum(0) if gathers_ids else None,  # all but one are 0
        live=merged.live,
        top_ids=None if best is None else best.ids,
        top_logits=None if best is None else best.logits,
    )
    return outputs, merged.saved


def split_gradients(grads: tuple[Tensor | None, ...]) -> tuple[Upstream, Tensor | None]:
    """Split the gradients of `Outputs` into those for the kernels and that of the gathered logits."""
    logprobs, entropy, kl, normalizer, grad_gathered, *_ = grads
    normalizer = None if normalizer is None else normalizer.float()
    return Upstream(logprobs=logprobs, entropy=entropy, kl=kl, normalizer=normalizer), grad_gathered


@operator(fake=lambda request, stats, **_: empty_merged(request, stats))
def merge_stats(*, request: Request, stats: Tensor) -> Merged:
    if request.omitted is not None:
        # The label is omitted too. LOWEST gives it no weight, yet keeps the merge finite where nothing else is left.
        stats = stats.clone()
        label_logits = by_name(request.statistics(), stats)["target"]
        label_logits[0].fill_(LOWEST)
        label_logits[1:].zero_()
    return kernels_for(request).merge(request, stats=stats)


@operator(fake=lambda request, sums, **_: empty_merged(request, sums))
def merge_mixture(*, request: Request, first: Merged, sums: Tensor) -> Merged:
    return per_token.merge_mixture(request, first=first, sums=sums)


def _empty_best(*, candidates: Tensor, **_: Any) -> top_k.Best:
    shape = (candidates.shape[1], candidates.shape[2] // 2)
    return top_k.Best(ids=candidates.new_empty(shape, dtype=torch.long), logits=candidates.new_empty(shape).float())


@operator(fake=_empty_best)
def merge_candidates(*, candidates: Tensor) -> top_k.Best:
    return top_k.merge_candidates(candidates)
