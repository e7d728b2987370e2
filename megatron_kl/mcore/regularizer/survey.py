"""Read a rollout batch before any pipeline runs: check it on every rank, and count it over all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.regularizer.inputs import Inputs, read_inputs
from megatron_kl.mcore.regularizer.loss_scale import LossScale
from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch, ReferenceScores
from megatron_kl.mcore.regularizer.replay import EXTRA_ARGUMENTS, Replay
from megatron_kl.ops import groups
from megatron_kl.rl.aggregation import aggregation_weights
from megatron_kl.settings import RegularizerSettings


class Survey(NamedTuple):
    """A rollout batch."""

    minibatches: list[MiniBatch]
    passed: frozenset[str]  # those of EXTRA_ARGUMENTS that the forward step passes, equal on all ranks

    @property
    def has_sampler_logprobs(self) -> bool:
        return "sampler_logprobs" in self.passed


class _Counts(NamedTuple):
    """Of one optimizer step, over all ranks."""

    tokens: int
    sequences: int


class _Measured(NamedTuple):
    inputs: Inputs
    lengths: Tensor  # the scored tokens of each whole sequence


def survey(chunks: Chunks, replays: Sequence[Replay], settings: RegularizerSettings, *, vocab_size: int) -> Survey:
    """A collective of the whole job. `replays` has an entry for each optimizer step."""
    checked = []
    all_calls = []
    with groups.failing_together(chunks.world):
        for replay in replays:
            calls = replay.survey(chunks)
            all_calls += calls
            checked.append([read_inputs(call, vocab_size=vocab_size, cp_group=chunks.cp) for call in calls])
    passed = _passed(chunks, all_calls)
    steps = [[_Measured(inputs, inputs.sequences.sum(inputs.mask)) for inputs in step] for step in checked]
    counts = _count(chunks, steps)

    minibatches = []
    for replay, step, count in zip(replays, steps, counts, strict=True):
        scale = LossScale(chunks=chunks, num_microbatches=replay.num_microbatches, total_tokens=count.tokens)
        microbatches = [_weighted(measured, settings, count=count, scale=scale) for measured in step]
        minibatches.append(MiniBatch(replay, microbatches, num_tokens=count.tokens, num_sequences=count.sequences))
    return Survey(minibatches, passed=passed)


def _passed(chunks: Chunks, calls: list[Arguments]) -> frozenset[str]:
    """Each rank of the last stage counts, because they would make other collectives if they differed."""
    local = [len(calls), *(sum(call.get(name) is not None for call in calls) for name in EXTRA_ARGUMENTS)]
    total, *counts = groups.all_reduce(torch.tensor(local, device=chunks.device), chunks.world).tolist()
    given = dict(zip(EXTRA_ARGUMENTS, counts, strict=True))
    for name, count in given.items():
        if 0 < count < total:
            raise ValueError(f"{count} of {total} micro-batches pass {name}: all must, or none, on every rank")
    return frozenset(name for name, count in given.items() if count)


def _count(chunks: Chunks, steps: list[list[_Measured]]) -> list[_Counts]:
    table = torch.zeros(len(steps), len(_Counts._fields), dtype=torch.float64, device=chunks.device)
    if chunks.counts_sequences:
        for row, step in zip(table, steps, strict=True):
            cell = dict(zip(_Counts._fields, row, strict=True))
            for _, lengths in step:
                cell["tokens"] += lengths.sum(dtype=torch.float64)
                cell["sequences"] += (lengths > 0).sum()
    return [_Counts(*row) for row in groups.all_reduce(table, chunks.world).long().tolist()]


def _weighted(measured: _Measured, settings: RegularizerSettings, *, count: _Counts, scale: LossScale) -> MicroBatch:
    inputs = measured.inputs
    seq_tokens = inputs.sequences.spread(measured.lengths)
    weights = aggregation_weights(
        inputs.mask,
        settings.aggregation,
        tokens=count.tokens,
        sequences=count.sequences,
        seq_tokens=seq_tokens,
        norm_length=settings.norm_length,
    )
    reference = ReferenceScores(logprobs=inputs.precomputed_logprobs)
    return MicroBatch(**vars(inputs), weights=weights, seq_tokens=seq_tokens, scale=scale, reference=reference)
