"""The tokens that a caller picks besides the label: checking them, and arranging them as entries of the logits."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels.contract import NO_COLUMN, Targets

PLACEHOLDER = -9999.0  # what OpenAI-style servers write for a logprob of -inf, or for none
_MOST_MASS = 1.02  # logprobs that were once rounded to bf16 can sum to nearly this
_Require = Callable[..., None]  # takes the arguments of `per_token.require`


class Picks(NamedTuple):
    """As the caller gave them, with the labels' dimensions made one."""

    ids: Tensor | None  # [T, K]
    ref_top_ids: Tensor | None  # [T, K]
    ref_top_logprobs: Tensor | None
    keep_ids: Tensor | None  # [N]
    keep_offsets: Tensor | None  # [T + 1]


class Arranged(NamedTuple):
    """The entries, and which of them each pick has. What belongs to no pick is empty."""

    rows: Tensor
    ids: Tensor
    omitted: Tensor  # whether the entry is a label or a top-k reference's
    omitted_columns: Tensor  # for `Targets.omitted`
    of_labels: Tensor
    of_ids: Tensor
    of_ref_top: Tensor
    of_keep: Tensor
    ref_top_counts: Tensor  # False for padding, in masked rows, and for all but one of a repeated id
    keep_counts: Tensor
    label_in_ref_top: Tensor


def _check_ids(name: str, ids: Tensor, labels: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(ids).__name__}")
    if ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{name} must have dtype int64 or int32, got {ids.dtype}")
    if ids.device != labels.device:
        raise ValueError(f"{name} is on device {ids.device}, but labels is on {labels.device}")


