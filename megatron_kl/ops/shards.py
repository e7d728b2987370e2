"""From what each shard of the vocabulary has found to the results that all tensor-parallel ranks share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl._support import warn_once
from megatron_kl.distributed import groups
from megatron_kl.ops.gathered import top_k
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels.contract import LOWEST, SAVED, Merged, Upstream, by_name, empty_merged, empty_stats
from megatron_kl.ops.kernels.gathered_contract import (
    Backward,
    BucketGrads,
    BucketScores,
    empty_bucket_grads,
    empty_bucket_scores,
    empty_set_stats,
    gathered_of,
    picked_of,
)
from megatron_kl.ops.kernels.registry import gathered_kernels_for, kernels_for
from megatron_kl.ops.records import operator
from megatron_kl.ops.request import Request

_NO_UPSTREAM = Upstream(logprobs=None, entropy=None, kl=None)


class ShardResults(NamedTuple):
    """One read of a shard gives these. What isn't wanted is empty, because an operator can't return None."""

    stats: Tensor
    set_stats: Tensor
    picked: Tensor  # the picks' logits, with 0 where another shard has them
    candidates: Tensor  # for the top k


class Outputs(NamedTuple):
    """The forward pass gives each rank these. The first five have a gradient, the first four as in `Upstream`."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor | None  # float64 log sum e^(x / t), for `ids` and the top k
    picked: Tensor | None  # for `ids`, as stored: before the cap and the temperature
    live: Tensor
    top_ids: Tensor | None
    top_logits: Tensor | None


class Saved(NamedTuple):
    """The backward pass needs these besides the logits."""

    whole: Tensor  # `Merged.saved` of the softmax over whole rows
    sets: Tensor | None  # and of that over keep sets
    picked: Tensor | None  # for a top-k reference


def _sends_picks(request: Request) -> bool:
    return request.ids is not None or request.top_width() > 0


def empty_results(*, request: Request, **_: Any) -> ShardResults:
    stats = empty_stats(request.for_whole_rows())
    return ShardResults(
        stats=stats,
        set_stats=empty_set_stats(request) if request.has_keep_sets() else stats.new_empty(0),
        picked=stats.new_empty(gathered_of(request).picks.shape if _sends_picks(request) else 0),
        candidates=top_k.empty_candidates(request),
    )


def read_shard(request: Request, *, logits: Tensor, ref_logits: Tensor | None) -> ShardResults:
    whole = request.for_whole_rows()
    stats = kernels_for(whole).shard_stats(whole, logits=logits, ref_logits=ref_logits)
    set_stats = stats.new_empty(0)
    picked = stats.new_empty(0)
    if request.gathered is not None:
        kernels = gathered_kernels_for(request)
        values = kernels.read(request, logits=logits)
        if request.has_keep_sets():
            set_stats = kernels.set_stats(request, values=values, width=logits.shape[2])
        if _sends_picks(request):
            picked = picked_of(request, values)
    candidates = top_k.shard_candidates(request, logits=logits) if request.top_k else top_k.empty_candidates(request)
    return ShardResults(stats=stats, set_stats=set_stats, picked=picked, candidates=candidates)


def write_gradient(
    request: Request, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, backward: Backward
) -> None:
    """Write the gradient of a shard's logits to `out`, which may be `logits`.

    An entry's terms nearly cancel at a likely token. So they are added in fp32, and replace the row's rounded one.
    """
    whole = request.for_whole_rows()
    shard_grad = functools.partial(kernels_for(whole).shard_grad, saved=backward.saved, upstream=backward.upstream)
    if request.gathered is None:
        shard_grad(whole, out=out, logits=logits, ref_logits=ref_logits)
        return
    kernels = gathered_kernels_for(request)
    values = kernels.read(request, logits=logits)
    ref_values = None if ref_logits is None else kernels.read(request, logits=ref_logits)
    grads = kernels.entry_grads(request, values=values, ref_values=ref_values, width=logits.shape[2], backward=backward)
    shard_grad(whole, out=out, logits=logits, ref_logits=ref_logits)
    kernels.write(request, out=out, values=grads)


def check_on_host(request: Request) -> None:
    """Refuse bad values before the collective, where that costs no sync. On a device the merge asserts them."""
    if request.notice is not None:
        warn_once(request.notice)
    if request.labels.is_cpu:
        per_token.check_values(request)


