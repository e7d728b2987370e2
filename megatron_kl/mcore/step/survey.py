"""Read a rollout batch before any pipeline runs: check it on every rank, and count it over all of them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.distributed.shared_errors import SharedErrors
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.model.no_trace import state_restored
from megatron_kl.mcore.model.streams import model_streams
from megatron_kl.mcore.step.domain_counts import count_domains
from megatron_kl.mcore.step.inputs import read_microbatches, split_like
from megatron_kl.mcore.step.loss_scale import LossScale
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.step.replay import BATCH_KEYWORDS, NothingToScoreError, Replay
from megatron_kl.rl.aggregation import aggregation_weights
from megatron_kl.rl.fraction import Share
from megatron_kl.rl.meters import flattened
from megatron_kl.settings import RegularizerSettings


class Survey(NamedTuple):
    """This is known of a rollout batch before any pass. All but the minibatches is equal on all ranks."""

    minibatches: list[MiniBatch]
    passed: frozenset[str]  # those of BATCH_KEYWORDS that the forward step passes
    has_mask: bool  # whether any micro-batch has a loss_mask, or a label of -100
    has_weighted_mask: bool  # whether any loss_mask holds anything but 0 and 1
    can_select: bool  # whether a reference could read only some sequences of each micro-batch
    ranks_talk: bool  # whether the forward step may make collectives over data-parallel ranks
    sequences_by_domain: list[int] | None  # with domain_ids

    @property
    def has_own_view(self) -> bool:
        return "ref_inputs" in self.passed

    @property
    def has_sampler_logprobs(self) -> bool:
        return "sampler_logprobs" in self.passed

    @property
    def has_reference(self) -> bool:
        return "ref_logprobs" in self.passed or "ref_top_ids" in self.passed


class _Counts(NamedTuple):
    """One optimizer step has these, over all ranks."""

    tokens: int
    sequences: int


def survey(
    chunks: Chunks,
    replays: Sequence[Replay],
    settings: RegularizerSettings,
    *,
    vocab_size: int,
    num_domains: int = 0,
    errors: SharedErrors | None = None,
) -> Survey:
    """This is a collective of the whole job. `replays` has an entry for each optimizer step.

    A caller that surveys again and again keeps its `errors`. NothingToScoreError is raised on all ranks, or on none.
    """
    calls: list[Arguments] = []
    refusal = None
    modules = chunks.modules()
    streams = model_streams(modules, chunks.device)
    with (errors or SharedErrors(chunks.world)).block():
        collectives = chunks.count_data_parallel_collectives() if num_domains else 0
        try:
            with state_restored(modules):  # the forward step may queue routes, which no pass is there to use
                calls = [call for replay in replays for call in replay.record(chunks, streams=streams)]
        except NothingToScoreError as error:
            refusal = str(error)
        talks = num_domains > 0 and chunks.count_data_parallel_collectives() != collectives
        microbatches, has_weights = read_microbatches(
            calls, settings, vocab_size=vocab_size, num_domains=num_domains, cp_group=chunks.cp
        )
    has_loss_mask = any(call["loss_mask"] is not None for call in calls)
    has_mask = has_loss_mask or any(micro.num_scored < micro.labels.numel() for micro in microbatches)

    passing = [sum(call[name] is not None for call in calls) for name in BATCH_KEYWORDS]
    own_views = [has_own for replay in replays for has_own in replay.own_views]
    is_whole = not all(replay.can_select for replay in replays)
    flags = [refusal is not None, has_mask, has_weights, talks, is_whole, any(own_views), not all(own_views)]
    local = torch.tensor([*flags, len(calls), *passing], device="cpu")
    reduced = groups.all_reduce(local.to(chunks.device, non_blocking=True), chunks.world)
    refusals, masks, weighted_masks, talking, whole, with_view, without_view, total, *passing = reduced.tolist()
    if refusals:
        raise NothingToScoreError(next(filter(None, groups.gather_objects(refusal, chunks.world))))
    # Ranks that passed different keywords would make different collectives.
    for name, count in zip(BATCH_KEYWORDS, passing, strict=True):
        if 0 < count < total:
            raise ValueError(f"{count} of {total} micro-batches pass {name}: all must, or none, on every rank")
    if with_view and without_view:
        raise ValueError("only some pipeline stages pass ref_inputs: all must, since each runs the reference on them")
    passed = frozenset(itertools.compress(BATCH_KEYWORDS, passing))
    by_domain = count_domains(microbatches, chunks, num_domains=num_domains) if "domain_ids" in passed else None
    return Survey(
        minibatches=_minibatches(chunks, replays, microbatches, settings),
        passed=passed,
        has_mask=masks > 0,
        has_weighted_mask=weighted_masks > 0,
        can_select=whole == 0,
        ranks_talk=talking > 0,
        sequences_by_domain=by_domain,
    )


def _minibatches(
    chunks: Chunks, replays: Sequence[Replay], microbatches: list[MicroBatch], settings: RegularizerSettings
) -> list[MiniBatch]:
    """Count each optimizer step's tokens over all ranks, and give its micro-batches their share of it."""
    remaining = iter(microbatches)
    steps = [list(itertools.islice(remaining, replay.num_microbatches)) for replay in replays]
    lengths = [_lengths(step, cp_group=chunks.cp) for step in steps]
    minibatches = []
    for replay, step, step_lengths, count in zip(replays, steps, lengths, _count(chunks, lengths), strict=True):
        if step:
            scale = LossScale(chunks=chunks, num_microbatches=replay.num_microbatches, total_tokens=count.tokens)
            _set_weights(step, step_lengths, settings, count=count, scale=scale)
        whole = Share(indices=range(replay.num_microbatches), weight=1.0)
        minibatches.append(MiniBatch(replay, step, num_tokens=count.tokens, num_sequences=count.sequences, share=whole))
    return minibatches


def _lengths(step: list[MicroBatch], *, cp_group: groups.Group) -> list[Tensor]:
    """Return, for each micro-batch, the scored tokens of each of its whole sequences."""
    if not step:
        return []
    local = [micro.sequences.count_here(micro.mask) for micro in step]
    return split_like(groups.all_reduce(flattened(local), cp_group), local)


def _count(chunks: Chunks, lengths: list[list[Tensor]]) -> list[_Counts]:
    table = torch.zeros(len(lengths), len(_Counts._fields), dtype=torch.long, device=chunks.device)
    if chunks.counts_sequences:
        joined = [flattened(step_lengths).long() for step_lengths in lengths]
        table = torch.stack([torch.stack([each.sum(), (each > 0).sum()]) for each in joined])
    return [_Counts(*row) for row in groups.all_reduce(table, chunks.world).tolist()]


def _set_weights(
    step: list[MicroBatch], lengths: list[Tensor], settings: RegularizerSettings, *, count: _Counts, scale: LossScale
) -> None:
    masks = [micro.mask for micro in step]
    for micro, its_lengths in zip(step, lengths, strict=True):
        micro.seq_tokens = micro.sequences.spread(its_lengths)
        micro.scale = scale
    weights = aggregation_weights(
        flattened(masks),
        settings.aggregation,
        tokens=count.tokens,
        sequences=count.sequences,
        seq_tokens=flattened(micro.seq_tokens for micro in step),
        norm_length=settings.norm_length,
    )
    for micro, its_weights in zip(step, split_like(weights, masks), strict=True):
        micro.weights = its_weights
