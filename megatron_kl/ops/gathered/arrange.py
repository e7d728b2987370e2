"""Check the values of the gathered ids, and give each a position in the logits."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl._limits import MAX_PROBABILITY_SUM, MISSING_LOGPROB
from megatron_kl.ops import records
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.request import GatheredIds, Request

_Require = Callable[..., None]  # takes the arguments of `per_token.require`


class _Section(NamedTuple):
    """A section has one input's ids, flat. They are -1 in masked rows."""

    rows: Tensor
    ids: Tensor


def _per_token_section(name: str, ids: Tensor | None, *, live: Tensor, vocab_size: int, require: _Require) -> _Section:
    if ids is None:
        return _Section(rows=live.new_empty(0, dtype=torch.long), ids=live.new_empty(0, dtype=torch.long))
    ids = torch.where(live[:, None], ids.long(), -1)
    message = f"an id in {name} is outside the vocabulary of {vocab_size} tokens (pad with -1)"
    require((ids >= -1) & (ids < vocab_size), values=ids, message=message)
    rows = torch.arange(len(live), device=live.device)[:, None].expand_as(ids)
    return _Section(rows=rows.flatten(), ids=ids.flatten())


def _keep_section(request: Request, *, live: Tensor, require: _Require) -> _Section:
    vocab_size = request.vocab_size
    if request.keep_ids is None or request.keep_offsets is None:
        return _per_token_section("keep_ids", None, live=live, vocab_size=vocab_size, require=require)
    offsets = request.keep_offsets.long().contiguous()
    count = len(request.keep_ids)
    require(offsets[:1] == 0, values=offsets[:1], message="keep_offsets must start at 0")
    require(offsets[-1:] == count, values=offsets[-1:], message=f"keep_offsets must end at the {count} keep_ids")
    require(offsets.diff() >= 0, values=offsets[1:], message="keep_offsets must never decrease")
    rows = torch.searchsorted(offsets[1:-1], torch.arange(count, device=live.device), right=True)
    ids = request.keep_ids.long()
    message = f"an id in keep_ids is outside the vocabulary of {vocab_size} tokens"
    require(~live[rows] | ((ids >= 0) & (ids < vocab_size)), values=ids, message=message)
    return _Section(rows=rows, ids=torch.where(live[rows], ids, -1))


def _first_at(positions: Tensor, *, total: int) -> Tensor:
    """Return, for each of `total` positions, the first index of `positions` that has it, or their number."""
    indices = torch.arange(len(positions), device=positions.device)
    return positions.new_full((total,), len(positions)).scatter_reduce_(0, positions, indices, "amin")


def _counts(section: _Section, *, firsts: Tensor) -> Tensor:
    return (section.ids >= 0) & (firsts == torch.arange(len(firsts), device=firsts.device))


def _possible_ids(ids: Tensor | None, logprobs: Tensor | None) -> Tensor | None:
    """Return a top-k reference's ids, with padding in place of those that have no probability."""
    return ids if ids is None or logprobs is None else ids.masked_fill(logprobs <= MISSING_LOGPROB, -1)


def _check_reference(logprobs: Tensor, *, section: _Section, firsts: Tensor, counts: Tensor, require: _Require) -> None:
    flat = logprobs.flatten()
    mass = torch.where(counts, flat.float().exp(), 0).view(logprobs.shape).sum(1)
    message = "the probabilities of ref_top_logprobs must sum to at most 1 for each token (are they logits?)"
    require(mass <= MAX_PROBABILITY_SUM, values=mass, message=message)
    message = "ref_top_ids repeats an id with another logprob (pad with -1)"
    require((section.ids < 0) | (flat == flat.index_select(0, firsts)), values=section.ids, message=message)


