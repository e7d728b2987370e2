"""Work out, before any pass, which sequences each reference has to read, and which of its tokens are the policy's.

The host waits for the device once, for a table of the batch's tokens, and does the rest itself.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.pairing import Exchange, Pairing
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch, View
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS
from megatron_kl.mcore.step.views import Selection, in_own_view

_UNSCORED = -2  # in place of a domain
_FP8_TOKENS = 128  # its GEMMs and its blocks of scales take multiples of this


class Reader(NamedTuple):
    """A reader is one reference, as far as its assignment depends on it."""

    domains: list[int]
    chunks: Chunks
    can_select: bool


class Reading(NamedTuple):
    """A reference reads one micro-batch like this."""

    selection: Selection | None  # None for all of it
    pairing: Pairing | None = None  # None except on the last stage, and where a rank only keeps in step with others

    def call(self, call: Call) -> Call:
        call = in_own_view(call).without(BATCH_KEYWORDS)
        return call if self.selection is None else self.selection.of(call)

    def paired(self) -> Pairing:
        """Return the pairing for the pass that `call` makes."""
        assert self.pairing is not None
        if self.selection is None:
            return self.pairing
        return dataclasses.replace(self.pairing, sources=self.selection.places(self.pairing.sources))


# For each minibatch, the micro-batches that a reference reads, by their indices and in order.
Assignment = list[dict[int, Reading]]


class _Tokens(NamedTuple):
    """These are a view's scored tokens on all context-parallel ranks, sequence by sequence and in order."""

    ranks: Tensor
    places: Tensor  # among their rank's flattened tokens
    sequences: Tensor
    labels: Tensor
    domains: Tensor
    set_sizes: Tensor
    lengths: Tensor  # of each sequence on one rank, scored or not


def assign(minibatches: Sequence[MiniBatch], readers: Sequence[Reader], policy: Chunks) -> list[Assignment]:
    """Return each reader's assignment. This is a collective of the whole job.

    All ranks give a reference equally many micro-batches, since its layers may span data-parallel ranks.
    """
    microbatches = [micro for minibatch in minibatches for micro in minibatch.microbatches]
    tokens = dict(zip(microbatches, _read_tokens(microbatches, policy.cp), strict=True))
    with groups.failing_together(policy.world):
        for index, (ours, its) in enumerate(tokens.values()):
            _check_pairs(ours, its, micro_batch=index)

    readings = [[_readings(minibatch, tokens, reader, policy) for minibatch in minibatches] for reader in readers]
    needed = [[sum(each.pairing is not None for each in part.values()) for part in parts] for parts in readings]
    local = torch.tensor(needed, device="cpu").to(policy.device, non_blocking=True)
    most = groups.all_reduce(local, policy.world, dist.ReduceOp.MAX).tolist()
    assignments = [
        [_first(part, count=count, multiple=policy.microbatch_multiple) for part, count in zip(*pair, strict=True)]
        for pair in zip(readings, most, strict=True)
    ]
    for_other_stages = [[{i: Reading(each.selection) for i, each in part.items()} for part in a] for a in assignments]
    of_last_stage = groups.gather_objects(for_other_stages, policy.pp)[-1]
    return of_last_stage if policy.last is None else assignments


def _read_tokens(microbatches: Sequence[MicroBatch], cp_group: groups.Group) -> list[tuple[_Tokens, _Tokens]]:
    """Return each micro-batch's tokens as the policy has them, and as a reference does."""
    if not microbatches:
        return []
    views = [View(micro.labels, micro.mask, micro.sequences) for micro in microbatches]
    tables = [
        _table(view, domain_ids=micro.domain_ids, keep_offsets=micro.request.keep_offsets)
        for view, micro in zip(views, microbatches, strict=True)
    ]
    own_views = [micro.ref_view for micro in microbatches if micro.ref_view is not None]
    tables += [_table(view) for view in own_views]
    on_host = groups.all_gather(torch.cat(tables, 1)[None], cp_group).cpu()
    parts = on_host.split([table.shape[1] for table in tables], dim=2)
    tokens = [_scored(part, len(view.sequences)) for part, view in zip(parts, views + own_views, strict=True)]
    return list(zip(tokens[: len(views)], tokens[-len(views) :], strict=True))


def _table(view: View, *, domain_ids: Tensor | None = None, keep_offsets: Tensor | None = None) -> Tensor:
    places = view.sequences.places
    domains = torch.where(view.mask, 0 if domain_ids is None else domain_ids, _UNSCORED)
    set_sizes = torch.zeros_like(domains) if keep_offsets is None else keep_offsets.diff().long().view_as(domains)
    return torch.stack([places.ids, places.unsplit, view.labels.long(), domains, set_sizes]).flatten(1)


