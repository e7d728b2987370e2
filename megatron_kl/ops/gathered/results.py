"""From what the passes over the logits found to the `Scores` that were asked for.

Whatever depends on picked tokens is plain autograd in float64, on a few numbers a token. Its inputs are the picked
logits and the log of the sum over the other tokens, so a tail is never taken as 1 minus the rest, however small it is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import buckets
from megatron_kl.ops.divergences import Dense, divergence_of, is_dense
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.gathered.entries import NO_ENTRIES, Entries
from megatron_kl.ops.gathered.picks import Arranged, Picks, arrange
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.operators import Found
from megatron_kl.ops.scores import Scores


class Task(NamedTuple):
    """A call's work, divided between the passes over whole rows and the picked entries."""

    asked: Targets
    dense: Targets  # what is left for the kernels
    entries: Entries = NO_ENTRIES
    picks: Picks | None = None
    arranged: Arranged | None = None
    keep_sets_alone: bool = False  # whether a row with a keep set needs no other logit. `dense` then masks it.


def make_task(targets: Targets, picks: Picks | None, *, may_skip_rows: bool = True) -> Task:
    if picks is None:
        return Task(asked=targets, dense=targets)
    arranged = arrange(targets=targets, picks=picks)
    dense = targets
    if picks.ref_top_ids is not None:
        dense = dense._replace(estimator=None, omitted=arranged.omitted_columns)
    keep_sets_alone = False
    if picks.keep_offsets is not None and not is_dense(targets.estimator):
        dense = dense._replace(estimator=None, ref_logprobs=None, old_logprobs=None)
        keep_sets_alone = may_skip_rows and not (targets.entropy or targets.top_k or picks.ids is not None)
        if keep_sets_alone:
            dense = dense._replace(mask=targets.live() & (picks.keep_offsets.diff() == 0))
    in_sums = None
    if picks.ids is not None or picks.keep_ids is not None:
        in_sums = dense.live().index_select(0, arranged.rows)
        if dense.omitted is not None:
            in_sums = in_sums & ~arranged.omitted
    return Task(
        asked=targets,
        dense=dense,
        entries=Entries(rows=arranged.rows, ids=arranged.ids, in_sums=in_sums),
        picks=picks,
        arranged=arranged,
        keep_sets_alone=keep_sets_alone,
    )


class _Whole(NamedTuple):
    """Over the whole vocabulary, [T]."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor  # log sum e^z, for the capped and tempered logits z


def _tempered(logits: Tensor, *, softcap: float | None, inverse_temperature: Tensor) -> Tensor:
    z = logits.double()
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z * inverse_temperature


def _with_top_k_reference(task: Task, found: Found, z: Tensor, *, rest: str) -> _Whole:
    """The kernels have left out the reference's ids and the label. Each is a bucket, and all other tokens are one."""
    picks, arranged, targets = task.picks, task.arranged, task.asked
    assert picks is not None and picks.ref_top_logprobs is not None and arranged is not None
    assert found.normalizer is not None and targets.estimator is not None
    counts = arranged.ref_top_counts.view(picks.ref_top_logprobs.shape)
    of_label = z.index_select(0, arranged.of_labels)
    of_top = z.index_select(0, arranged.of_ref_top).view(counts.shape).masked_fill(~counts, -math.inf)
    of_others = torch.stack([of_label.masked_fill(arranged.label_in_ref_top, -math.inf), found.normalizer], dim=1)
    of_all = torch.cat([of_top, of_others], dim=1)
    normalizer = buckets.log_sum(of_all)
    entropy = buckets.entropy(of_all - normalizer, within_last=found.entropy) if targets.entropy else found.entropy

    logprobs = of_top - normalizer
    ref_logprobs = picks.ref_top_logprobs.double().masked_fill(~counts, -math.inf)
    if rest == "renormalize":
        logprobs = buckets.renormalized(of_top)
        ref_logprobs = buckets.renormalized(ref_logprobs)
    elif rest == "tail":
        tail = buckets.log_sum(of_others) - normalizer
        has_all = counts.sum(1, keepdim=True) == targets.vocab_size
        ref_tail = buckets.reference_tail(ref_logprobs, policy_tail=tail.detach(), has_all=has_all)
        logprobs = torch.cat([logprobs, tail], dim=1)
        ref_logprobs = torch.cat([ref_logprobs, ref_tail], dim=1)
    divergence = divergence_of(targets.estimator)
    assert isinstance(divergence, Dense)
    kl = divergence.on_buckets(logprobs, ref_logprobs, targets.jsd_beta)
    return _Whole(logprobs=of_label - normalizer[:, 0], entropy=entropy, kl=kl, normalizer=normalizer[:, 0])