def _empty_gathered(*, request: Request) -> GatheredIds:
    count = request.labels.shape[0]
    ids, ref_top, keep = (0 if x is None else x.numel() for x in (request.ids, request.ref_top_ids, request.keep_ids))
    total = count + ids + ref_top + keep
    new = request.labels.new_empty
    return GatheredIds(
        rows=new(total, dtype=torch.int32),
        ids=new(total, dtype=torch.int32),
        omitted=new(total, dtype=torch.bool),
        label_positions=new(count, dtype=torch.int32),
        id_positions=new(ids, dtype=torch.int32),
        ref_top_positions=new(ref_top, dtype=torch.int32),
        keep_positions=new(keep, dtype=torch.int32),
        ref_top_counts=new(ref_top, dtype=torch.bool),
        keep_counts=new(keep, dtype=torch.bool),
        label_in_ref_top=new(count, dtype=torch.bool),
    )


@records.operator(fake=_empty_gathered)
def arrange(*, request: Request) -> GatheredIds:
    """Give each id of each row one position, however often it is given, so that its gradients add up.

    `request` is flat, and has its `vocab_size`. Bad values raise on a CPU and assert on a GPU. Every rank has the same
    ids, so all of them refuse.
    """
    per_token.check_values(request)
    return _arrange(request, require=per_token.require)


def arranged(request: Request) -> Request:
    """Return a flat request that has its `vocab_size`, with its ids checked and arranged unless they already are."""
    if request.gathered is not None or not request.gathers_ids():
        return request
    return request._replace(gathered=arrange(request=request))


def arrange_and_validate(request: Request) -> tuple[GatheredIds, Tensor]:
    """Return what `arrange` would, and in place of its errors one boolean on the device: whether all is well."""
    verdicts: list[Tensor] = []
    gathered = _arrange(request, require=lambda good, **_: verdicts.append(good.all()))
    return gathered, torch.stack(verdicts).all()


def _arrange(request: Request, *, require: _Require) -> GatheredIds:
    live = request.live()
    vocab_size = request.vocab_size
    section_of = functools.partial(_per_token_section, live=live, vocab_size=vocab_size, require=require)
    labels = section_of("labels", request.labels[:, None])
    ref_top = section_of("ref_top_ids", _possible_ids(request.ref_top_ids, request.ref_top_logprobs))
    keep = _keep_section(request, live=live, require=require)
    sections = [labels, section_of("ids", request.ids), ref_top, keep]

    rows = torch.cat([section.rows for section in sections])
    ids = torch.cat([section.ids for section in sections])
    keys, order = (rows * (vocab_size + 1) + ids).sort()
    is_new = keys.diff(prepend=keys[:1] - 1) != 0
    newest = (torch.arange(len(order), device=order.device) * is_new).cummax(0).values
    positions = torch.empty_like(order).scatter_(0, order, newest)
    sizes = [len(section.ids) for section in sections]
    label_positions, id_positions, ref_top_positions, keep_positions = positions.split(sizes)

    first_in_keep = _first_at(keep_positions, total=len(order))
    if request.keep_offsets is not None:
        is_kept = first_in_keep[label_positions] < len(keep_positions)
        has_set = live & (request.keep_offsets.diff() > 0)
        require(is_kept | ~has_set, values=labels.ids, message="a label is outside its keep set")

    first_in_ref_top = _first_at(ref_top_positions, total=len(order))
    firsts = first_in_ref_top.index_select(0, ref_top_positions)
    ref_top_counts = _counts(ref_top, firsts=firsts)
    omitted = first_in_ref_top < len(ref_top_positions)
    label_in_ref_top = live & omitted[label_positions]
    omitted.index_fill_(0, label_positions, True)
    if request.ref_top_logprobs is not None:
        logprobs = request.ref_top_logprobs
        _check_reference(logprobs, section=ref_top, firsts=firsts, counts=ref_top_counts, require=require)

    # In int32, because a rollout batch's may be held from its first pass to its last.
    return GatheredIds(
        rows=rows.index_select(0, order).int(),
        ids=ids.index_select(0, order).masked_fill_(~is_new, -1).int(),
        omitted=omitted,
        label_positions=label_positions.int(),
        id_positions=id_positions.int(),
        ref_top_positions=ref_top_positions.int(),
        keep_positions=keep_positions.int(),
        ref_top_counts=ref_top_counts,
        keep_counts=_counts(keep, firsts=first_in_keep.index_select(0, keep_positions)),
        label_in_ref_top=label_in_ref_top,
    )
