"""Turn a batch's KL into penalties on its rewards or advantages."""

import torch
from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.regularizer.microbatch import MicroBatch
from megatron_kl.ops import groups
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.advantages import centred_penalty, masked_totals
from megatron_kl.settings import RegularizerSettings


def place_penalties(
    chunks: Chunks, microbatches: list[MicroBatch], settings: RegularizerSettings, estimator: str, coef: float
) -> None:
    """A collective over the last stage's data- and context-parallel ranks."""

    def measured(micro: MicroBatch) -> Tensor:
        if settings.kl_source == "sampler":
            assert micro.sampler_logprobs is not None and micro.ref_logprobs is not None
            return kl_estimate(micro.sampler_logprobs, micro.ref_logprobs, estimator, mask=micro.mask)
        assert micro.start_kl is not None
        return micro.start_kl

    pairs = [(micro, measured(micro)) for micro in microbatches]
    if pairs and settings.kl_placement == "advantage":
        totals = groups.all_reduce(torch.stack([masked_totals(kl, m.mask) for m, kl in pairs]).sum(0), chunks.dp_cp)
    for micro, kl in pairs:
        micro.penalty_pending = True
        if settings.kl_placement == "advantage":
            micro.advantage_penalty = -coef * centred_penalty(kl, micro.mask, totals).float()
        elif settings.kl_reward_level == "token":
            micro.advantage_penalty = coef * torch.where(micro.mask, micro.sequences.to_go(kl), 0)
        else:
            micro.reward_penalty = coef * micro.sequences.sum(kl)
