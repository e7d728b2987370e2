"""Count each domain's tokens in each sequence, for the controllers whose unit is a sequence."""

import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.inputs import split_like
from megatron_kl.mcore.step.microbatch import MicroBatch
from megatron_kl.rl.meters import flattened


def count_domains(microbatches: Sequence[MicroBatch], chunks: Chunks, *, num_domains: int) -> list[int]:
    """Set `kl_tokens` and `domain_tokens`, and return how many sequences have each domain. It is a collective."""
    num_sequences = torch.zeros(num_domains, dtype=torch.long, device=chunks.device)
    if microbatches:
        *firsts, total = itertools.accumulate((len(micro.sequences) for micro in microbatches), initial=0)
        pairs = zip(microbatches, firsts, strict=True)
        rows = flattened(micro.sequences.places.ids + first for micro, first in pairs)
        # The first column is for the tokens with no KL.
        cells = rows * (num_domains + 1) + flattened(cast(Tensor, micro.domain_ids) for micro in microbatches) + 1
        counts = torch.zeros(total * (num_domains + 1), dtype=torch.long, device=chunks.device)
        groups.all_reduce(counts.index_add_(0, cells, torch.ones_like(cells)), chunks.cp)
        table = counts.view(total, -1)[:, 1:]
        masks = [micro.mask for micro in microbatches]
        by_micro = zip(
            microbatches, split_like(table.sum(1)[rows], masks), split_like(counts[cells], masks), strict=True
        )
        for micro, kl_tokens, domain_tokens in by_micro:
            micro.kl_tokens = kl_tokens
            micro.domain_tokens = domain_tokens
        if chunks.counts_sequences:
            num_sequences = (table > 0).sum(0)
    return groups.all_reduce(num_sequences, chunks.world).tolist()
