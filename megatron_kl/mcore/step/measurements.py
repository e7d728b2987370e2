"""Measure a rollout batch from the policy's first pass over each token: the KL, and the sampler's mismatch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.microbatch import MicroBatch
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.controllers import FixedKLController
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import Mismatch, flattened
from megatron_kl.settings import RegularizerSettings


class _Measured(NamedTuple):
    """These per-token values have one shape. One that some of the micro-batches lack is None."""

    mask: Tensor
    seq_tokens: Tensor
    domain_ids: Tensor | None
    kl_tokens: Tensor | None
    domain_tokens: Tensor | None
    ref_logprobs: Tensor | None
    initial_logprobs: Tensor | None
    sampler_logprobs: Tensor | None
    logprobs: Tensor
    dense_kl: Tensor | None
    importance_weights: Tensor | None
    clipped: Tensor | None

    def ratio_to_sampler(self) -> Tensor | None:
        """Return the policy's probability over the sampler's, and 0 where masked."""
        if self.sampler_logprobs is None:
            return None
        return torch.where(self.mask, (self.logprobs - self.sampler_logprobs).clamp(max=MAX_EXPONENT).exp(), 0)


def measure(
    microbatches: Sequence[MicroBatch],
    state: KLState,
    *,
    settings: RegularizerSettings,
    term: KLTerm,
    has_sampler_logprobs: bool,
) -> dict[str, float | None]:
    """Show the KL to `state`'s controllers, and return `kl/initial` and `mismatch/*`. It is a collective."""
    chunks = state.chunks
    measured = [micro for micro in microbatches if micro.measured is not None and chunks.counts_tokens]
    in_share = [micro for micro in measured if _has_kl(micro)]
    tokens = _joined(in_share)
    if tokens is not None:
        _show_controllers(state, tokens, term)
    metrics: dict[str, float | None] = {}
    if settings.kl_log_initial:
        meter = FixedKLController(0, unit=settings.kl_unit, group=chunks.world)
        if tokens is not None and tokens.initial_logprobs is not None:
            kl = kl_estimate(tokens.logprobs, tokens.initial_logprobs, "k3")
            meter.observe(kl, tokens.mask, seq_tokens=tokens.seq_tokens)
        metrics["kl/initial"] = meter.step()
    if has_sampler_logprobs:
        # After an optimizer step, the gap to the sampler is no longer the two engines' alone.
        on_start_weights = [micro for micro in measured if micro.start_logprobs is not None]
        metrics.update(_mismatch(on_start_weights, chunks.world))
    return metrics


def mean_kl_to_old(old_and_new: Sequence[tuple[Tensor, Tensor]], chunks: Chunks, *, num_tokens: int) -> float:
    """Estimate KL(old || new) by k3, from logprobs that are 0 where masked. It is a collective of the whole job."""
    total = torch.zeros((), dtype=torch.float64, device=chunks.device)
    if old_and_new and chunks.counts_tokens:
        old, new = map(flattened, zip(*old_and_new, strict=True))
        total += kl_estimate(old, new, "k3").sum(dtype=torch.float64)
    return groups.all_reduce(total, chunks.world).item() / max(num_tokens, 1)


def _has_kl(micro: MicroBatch) -> bool:
    return micro.ref_logprobs is not None or (micro.measured is not None and micro.measured.dense_kl is not None)


def _joined(microbatches: Sequence[MicroBatch]) -> _Measured | None:
    """Put all tokens in one dimension, so that the launches don't grow with the micro-batches."""
    measured = [
        _Measured(
            mask=micro.mask,
            seq_tokens=micro.seq_tokens,
            domain_ids=micro.domain_ids,
            kl_tokens=micro.kl_tokens,
            domain_tokens=micro.domain_tokens,
            ref_logprobs=micro.ref_logprobs,
            initial_logprobs=micro.initial_logprobs,
            sampler_logprobs=micro.sampler_logprobs,
            logprobs=scores.logprobs,
            dense_kl=scores.dense_kl,
            importance_weights=scores.importance_weights,
            clipped=scores.clipped,
        )
        for micro in microbatches
        if (scores := micro.measured) is not None
    ]
    if not measured:
        return None
    columns = zip(*measured, strict=True)
    return _Measured._make(None if any(part is None for part in parts) else flattened(parts) for parts in columns)


def _show_controllers(state: KLState, tokens: _Measured, term: KLTerm) -> None:
    observe = functools.partial(
        state.observe,
        mask=tokens.mask,
        seq_tokens=tokens.seq_tokens if tokens.kl_tokens is None else tokens.kl_tokens,
        domain_ids=tokens.domain_ids,
        domain_tokens=tokens.domain_tokens,
        split_over_cp=True,
    )
    if tokens.dense_kl is not None:
        observe(tokens.dense_kl)
    elif tokens.ref_logprobs is not None:
        observe(
            term.estimate(tokens.logprobs, tokens.ref_logprobs),
            log_ratio=tokens.logprobs - tokens.ref_logprobs,
            importance_ratio=tokens.ratio_to_sampler(),
        )


def _mismatch(microbatches: Sequence[MicroBatch], group: groups.Group) -> dict[str, float]:
    meter = Mismatch(group)
    tokens = _joined(microbatches)
    if tokens is None or tokens.sampler_logprobs is None:
        return meter.reduce()
    weights = tokens.importance_weights
    clipped = tokens.clipped
    if weights is None or clipped is None:
        # Without a correction, the mismatch is described by the weights as they are.
        weights = cast(Tensor, tokens.ratio_to_sampler())
        clipped = torch.zeros_like(tokens.mask)
    meter.observe(
        trainer=tokens.logprobs, sampler=tokens.sampler_logprobs, mask=tokens.mask, weights=weights, clipped=clipped
    )
    return meter.reduce()