def _keep_set_logprobs(arranged: Arranged, z: Tensor, *, has_set: Tensor) -> Tensor:
    """z[label] - log sum e^z over each row's set."""
    rows = arranged.rows[arranged.of_keep]
    of_label = z.index_select(0, arranged.of_labels).masked_fill(~has_set, 0)
    of_sets = z.index_select(0, arranged.of_keep).masked_fill(~arranged.keep_counts, -math.inf)
    largest = of_label.detach().scatter_reduce(0, rows, of_sets.detach(), "amax")
    # Unlike index_add, index_put adds in one order on a GPU, so that the ranks agree.
    totals = (~has_set).double().index_put((rows,), (of_sets - largest[rows]).exp(), accumulate=True)
    return (of_label - largest) - totals.log()


def make_scores(task: Task, found: Found, shape: torch.Size, *, rest: str) -> Scores:
    targets, picks, arranged = task.asked, task.picks, task.arranged
    if found.normalizer is None:
        return Scores(
            logprobs=found.logprobs.view(shape),
            entropy=found.entropy.view(shape) if targets.entropy else None,
            kl=found.kl.view(shape) if targets.estimator else None,
            mask=found.live.view(shape),
        )

    live = targets.live()
    inverse = torch.where(live, targets.inverse_temperature(), 1).double()
    whole = _Whole(logprobs=found.logprobs, entropy=found.entropy, kl=found.kl, normalizer=found.normalizer)
    id_logprobs = None
    if picks is not None:
        assert arranged is not None and found.picked is not None
        z = _tempered(found.picked, softcap=targets.softcap, inverse_temperature=inverse.index_select(0, arranged.rows))
        if picks.ref_top_ids is not None:
            whole = _with_top_k_reference(task, found, z, rest=rest)
        if picks.ids is not None:
            id_logprobs = z.index_select(0, arranged.of_ids).view(picks.ids.shape) - whole.normalizer[:, None]
            id_logprobs = id_logprobs.masked_fill(picks.ids < 0, 0)
        if picks.keep_offsets is not None:
            has_set = live & (picks.keep_offsets.diff() > 0)
            whole = _on_keep_sets(whole, targets, _keep_set_logprobs(arranged, z, has_set=has_set), has_set=has_set)

    top_logprobs = None
    if found.top_logits is not None:
        z = _tempered(found.top_logits.detach(), softcap=targets.softcap, inverse_temperature=inverse[:, None])
        top_logprobs = z - whole.normalizer.detach()[:, None]

    return Scores(
        logprobs=_shown(whole.logprobs, live, shape),
        entropy=_shown(whole.entropy, live, shape) if targets.entropy else None,
        kl=_shown(whole.kl, live, shape) if targets.estimator else None,
        mask=live.view(shape),
        id_logprobs=None if id_logprobs is None else _shown(id_logprobs, live, shape),
        top_ids=None if found.top_ids is None else _shown(found.top_ids, live, shape),
        top_logprobs=None if top_logprobs is None else _shown(top_logprobs, live, shape),
    )


def _on_keep_sets(whole: _Whole, targets: Targets, logprobs: Tensor, *, has_set: Tensor) -> _Whole:
    """With the sets' `logprobs` where there is a set, and the sampled estimator of those."""
    logprobs = torch.where(has_set, logprobs, whole.logprobs).float()
    if targets.ref_logprobs is None or targets.estimator is None:
        return whole._replace(logprobs=logprobs)
    kl = kl_estimate(
        logprobs, targets.ref_logprobs, targets.estimator, mask=targets.live(), old_logprobs=targets.old_logprobs
    )
    return whole._replace(logprobs=logprobs, kl=kl)


def _shown(values: Tensor, live: Tensor, shape: torch.Size) -> Tensor:
    """`values` [T] or [T, K] as `Scores` has them."""
    if values.is_floating_point():
        values = values.float()
    masked = torch.where(live if values.dim() == 1 else live[:, None], values, 0)
    return masked.view((*shape, *values.shape[1:]))
