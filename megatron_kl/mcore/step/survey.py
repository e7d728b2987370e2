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
from megatron_kl.mcore.step.inputs import Inputs, read_inputs
from megatron_kl.mcore.step.loss_scale import LossScale
from megatron_kl.mcore.step.microbatch import MicroBatch, MiniBatch, ReferenceScores
from megatron_kl.mcore.step.replay import EXTRA_ARGUMENTS, NothingToScoreError, Replay
from megatron_kl.mcore.step.tokens import split_like
from megatron_kl.ops.scores import check_tail
from megatron_kl.rl.aggregation import aggregation_weights
from megatron_kl.rl.meters import flattened
from megatron_kl.settings import RegularizerSettings


class Survey(NamedTuple):
    """A rollout batch."""

    minibatches: list[MiniBatch]
    passed: frozenset[str]  # those of EXTRA_ARGUMENTS that the forward step passes, equal on all ranks
    has_mask: bool  # whether any micro-batch on any rank has a loss_mask, or a label of -100

    @property
    def has_sampler_logprobs(self) -> bool:
        return "sampler_logprobs" in self.passed

    @property
    def has_reference(self) -> bool:
        return "ref_logprobs" in self.passed or "ref_top_ids" in self.passed


class _Counts(NamedTuple):
    """Of one optimizer step, over all ranks."""

    tokens: int
    sequences: int


def survey(
    chunks: Chunks,
    replays: Sequence[Replay],
    settings: RegularizerSettings,
    *,
    vocab_size: int,
    errors: SharedErrors | None = None,
) -> Survey:
    """A collective of the whole job. `replays` has an entry for each optimizer step.

    A caller that surveys again and again keeps its `errors`. NothingToScoreError is raised on all ranks, or on none.
    """
    calls: list[Arguments] = []
    refusal = None
    modules = chunks.modules()
    streams = model_streams(modules, chunks.device)
    with (errors or SharedErrors(chunks.world)).block():
        try:
            with state_restored(modules):  # the forward step may queue routes, which no pass is there to use
                calls = [call for replay in replays for call in replay.survey(chunks, streams=streams)]
        except NothingToScoreError as error:
            refusal = str(error)
        inputs = read_inputs(calls, vocab_size=vocab_size, cp_group=chunks.cp)
        if estimator := settings.kl_estimator:
            for call in calls:
                check_tail(
                    call["ref_top_logprobs"], estimator=estimator, jsd_beta=settings.kl_jsd_beta, rest=settings.kl_rest
                )
    pairs = zip(calls, inputs, strict=True)
    has_mask = any(call["loss_mask"] is not None or each.num_scored < each.labels.numel() for call, each in pairs)
    passed, has_mask = _passed(chunks, calls, refusal=refusal, has_mask=has_mask)

    remaining = iter(inputs)
    steps = [list(itertools.islice(remaining, replay.num_microbatches)) for replay in replays]
    lengths = [_lengths(step, cp_group=chunks.cp) for step in steps]
    minibatches = []
    for replay, step, step_lengths, count in zip(replays, steps, lengths, _count(chunks, lengths), strict=True):
        scale = LossScale(chunks=chunks, num_microbatches=replay.num_microbatches, total_tokens=count.tokens)
        microbatches = _weighted(step, step_lengths, settings, count=count, scale=scale)
        minibatches.append(MiniBatch(replay, microbatches, num_tokens=count.tokens, num_sequences=count.sequences))
    return Survey(minibatches, passed=passed, has_mask=has_mask)


def _passed(
    chunks: Chunks, calls: list[Arguments], *, refusal: str | None, has_mask: bool
) -> tuple[frozenset[str], bool]:
    """`Survey.passed` and `Survey.has_mask`. Ranks that differed in the first would make different collectives."""
    passing = [sum(call[name] is not None for call in calls) for name in EXTRA_ARGUMENTS]
    local = torch.tensor([refusal is not None, has_mask, len(calls), *passing], device="cpu")
    reduced = groups.all_reduce(local.to(chunks.device, non_blocking=True), chunks.world)
    refusals, masks, total, *counts = reduced.tolist()
    if refusals:
        raise NothingToScoreError(next(filter(None, groups.gather_objects(refusal, chunks.world))))
    given = dict(zip(EXTRA_ARGUMENTS, counts, strict=True))
    for name, count in given.items():
        if 0 < count < total:
            raise ValueError(f"{count} of {total} micro-batches pass {name}: all must, or none, on every rank")
    return frozenset(name for name, count in given.items() if count), masks > 0


def _lengths(step: list[Inputs], *, cp_group: groups.Group) -> list[Tensor]:
    """For each micro-batch, the scored tokens of each of its whole sequences."""
    if not step:
        return []
    local = [inputs.sequences.count_here(inputs.mask) for inputs in step]
    return split_like(groups.all_reduce(flattened(local), cp_group), local)


def _count(chunks: Chunks, lengths: list[list[Tensor]]) -> list[_Counts]:
    table = torch.zeros(len(lengths), len(_Counts._fields), dtype=torch.long, device=chunks.device)
    if chunks.counts_sequences:
        joined = [flattened(step_lengths).long() for step_lengths in lengths]
        table = torch.stack([torch.stack([each.sum(), (each > 0).sum()]) for each in joined])
    return [_Counts(*row) for row in groups.all_reduce(table, chunks.world).tolist()]


def _weighted(
    step: list[Inputs], lengths: list[Tensor], settings: RegularizerSettings, *, count: _Counts, scale: LossScale
) -> list[MicroBatch]:
    if not step:
        return []
    masks = [inputs.mask for inputs in step]
    seq_tokens = [inputs.sequences.spread(each) for inputs, each in zip(step, lengths, strict=True)]
    weights = aggregation_weights(
        flattened(masks),
        settings.aggregation,
        tokens=count.tokens,
        sequences=count.sequences,
        seq_tokens=flattened(seq_tokens),
        norm_length=settings.norm_length,
    )
    return [
        MicroBatch(
            **vars(inputs),
            weights=its_weights,
            seq_tokens=its_seq_tokens,
            scale=scale,
            reference=ReferenceScores(logprobs=inputs.precomputed_logprobs),
        )
        for inputs, its_weights, its_seq_tokens in zip(step, split_like(weights, masks), seq_tokens, strict=True)
    ]
