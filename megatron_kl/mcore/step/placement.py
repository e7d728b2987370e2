"""Turn a batch's KL into penalties on its rewards or advantages."""

import functools
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.coefficients import coefficients, weighted
from megatron_kl.mcore.step.inputs import split_like
from megatron_kl.mcore.step.microbatch import MicroBatch, Penalty
from megatron_kl.rl.advantages import centred_penalty, masked_totals
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import flattened
from megatron_kl.settings import RegularizerSettings


def place_penalties(
    microbatches: list[MicroBatch], state: KLState, settings: RegularizerSettings, *, term: KLTerm
) -> None:
    """Give each micro-batch its `penalty`. It is a collective over the last stage's DP and CP ranks."""
    # A batch that is scored again keeps its penalties, which the loop may have taken already.
    if not microbatches or microbatches[0].penalty is not None:
        return
    # The whole batch at once, so that the launches don't grow with its micro-batches.
    masks = [micro.mask for micro in microbatches]
    mask = flattened(masks)
    kl = _measured(microbatches, term, mask=mask, source=settings.kl_source)
    coef, by_domain = coefficients(state)
    if by_domain is not None or microbatches[0].request.kl_weights is not None:
        pairs = zip(microbatches, split_like(kl, masks), strict=True)
        kl = flattened(weighted(part, micro, by_domain=by_domain) for micro, part in pairs)
    if settings.kl_placement == "advantage":
        domains = [mask]
        if by_domain is not None:  # each is centred on its own, so that one's coefficient doesn't shift another's
            ids = _joined(micro.domain_ids for micro in microbatches)
            domains = [ids == index for index in range(len(state.domains))]
        totals = torch.stack([masked_totals(kl, domain) for domain in domains])
        groups.all_reduce(totals, state.chunks.data_parallel)
        each = (centred_penalty(kl, domain, its_totals) for domain, its_totals in zip(domains, totals, strict=True))
        centred = -coef * functools.reduce(torch.add, each).float()
        penalties = [Penalty(values=part, per_sequence=False) for part in split_like(centred, masks)]
    else:
        pairs = zip(microbatches, split_like(coef * kl, masks), strict=True)
        penalties = [_in_reward(micro, part, level=settings.kl_reward_level) for micro, part in pairs]
    for micro, penalty in zip(microbatches, penalties, strict=True):
        micro.penalty = penalty


def _measured(microbatches: list[MicroBatch], term: KLTerm, *, mask: Tensor, source: str) -> Tensor:
    """Return each token's KL, in one dimension."""
    if term.dense:
        return _joined(None if micro.measured is None else micro.measured.dense_kl for micro in microbatches)
    if source == "sampler":
        logprobs = _joined(micro.sampler_logprobs for micro in microbatches)
    else:
        logprobs = _joined(micro.start_logprobs for micro in microbatches)
    return term.estimate(logprobs, _joined(micro.ref_logprobs for micro in microbatches), mask=mask)


def _joined(parts: Iterable[Tensor | None]) -> Tensor:
    """Join values that the passes so far have given every micro-batch."""
    return flattened(cast(list[Tensor], list(parts)))


def _in_reward(micro: MicroBatch, penalty: Tensor, *, level: str) -> Penalty:
    if level == "sequence":
        return Penalty(values=micro.sequences.sum(penalty), per_sequence=True)
    return Penalty(values=torch.where(micro.mask, micro.sequences.to_go(penalty), 0), per_sequence=False)
