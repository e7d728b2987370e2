"""Divide a request between the kernels and the gathered ids, and make the `Scores` from what both return.

Whatever depends on gathered ids is plain autograd in float64, on a few numbers a token. Its inputs are their logits and
the log of the sum over the other tokens, so a tail is never taken as 1 minus a sum, however small it is.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import buckets
from megatron_kl.ops.divergences import Dense, divergence_of, is_dense
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.gathered.arrange import arrange
from megatron_kl.ops.gathered.positions import NO_POSITIONS, Positions
from megatron_kl.ops.kernels.contract import NO_COLUMN
from megatron_kl.ops.request import KEEP_SETS, GatheredIds, Request, Scores
from megatron_kl.ops.shards import Outputs

_WITHOUT_IDS: dict[str, Any] = dict.fromkeys(("ids", "ref_top_ids", "ref_top_logprobs", *KEEP_SETS, "gathered"))


class Plan(NamedTuple):
    """A plan divides a call's work between the kernels' passes over whole rows and the gathered ids."""

    request: Request
    for_kernels: Request
    positions: Positions = NO_POSITIONS
    keep_sets_alone: bool = False  # whether a row with a keep set needs no other logit. `for_kernels` then masks it.


def make_plan(request: Request, *, may_skip_rows: bool) -> Plan:
    if not request.gathers_ids():
        return Plan(request=request, for_kernels=request)
    gathered = arrange(request=request) if request.gathered is None else request.gathered
    dense = request._replace(**_WITHOUT_IDS)
    if request.ref_top_ids is not None:
        dense = dense._replace(estimator=None, omitted=_omitted_columns(request, gathered))
    keep_sets_alone = False
    if request.keep_offsets is not None and not is_dense(request.estimator):
        dense = dense._replace(estimator=None, ref_logprobs=None, old_logprobs=None)
        keep_sets_alone = may_skip_rows and not (request.entropy or request.top_k or request.ids is not None)
        if keep_sets_alone:
            dense = dense._replace(mask=request.live() & (request.keep_offsets.diff() == 0))
    in_sums = None
    if request.ids is not None or request.keep_ids is not None:
        in_sums = dense.live().index_select(0, gathered.rows)
        if dense.omitted is not None:
            in_sums = in_sums & ~gathered.omitted
    return Plan(
        request=request._replace(gathered=gathered),
        for_kernels=dense,
        positions=Positions(rows=gathered.rows.long(), ids=gathered.ids.long(), in_sums=in_sums),
        keep_sets_alone=keep_sets_alone,
    )


def _omitted_columns(request: Request, gathered: GatheredIds) -> Tensor:
    """Return the label's and the top-k reference's columns in this shard, as `Request.omitted` has them."""
    assert request.ref_top_ids is not None
    labels = gathered.ids.index_select(0, gathered.label_positions)[:, None]
    ref_top = gathered.ids.index_select(0, gathered.ref_top_positions).view(request.ref_top_ids.shape)
    columns = torch.cat([labels, ref_top, torch.full_like(labels, -1)], dim=1) - request.start
    return columns.masked_fill_(columns < 0, NO_COLUMN).sort(1).values


class _Whole(NamedTuple):
    """These results [T] are over the whole vocabulary."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    normalizer: Tensor  # log sum e^z, for the capped and tempered logits z


def _tempered(logits: Tensor, *, softcap: float | None, inverse_temperature: Tensor) -> Tensor:
    z = logits.double()
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z * inverse_temperature


def _with_top_k_reference(request: Request, outputs: Outputs, z: Tensor) -> _Whole:
    """The kernels have left out the reference's ids and the label. Each is a bucket, and all other tokens are one."""
    gathered = request.gathered
    assert request.ref_top_logprobs is not None and gathered is not None
    assert outputs.normalizer is not None and request.estimator is not None
    counts = gathered.ref_top_counts.view(request.ref_top_logprobs.shape)
    z_label = z.index_select(0, gathered.label_positions)
    z_top = z.index_select(0, gathered.ref_top_positions).view(counts.shape).masked_fill(~counts, -math.inf)
    z_others = torch.stack([z_label.masked_fill(gathered.label_in_ref_top, -math.inf), outputs.normalizer], dim=1)
    z_all = torch.cat([z_top, z_others], dim=1)
    normalizer = buckets.log_sum(z_all)
    entropy = buckets.entropy(z_all - normalizer, within_last=outputs.entropy) if request.entropy else outputs.entropy

    logprobs = z_top - normalizer
    ref_logprobs = request.ref_top_logprobs.double().masked_fill(~counts, -math.inf)
    if request.rest == "renormalize":
        logprobs = buckets.renormalized(z_top)
        ref_logprobs = buckets.renormalized(ref_logprobs)
    elif request.rest == "tail":
        tail = buckets.log_sum(z_others) - normalizer
        has_all = counts.sum(1, keepdim=True) == request.vocab_size
        ref_tail = buckets.reference_tail(ref_logprobs, policy_tail=tail.detach(), has_all=has_all)
        logprobs = torch.cat([logprobs, tail], dim=1)
        ref_logprobs = torch.cat([ref_logprobs, ref_tail], dim=1)
    divergence = divergence_of(request.estimator)
    assert isinstance(divergence, Dense)
    kl = divergence.on_buckets(logprobs, ref_logprobs, request.jsd_beta)
    return _Whole(logprobs=z_label - normalizer[:, 0], entropy=entropy, kl=kl, normalizer=normalizer[:, 0])


