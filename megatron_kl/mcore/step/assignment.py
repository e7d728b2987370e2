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


def assign(
    minibatches: Sequence[MiniBatch], readers: Sequence[Reader], policy: Chunks, *, in_lockstep: bool
) -> list[Assignment]:
    """Return each reader's assignment. This is a collective of the whole job.

    All ranks give a reference equally many micro-batches, since its layers may span data-parallel ranks. With
    `in_lockstep`, those have the same indices too.
    """
    microbatches = [micro for minibatch in minibatches for micro in minibatch.microbatches]
    tokens = _read_tokens(microbatches, policy.cp)
    with groups.failing_together(policy.world):
        for index, micro in enumerate(microbatches):
            if micro.ref_view is not None:
                _check_length(micro.ref_view, readers)
                _check_pairs(*tokens[micro], micro_batch=index)

    readings = [_readings(minibatch, tokens, reader, policy) for reader in readers for minibatch in minibatches]
    chosen = _chosen(
        readings, policy, in_lockstep=in_lockstep, most=max(m.replay.num_microbatches for m in minibatches)
    )
    unpaired = [{index: Reading(reading.selection) for index, reading in part.items()} for part in chosen]
    of_last_stage = groups.gather_objects(unpaired, policy.pp)[-1]
    parts = iter(of_last_stage if policy.last is None else chosen)
    return [[next(parts) for _ in minibatches] for _ in readers]


def _chosen(
    readings: list[dict[int, Reading]], policy: Chunks, *, in_lockstep: bool, most: int
) -> list[dict[int, Reading]]:
    """Keep those that have a pairing, and as many others as keep the ranks in step. An index is below `most`."""
    needs = [[index in part and part[index].pairing is not None for index in range(most)] for part in readings]
    local = torch.tensor([[sum(need), *need] for need in needs], device="cpu").to(policy.device, non_blocking=True)
    reduced = groups.all_reduce(local, policy.world, dist.ReduceOp.MAX).tolist()
    multiple = policy.microbatch_multiple
    chosen = []
    for part, own_need, (count, *anyones_need) in zip(readings, needs, reduced, strict=True):
        need = anyones_need if in_lockstep else own_need
        count = math.ceil(max(count, sum(need)) / multiple) * multiple
        by_need = sorted(part, key=need.__getitem__, reverse=True)
        chosen.append({index: part[index] for index in sorted(by_need[:count])})
    return chosen


def _read_tokens(
    microbatches: Sequence[MicroBatch], cp_group: groups.Group
) -> dict[MicroBatch, tuple[_Tokens, _Tokens]]:
    """Return each micro-batch's tokens as the policy has them, and as a reference does."""
    if not microbatches:
        return {}
    tables = []
    for micro in microbatches:
        view = View(micro.labels, micro.mask, micro.sequences)
        tables.append(_table(view, domain_ids=micro.domain_ids, keep_offsets=micro.request.keep_offsets))
        if micro.ref_view is not None:
            tables.append(_table(micro.ref_view))
    on_host = groups.all_gather(torch.cat(tables, 1)[None], cp_group).cpu()
    parts = iter(on_host.split([table.shape[1] for table in tables], dim=2))
    tokens = {}
    for micro in microbatches:
        ours = _scored(next(parts), len(micro.sequences))
        tokens[micro] = (ours, ours if micro.ref_view is None else _scored(next(parts), len(micro.ref_view.sequences)))
    return tokens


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


def _check_length(view: View, readers: Sequence[Reader]) -> None:
    length = view.labels.shape[1]
    for reader in readers:
        if length % (multiple := _split_over(reader.chunks)):
            raise ValueError(
                f"ref_inputs is {length} tokens long on a rank, which sequence parallelism can't split over {multiple} "
                "ranks: pad it"
            )


def _split_over(chunks: Chunks) -> int:
    return groups.size(chunks.tp) if chunks.config.sequence_parallel else 1


def _check_pairs(ours: _Tokens, its: _Tokens, *, micro_batch: int) -> None:
    def named(sequence: Tensor) -> str:
        return f"sequence {int(sequence)} of micro-batch {micro_batch} on rank {dist.get_rank()}, counted from 0,"

    size = max(len(ours.lengths), len(its.lengths))
    our_counts = ours.sequences.bincount(minlength=size)
    its_counts = its.sequences.bincount(minlength=size)
    if not torch.equal(our_counts, its_counts):
        sequence = (our_counts != its_counts).nonzero()[0, 0]
        raise ValueError(
            f"{named(sequence)} has {int(our_counts[sequence])} scored tokens, but {int(its_counts[sequence])} in "
            "ref_inputs. The two pair up in order, so the loss_mask of ref_inputs must cover the same response."
        )
    if not torch.equal(ours.labels, its.labels):
        token = (ours.labels != its.labels).nonzero()[0, 0]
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
    multiple = _split_over(reader.chunks)
    if config.fp8 or config.fp4:
        multiple *= _FP8_TOKENS
    filler = -int(chosen.sum()) % multiple if is_packed else 0
    if filler > lengths.max():  # longer than the pack's max_seqlen allows
        return None
    ends = lengths.cumsum(0)[sequences]
    spans = list(zip((ends - chosen).tolist(), ends.tolist(), strict=True))
    return Selection(sequences=sequences, spans=spans, filler=filler, cp_size=groups.size(reader.chunks.cp))