def _by_token(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def make_picks(
    labels: Tensor,
    *,
    ids: Tensor | None = None,
    ref_top_ids: Tensor | None = None,
    ref_top_logprobs: Tensor | None = None,
    keep_ids: Tensor | None = None,
    keep_offsets: Tensor | None = None,
) -> Picks | None:
    """Check the arguments from their shapes and dtypes alone. None if nothing is picked."""
    if (ref_top_ids is None) != (ref_top_logprobs is None):
        raise ValueError("ref_top_ids and ref_top_logprobs go together")
    if (keep_ids is None) != (keep_offsets is None):
        raise ValueError("keep_ids and keep_offsets go together")
    if ids is None and ref_top_ids is None and keep_ids is None:
        return None
    for name, tensor in {"ids": ids, "ref_top_ids": ref_top_ids}.items():
        if tensor is None:
            continue
        _check_ids(name, tensor, labels)
        if tensor.dim() != labels.dim() + 1 or tensor.shape[:-1] != labels.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be labels' {tuple(labels.shape)} and K")
    if ref_top_ids is not None:
        check_like("ref_top_logprobs", ref_top_logprobs, "ref_top_ids", ref_top_ids)
        if ref_top_ids.shape[-1] == 0:
            raise ValueError("ref_top_ids has no ids: its last dimension is empty")
    if keep_ids is not None and keep_offsets is not None:
        _check_ids("keep_ids", keep_ids, labels)
        _check_ids("keep_offsets", keep_offsets, labels)
        if keep_ids.dim() != 1:
            raise ValueError(f"keep_ids must be flat, got shape {tuple(keep_ids.shape)}")
        if keep_offsets.shape != (labels.numel() + 1,):
            raise ValueError(
                f"keep_offsets has shape {tuple(keep_offsets.shape)}, "
                f"but {labels.numel()} labels need {labels.numel() + 1} offsets"
            )
    return Picks(
        ids=_by_token(ids),
        ref_top_ids=_by_token(ref_top_ids),
        ref_top_logprobs=_by_token(ref_top_logprobs),
        keep_ids=keep_ids,
        keep_offsets=keep_offsets,
    )


class _Section(NamedTuple):
    """One kind of pick, flat. Ids are -1 in masked rows."""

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


def _keep_section(picks: Picks, *, live: Tensor, vocab_size: int, require: _Require) -> _Section:
    if picks.keep_ids is None or picks.keep_offsets is None:
        return _per_token_section("keep_ids", None, live=live, vocab_size=vocab_size, require=require)
    offsets = picks.keep_offsets.long().contiguous()
    count = len(picks.keep_ids)
    require(offsets[:1] == 0, values=offsets[:1], message="keep_offsets must start at 0")
    require(offsets[-1:] == count, values=offsets[-1:], message=f"keep_offsets must end at the {count} keep_ids")
    require(offsets.diff() >= 0, values=offsets[1:], message="keep_offsets must never decrease")
    rows = torch.searchsorted(offsets[1:-1], torch.arange(count, device=live.device), right=True)
    ids = picks.keep_ids.long()
    message = f"an id in keep_ids is outside the vocabulary of {vocab_size} tokens"
    require(~live[rows] | ((ids >= 0) & (ids < vocab_size)), values=ids, message=message)
    return _Section(rows=rows, ids=torch.where(live[rows], ids, -1))


def _first_with_entry(entry_of: Tensor, *, entries: int) -> Tensor:
    """For each of the entries, the first of these picks that has it, or their number if none has."""
    picks = torch.arange(len(entry_of), device=entry_of.device)
    return entry_of.new_full((entries,), len(entry_of)).scatter_reduce_(0, entry_of, picks, "amin")


def _counts(section: _Section, *, firsts: Tensor) -> Tensor:
    return (section.ids >= 0) & (firsts == torch.arange(len(firsts), device=firsts.device))


def _possible_ids(ids: Tensor | None, logprobs: Tensor | None) -> Tensor | None:
    """A top-k reference's ids, with padding in place of those that have no probability."""
    return ids if ids is None or logprobs is None else ids.masked_fill(logprobs <= PLACEHOLDER, -1)


def _check_reference(logprobs: Tensor, *, section: _Section, firsts: Tensor, counts: Tensor, require: _Require) -> None:
    flat = logprobs.flatten()
    mass = torch.where(counts, flat.float().exp(), 0).view(logprobs.shape).sum(1)
    message = "the probabilities of ref_top_logprobs must sum to at most 1 for each token (are they logits?)"
    require(mass <= _MOST_MASS, values=mass, message=message)
    message = "ref_top_ids repeats an id with another logprob (pad with -1)"
    require((section.ids < 0) | (flat == flat.index_select(0, firsts)), values=section.ids, message=message)


def _empty_arranged(*, targets: Targets, picks: Picks) -> Arranged:
    count = targets.labels.shape[0]
    ids, ref_top, keep = (0 if x is None else x.numel() for x in (picks.ids, picks.ref_top_ids, picks.keep_ids))
    total = count + ids + ref_top + keep
    width = 0 if picks.ref_top_ids is None else picks.ref_top_ids.shape[1] + 2
    new = targets.labels.new_empty
    return Arranged(
        rows=new(total, dtype=torch.long),
        ids=new(total, dtype=torch.long),
        omitted=new(total, dtype=torch.bool),
        omitted_columns=new(count, width, dtype=torch.int32),
        of_labels=new(count, dtype=torch.long),
        of_ids=new(ids, dtype=torch.long),
        of_ref_top=new(ref_top, dtype=torch.long),
        of_keep=new(keep, dtype=torch.long),
        ref_top_counts=new(ref_top, dtype=torch.bool),
        keep_counts=new(keep, dtype=torch.bool),
        label_in_ref_top=new(count, dtype=torch.bool),
    )


@records.operator(fake=_empty_arranged)
def arrange(*, targets: Targets, picks: Picks) -> Arranged:
    """Give each picked token of each row one entry, however often it is picked, so that its gradients add up.

    Bad values raise on a CPU and assert on a GPU. Every rank has the same picks, so all of them refuse.
    """
    per_token.check_values(targets)
    return _arrange(targets, picks, require=per_token.require)


def _arrange(targets: Targets, picks: Picks, *, require: _Require) -> Arranged:
    live = targets.live()
    vocab_size = targets.vocab_size
    section_of = functools.partial(_per_token_section, live=live, vocab_size=vocab_size, require=require)
    labels = section_of("labels", targets.labels[:, None])
    ref_top = section_of("ref_top_ids", _possible_ids(picks.ref_top_ids, picks.ref_top_logprobs))
    keep = _keep_section(picks, live=live, vocab_size=vocab_size, require=require)
    sections = [labels, section_of("ids", picks.ids), ref_top, keep]

    rows = torch.cat([section.rows for section in sections])
    ids = torch.cat([section.ids for section in sections])
    places, order = (rows * (vocab_size + 1) + ids).sort()
    is_new = places.diff(prepend=places[:1] - 1) != 0
    newest = (torch.arange(len(order), device=order.device) * is_new).cummax(0).values
    entry_of = torch.empty_like(order).scatter_(0, order, newest)
    sizes = [len(section.ids) for section in sections]
    of_labels, of_ids, of_ref_top, of_keep = (part.clone() for part in entry_of.split(sizes))

    first_in_keep = _first_with_entry(of_keep, entries=len(order))
    if picks.keep_offsets is not None:
        is_kept = first_in_keep[of_labels] < len(of_keep)
        has_set = live & (picks.keep_offsets.diff() > 0)
        require(is_kept | ~has_set, values=labels.ids, message="a label is outside its keep set")

    first_in_ref_top = _first_with_entry(of_ref_top, entries=len(order))
    firsts = first_in_ref_top.index_select(0, of_ref_top)
    ref_top_counts = _counts(ref_top, firsts=firsts)
    omitted = first_in_ref_top < len(of_ref_top)
    label_in_ref_top = live & omitted[of_labels]
    omitted.index_fill_(0, of_labels, True)
    omitted_columns = ids.new_empty(len(live), 0, dtype=torch.int32)
    if picks.ref_top_logprobs is not None:
        _check_reference(picks.ref_top_logprobs, section=ref_top, firsts=firsts, counts=ref_top_counts, require=require)
        omitted_columns = _columns(labels.ids[:, None], ref_top.ids.view(picks.ref_top_logprobs.shape), targets.start)

    return Arranged(
        rows=rows.index_select(0, order),
        ids=ids.index_select(0, order).masked_fill_(~is_new, -1),
        omitted=omitted,
        omitted_columns=omitted_columns,
        of_labels=of_labels,
        of_ids=of_ids,
        of_ref_top=of_ref_top,
        of_keep=of_keep,
        ref_top_counts=ref_top_counts,
        keep_counts=_counts(keep, firsts=first_in_keep.index_select(0, of_keep)),
        label_in_ref_top=label_in_ref_top,
    )


def _columns(labels: Tensor, ids: Tensor, start: int) -> Tensor:
    """As `Targets.omitted` has them."""
    columns = torch.cat([labels, ids, torch.full_like(labels, -1)], dim=1).int() - start
    return columns.masked_fill_(columns < 0, NO_COLUMN).sort(1).values


def check_picks(*, labels: Tensor, live: Tensor, vocab_size: int, **given: Tensor | None) -> None:
    """Raise what the ops would for the picks `given`, ahead of them and on any device. It copies them to the host."""
    picks = make_picks(labels, **given)
    if picks is not None:
        targets = Targets(labels=labels.flatten().cpu(), mask=live.flatten().cpu(), vocab_size=vocab_size)
        arrange(targets=targets, picks=Picks(*[None if tensor is None else tensor.cpu() for tensor in picks]))


def picks_are_valid(*, labels: Tensor, live: Tensor, vocab_size: int, **given: Tensor | None) -> Tensor:
    """Whether `check_picks` would pass their values, as one boolean on the device and with no host sync."""
    picks = make_picks(labels, **given)
    verdicts = [live.new_ones((), dtype=torch.bool)]
    if picks is not None:
        targets = Targets(labels=labels.flatten(), mask=live.flatten(), vocab_size=vocab_size)
        _arrange(targets, picks, require=lambda good, **_: verdicts.append(good.all()))
    return torch.stack(verdicts).all()