def _keep_set_logprobs(gathered: GatheredIds, z: Tensor, *, has_set: Tensor) -> Tensor:
    """Return z[label] - log sum e^z over each row's set."""
    rows = gathered.rows[gathered.keep_positions].long()
    z_label = z.index_select(0, gathered.label_positions).masked_fill(~has_set, 0)
    z_sets = z.index_select(0, gathered.keep_positions).masked_fill(~gathered.keep_counts, -math.inf)
    largest = z_label.detach().scatter_reduce(0, rows, z_sets.detach(), "amax")
    # Unlike index_add, index_put adds in one order on a GPU, so that the ranks agree.
    totals = (~has_set).double().index_put((rows,), (z_sets - largest[rows]).exp(), accumulate=True)
    return (z_label - largest) - totals.log()


def make_scores(plan: Plan, outputs: Outputs, shape: torch.Size) -> Scores:
    request = plan.request
    gathered = request.gathered
    if outputs.normalizer is None:
        return Scores(
            logprobs=outputs.logprobs.view(shape),
            entropy=outputs.entropy.view(shape) if request.entropy else None,
            kl=outputs.kl.view(shape) if request.estimator else None,
            mask=outputs.live.view(shape),
        )

    live = request.live()
    inverse = torch.where(live, request.inverse_temperature(), 1).double()
    whole = _Whole(logprobs=outputs.logprobs, entropy=outputs.entropy, kl=outputs.kl, normalizer=outputs.normalizer)
    id_logprobs = None
    if gathered is not None:
        assert outputs.gathered_logits is not None
        inverses = inverse.index_select(0, gathered.rows)
        z = _tempered(outputs.gathered_logits, softcap=request.softcap, inverse_temperature=inverses)
        if request.ref_top_ids is not None:
            whole = _with_top_k_reference(request, outputs, z)
        if request.ids is not None:
            id_logprobs = z.index_select(0, gathered.id_positions).view(request.ids.shape) - whole.normalizer[:, None]
            id_logprobs = id_logprobs.masked_fill(request.ids < 0, 0)
        if request.keep_offsets is not None:
            has_set = live & (request.keep_offsets.diff() > 0)
            whole = _on_keep_sets(whole, request, _keep_set_logprobs(gathered, z, has_set=has_set), has_set=has_set)

    top_logprobs = None
    if outputs.top_logits is not None:
        z = _tempered(outputs.top_logits.detach(), softcap=request.softcap, inverse_temperature=inverse[:, None])
        top_logprobs = z - whole.normalizer.detach()[:, None]

    return Scores(
        logprobs=_as_result(whole.logprobs, live, shape),
        entropy=_as_result(whole.entropy, live, shape) if request.entropy else None,
        kl=_as_result(whole.kl, live, shape) if request.estimator else None,
        mask=live.view(shape),
        id_logprobs=None if id_logprobs is None else _as_result(id_logprobs, live, shape),
        top_ids=None if outputs.top_ids is None else _as_result(outputs.top_ids, live, shape),
        top_logprobs=None if top_logprobs is None else _as_result(top_logprobs, live, shape),
    )


def _on_keep_sets(whole: _Whole, request: Request, logprobs: Tensor, *, has_set: Tensor) -> _Whole:
    """Take the sets' `logprobs` where there is a set, and the sampled estimator of those."""
    logprobs = torch.where(has_set, logprobs, whole.logprobs).float()
    if request.ref_logprobs is None or request.estimator is None:
        return whole._replace(logprobs=logprobs)
    kl = kl_estimate(
        logprobs, request.ref_logprobs, request.estimator, mask=request.live(), old_logprobs=request.old_logprobs
    )
    return whole._replace(logprobs=logprobs, kl=kl)


def _as_result(values: Tensor, live: Tensor, shape: torch.Size) -> Tensor:
    """Return `values` [T] or [T, K] as `Scores` has them."""
    if values.is_floating_point():
        values = values.float()
    masked = torch.where(live if values.dim() == 1 else live[:, None], values, 0)
    return masked.view((*shape, *values.shape[1:]))