def _scored(tables: Tensor, num_sequences: int) -> _Tokens:
    """`tables` are [ranks, 5, tokens]."""
    sequences, unsplit, labels, domains, set_sizes = tables.unbind(1)
    ranks, places = (domains != _UNSCORED).nonzero(as_tuple=True)
    order = unsplit[ranks, places].argsort()
    where = (ranks[order], places[order])
    return _Tokens(
        ranks=where[0],
        places=where[1],
        sequences=sequences[where],
        labels=labels[where],
        domains=domains[where],
        set_sizes=set_sizes[where],
        lengths=sequences[0].bincount(minlength=num_sequences),
    )


def _check_pairs(ours: _Tokens, its: _Tokens, *, micro_batch: int) -> None:
    if ours is its:
        return

    def named(sequence: Tensor) -> str:
        return f"sequence {int(sequence)} of micro-batch {micro_batch} on rank {dist.get_rank()}, counted from 0,"

    size = max(len(ours.lengths), len(its.lengths))
    our_counts = ours.sequences.bincount(minlength=size)
    its_counts = its.sequences.bincount(minlength=size)
    for sequence in (our_counts != its_counts).nonzero()[:1, 0]:
        raise ValueError(
            f"{named(sequence)} has {int(our_counts[sequence])} scored tokens, but {int(its_counts[sequence])} in "
            "ref_inputs. The two pair up in order, so the loss_mask of ref_inputs must cover the same response."
        )
    for token in (ours.labels != its.labels).nonzero()[:1, 0]:
        raise ValueError(
            f"{named(ours.sequences[token])} has the label {int(ours.labels[token])} where ref_inputs has "
            f"{int(its.labels[token])}. Both must score the same response: is one of them shifted?"
        )


def _readings(
    minibatch: MiniBatch, tokens: dict[MicroBatch, tuple[_Tokens, _Tokens]], reader: Reader, policy: Chunks
) -> dict[int, Reading]:
    """Return one for each micro-batch of the share. Where the reader has no token, it is as small as can be."""
    readings = {}
    for index, micro in zip(minibatch.share.indices, minibatch.in_share(), strict=False):
        ours, its = tokens[micro]
        is_wanted = torch.isin(ours.domains, torch.tensor(reader.domains, device="cpu"))
        pairing = None
        sequences = its.sequences[is_wanted].unique().tolist()
        if sequences:
            pairing = _pairing(micro, ours, its, is_wanted, cp_group=policy.cp, tp_group=reader.chunks.tp)
        else:
            sequences = [int(torch.where(its.lengths > 0, its.lengths, math.inf).argmin())]
        is_packed = (micro if micro.ref_view is None else micro.ref_view).sequences.is_packed
        readings[index] = Reading(_selection(sequences, its.lengths, reader, is_packed=is_packed), pairing)
    return readings


def _pairing(
    micro: MicroBatch, ours: _Tokens, its: _Tokens, is_wanted: Tensor, *, cp_group: groups.Group, tp_group: groups.Group
) -> Pairing:
    is_sent = is_wanted & (its.ranks == groups.rank(cp_group))
    is_received = is_wanted & (ours.ranks == groups.rank(cp_group))
    receivers = ours.ranks[is_sent]
    senders = its.ranks[is_received]
    targets = ours.places[is_received][senders.argsort(stable=True)]
    exchange = None
    if (is_wanted & (ours.ranks != its.ranks)).any():
        sent, received = (ranks.bincount(minlength=groups.size(cp_group)).tolist() for ranks in (receivers, senders))
        exchange = Exchange(sent=sent, received=received, group=cp_group)
    mask = torch.zeros(micro.mask.numel(), dtype=torch.bool, device="cpu").index_fill_(0, targets, True)
    return Pairing(
        sources=its.places[is_sent][receivers.argsort(stable=True)],
        targets=targets,
        mask=mask.view(micro.mask.shape).to(micro.mask.device, non_blocking=True),
        num_with_set=int(ours.set_sizes[is_received].count_nonzero()),
        exchange=exchange,
        tp_group=tp_group,
    )


def _selection(sequences: list[int], lengths: Tensor, reader: Reader, *, is_packed: bool) -> Selection | None:
    chosen = lengths[sequences]
    if not reader.can_select or chosen.sum() == lengths.sum():
        return None
    config = reader.chunks.config
    multiple = groups.size(reader.chunks.tp) if config.sequence_parallel else 1
    if config.fp8 or config.fp4:
        multiple *= _FP8_TOKENS
    filler = -int(chosen.sum()) % multiple if is_packed else 0
    if filler > lengths.max():  # longer than the pack's max_seqlen allows
        return None
    ends = lengths.cumsum(0)[sequences]
    spans = list(zip((ends - chosen).tolist(), ends.tolist(), strict=True))
    return Selection(sequences=sequences, spans=spans, filler=filler, cp_size=groups.size(reader.chunks.cp))


def _first(readings: dict[int, Reading], *, count: int, multiple: int) -> dict[int, Reading]:
    """Keep `count` of them, rounded up to a `multiple`, and first those that have a pairing."""
    by_need = sorted(readings, key=lambda index: readings[index].pairing is None)
    return {index: readings[index] for index in sorted(by_need[: math.ceil(count / multiple) * multiple])}