def merge_shards(
    request: Request, local: ShardResults, *, group: groups.Group, mixture: Callable[..., Tensor]
) -> tuple[Outputs, Saved]:
    """Return the outputs, and what the backward pass needs. It takes one all-gather.

    A JSD from the reference's logits takes a second, of what `mixture(saved=...)` sums over this shard.
    """
    sent = {"stats": local.stats}
    if request.has_keep_sets():
        sent["set_stats"] = local.set_stats
    if _sends_picks(request):
        sent["picked"] = local.picked
    if request.top_k:
        sent["candidates"] = local.candidates
    received = dict(zip(sent, groups.all_gather_each(list(sent.values()), group), strict=True))

    whole = request.for_whole_rows()
    merged = merge_stats(request=whole, stats=received["stats"])
    if whole.term() == "mixture":
        sums = groups.all_gather(mixture(saved=merged.saved)[None], group)
        merged = merge_mixture(request=whole, first=merged, sums=sums)
    picked = received["picked"].sum(0) if _sends_picks(request) else None  # all but one are 0
    normalizer = None
    if picked is not None and request.top_width():
        scores = bucket_scores(request=request, picked=picked, saved=merged.saved)
        merged = merged._replace(logprobs=scores.logprobs, entropy=scores.entropy, kl=scores.kl)
        normalizer = scores.normalizer if request.wants_normalizer() else None
    elif request.wants_normalizer():
        normalizer = per_token.normalizer(whole, merged)
    sets = None
    if request.has_keep_sets():
        sets = merge_stats(request=request.for_keep_sets(), stats=received["set_stats"])
        merged = _on_keep_sets(request, whole=merged, sets=sets)
    best = merge_candidates(candidates=received["candidates"]) if request.top_k else None

    outputs = Outputs(
        logprobs=merged.logprobs,
        entropy=merged.entropy,
        kl=merged.kl,
        normalizer=normalizer,
        picked=None if request.ids is None else picked,
        live=merged.live,
        top_ids=None if best is None else best.ids,
        top_logits=None if best is None else best.logits,
    )
    set_saved = None if sets is None else sets.saved
    return outputs, Saved(whole=merged.saved, sets=set_saved, picked=picked if request.top_width() else None)


def _on_keep_sets(request: Request, *, whole: Merged, sets: Merged) -> Merged:
    """Take the logprobs and a sampled KL from the sets, where there is one."""
    has_set = gathered_of(request).has_set()
    merged = whole._replace(logprobs=torch.where(has_set, sets.logprobs, whole.logprobs), live=sets.live)
    if request.for_keep_sets().estimator is None:
        return merged
    if request.without_set is None:
        # The KL's gradient goes to the set alone. The whole row's slope may be infinite, so a factor of 0 won't do.
        merged.saved[SAVED.index("slope")].masked_fill_(has_set, 0)
    return merged._replace(kl=torch.where(has_set, sets.kl, whole.kl))


def unmerge(request: Request, saved: Saved, grads: tuple[Tensor | None, ...]) -> Backward:
    """Take the gradients of `Outputs` back through `merge_shards`. There is no collective."""
    logprobs, entropy, kl, normalizer, grad_picked, *_ = grads
    normalizer = None if normalizer is None else normalizer.float()
    upstream = Upstream(logprobs=logprobs, entropy=entropy, kl=kl, normalizer=normalizer)
    set_upstream = _NO_UPSTREAM
    if saved.sets is not None:
        set_upstream = Upstream(logprobs=logprobs, entropy=None, kl=kl if request.for_keep_sets().estimator else None)
        if logprobs is not None and request.without_set is None:  # otherwise the rows with a set are masked
            upstream = upstream._replace(logprobs=logprobs.masked_fill(gathered_of(request).has_set(), 0))
    if saved.picked is not None:
        of_buckets = bucket_grads(request=request, picked=saved.picked, saved=saved.whole, upstream=upstream)
        grad_picked = of_buckets.picked if grad_picked is None else grad_picked + of_buckets.picked
        entropy = None if entropy is None else of_buckets.entropy
        upstream = Upstream(logprobs=None, entropy=entropy, kl=None, normalizer=of_buckets.normalizer)
    return Backward(
        saved=saved.whole, upstream=upstream, set_saved=saved.sets, set_upstream=set_upstream, grad_picked=grad_picked
    )


@operator(fake=lambda picked, **_: empty_bucket_scores(picked))
def bucket_scores(*, request: Request, picked: Tensor, saved: Tensor) -> BucketScores:
    return gathered_kernels_for(request).bucket_scores(request, picked=picked, saved=saved)


@operator(fake=lambda picked, **_: empty_bucket_grads(picked))
def bucket_grads(*, request: Request, picked: Tensor, saved: Tensor, upstream: Upstream) -> BucketGrads:
    return gathered_kernels_for(request).bucket_grads(request, picked=picked, saved=saved, upstream=upstream)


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
