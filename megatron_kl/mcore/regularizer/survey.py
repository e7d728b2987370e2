"""Read a rollout batch before any pipeline runs: check it on every rank, and count it over all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.regularizer.loss_scale import LossScale
from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch
from megatron_kl.mcore.regularizer.replay import EXTRA_ARGUMENTS, Replay
from megatron_kl.ops import groups
from megatron_kl.rl.aggregation import aggregation_weights
from megatron_kl.settings import RegularizerSettings


class Survey(NamedTuple):
    """The flags are equal on all ranks."""

    minibatches: list[MiniBatch]
    has_ref_logprobs: bool
    has_sampler_logprobs: bool

    def microbatches(self) -> list[MicroBatch]:
        return [micro for minibatch in self.minibatches for micro in minibatch.microbatches]


def survey(chunks: Chunks, replays: Sequence[Replay], vocab_size: int, settings: RegularizerSettings) -> Survey:
    with groups.failing_together(chunks.world):
        minibatches = [
            MiniBatch(replay, [MicroBatch(call, vocab_size, chunks.cp) for call in replay.survey(chunks)])
            for replay in replays
        ]

    # For each optimizer step: tokens, sequences, micro-batches, and those that have each extra argument.
    counts = torch.zeros(len(replays), 3 + len(EXTRA_ARGUMENTS), dtype=torch.float64, device=chunks.device)
    for row, minibatch in zip(counts, minibatches, strict=True):
        for micro in minibatch.microbatches:
            lengths = micro.sequences.sum(micro.mask)
            micro.seq_tokens = micro.sequences.spread(lengths)
            if chunks.reports and groups.rank(chunks.cp) == 0:
                row[0] += lengths.sum(dtype=torch.float64)
                row[1] += (lengths > 0).sum()
                row[2:] += row.new_tensor([1, *(getattr(micro, name) is not None for name in EXTRA_ARGUMENTS)])
    counts = groups.all_reduce(counts, chunks.world).long().cpu()

    for minibatch, (tokens, sequences, *_) in zip(minibatches, counts.tolist(), strict=True):
        minibatch.num_tokens, minibatch.num_sequences = tokens, sequences
        for micro in minibatch.microbatches:
            micro.scale = LossScale(chunks, minibatch.replay.num_microbatches, tokens)
            micro.weights = aggregation_weights(
                micro.mask,
                settings.aggregation,
                tokens=tokens,
                sequences=sequences,
                seq_tokens=micro.seq_tokens,
                norm_length=settings.norm_length,
            )
    total, *given = counts.sum(0)[2:].tolist()
    for name, count in zip(EXTRA_ARGUMENTS, given, strict=True):
        if 0 < count < total:
            raise ValueError(f"{count} of {total} micro-batches pass {name}: all must, or none")
    return Survey(minibatches, *(count > 0 for count in given))
