"""Prepare a request's gathered ids for one shard, and make the `Scores` from what the shards' merge returns."""

import torch
from torch import Tensor

from megatron_kl.ops.divergences import SAMPLED_REST, is_dense
from megatron_kl.ops.gathered.arrange import arranged
from megatron_kl.ops.gathered.sampled_tail import sampled_tail
from megatron_kl.ops.kernels.contract import NO_COLUMN
from megatron_kl.ops.kernels.gathered_contract import gathered_of
from megatron_kl.ops.request import Request, Scores
from megatron_kl.ops.shards import Outputs


def for_kernels(request: Request) -> Request:
    """Return a flat request with its ids arranged, and with what the passes over whole rows may leave out."""
    request = arranged(request)
    gathered = request.gathered
    if gathered is None:
        return request
    request = request._replace(ref_top_ids=None, keep_ids=None, keep_offsets=None)
    if request.ref_top_logprobs is not None:
        columns = torch.nn.functional.pad(gathered.picks[:, : request.top_width() + 1], (0, 1), value=-1)
        columns = columns - request.start
        return request._replace(
            omitted=columns.masked_fill_(columns < 0, NO_COLUMN).sort(1).values,
            # The backward pass reads them too, and by then the caller may have reused its tensor.
            ref_top_logprobs=request.ref_top_logprobs.to(torch.float64, copy=True),
        )
    if request.has_keep_sets() and not (request.entropy or request.wants_normalizer() or is_dense(request.estimator)):
        return request._replace(without_set=request.live() > gathered.has_set())
    return request


def make_scores(request: Request, outputs: Outputs, shape: torch.Size) -> Scores:
    id_logprobs = None
    top_ids = None
    top_logprobs = None
    if request.ids is not None:
        assert outputs.picked is not None
        logprobs = _logprobs(request, outputs, logits=outputs.picked).gather(1, _places_of(request.ids, request))
        id_logprobs = _as_result(logprobs.masked_fill(request.ids < 0, 0).float(), outputs.live, shape)
    if outputs.top_ids is not None and outputs.top_logits is not None:
        logprobs = _logprobs(request, outputs, logits=outputs.top_logits).detach()
        top_ids = _as_result(outputs.top_ids, outputs.live, shape)
        top_logprobs = _as_result(logprobs.float(), outputs.live, shape)
    kl = outputs.kl
    if request.rest == SAMPLED_REST:
        kl = kl + sampled_tail(request, outputs.logprobs)
    return Scores(
        logprobs=outputs.logprobs.view(shape),
        entropy=outputs.entropy.view(shape) if request.entropy else None,
        kl=kl.view(shape) if request.estimator else None,
        mask=outputs.live.view(shape),
        id_logprobs=id_logprobs,
        top_ids=top_ids,
        top_logprobs=top_logprobs,
    )


def _logprobs(request: Request, outputs: Outputs, *, logits: Tensor) -> Tensor:
    """Return the float64 logprobs of some `logits` [T, K], which are as they were stored."""
    assert outputs.normalizer is not None
    z = logits.double()
    if request.softcap is not None:
        z = request.softcap * torch.tanh(z / request.softcap)
    inverse = torch.where(outputs.live, request.inverse_temperature(), 1)
    return z * inverse[:, None] - outputs.normalizer[:, None]


def _places_of(ids: Tensor, request: Request) -> Tensor:
    """Return where each of `ids` [T, K] is among its token's picks. Padding and masked tokens get any place."""
    picks, order = gathered_of(request).picks.sort(1)
    return order.gather(1, torch.searchsorted(picks, ids.int()).clamp(max=picks.shape[1] - 1))


def _as_result(values: Tensor, live: Tensor, shape: torch.Size) -> Tensor:
    return torch.where(live[:, None], values, 0).view((*shape, values.shape[1]))
