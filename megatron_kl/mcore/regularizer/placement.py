"""Turn a batch's KL into penalties on its rewards or advantages."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.regularizer.microbatch import MicroBatch, MiniBatch, Penalty
from megatron_kl.ops import groups
from megatron_kl.rl.advantages import centred_penalty, masked_totals
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.settings import RegularizerSettings


def place_penalties(
    minibatches: list[MiniBatch], chunks: Chunks, settings: RegularizerSettings, *, term: KLTerm, coef: float
) -> None:
    """Give each micro-batch its `penalty`. A collective over the last stage's data- and context-parallel ranks."""
    if chunks.last is None:
        return
    microbatches = [micro for minibatch in minibatches for micro in minibatch.microbatches]
    kls = {micro: _measured(micro, term, source=settings.kl_source) for micro in microbatches}
    if settings.kl_placement == "advantage":
        penalties = _centred(kls, coef=coef, group=chunks.dp_cp)
    else:
        penalties = {
            micro: _in_reward(micro, kl, coef=coef, level=settings.kl_reward_level) for micro, kl in kls.items()
        }
    for minibatch in minibatches:
        minibatch.microbatches[:] = [
            dataclasses.replace(micro, penalty=penalties[micro]) for micro in minibatch.microbatches
        ]


def _measured(micro: MicroBatch, term: KLTerm, *, source: str) -> Tensor:
    if source == "sampler":
        assert micro.sampler_logprobs is not None and micro.ref_logprobs is not None
        return term.estimate(micro.sampler_logprobs, micro.ref_logprobs, mask=micro.mask)
    assert micro.start is not None and micro.start.kl is not None
    return micro.start.kl


def _centred(kls: dict[MicroBatch, Tensor], *, coef: float, group: groups.Group) -> dict[MicroBatch, Penalty]:
    totals = torch.stack([masked_totals(kl, micro.mask) for micro, kl in kls.items()]).sum(0)
    totals = groups.all_reduce(totals, group)
    return {
        micro: Penalty(values=-coef * centred_penalty(kl, micro.mask, totals).float(), per_sequence=False)
        for micro, kl in kls.items()
    }


def _in_reward(micro: MicroBatch, kl: Tensor, *, coef: float, level: str) -> Penalty:
    if level == "sequence":
        return Penalty(values=coef * micro.sequences.sum(kl), per_sequence=True)
    return Penalty(values=coef * torch.where(micro.mask, micro.sequences.to_go(kl), 0), per_sequence=False)
