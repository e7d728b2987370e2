"""What is measured on the weights that a rollout batch starts with: the controller's input, and the mismatch."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.microbatch import MicroBatch, StartScores
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.controllers import FixedKLController, KLController
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import Mismatch, Totals, flattened
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.settings import RegularizerSettings


class _Tokens(NamedTuple):
    """Per-token values of one shape. What one micro-batch of a rollout batch has, all have."""

    mask: Tensor
    seq_tokens: Tensor
    logprobs: Tensor
    dense_kl: Tensor | None
    ref_logprobs: Tensor | None
    initial_logprobs: Tensor | None
    sampler_logprobs: Tensor | None
    importance_weights: Tensor | None
    clipped: Tensor | None

    def ratio_to_sampler(self) -> Tensor | None:
        """The policy's probability over the sampler's, and 0 where masked."""
        if self.sampler_logprobs is None:
            return None
        return torch.where(self.mask, (self.logprobs - self.sampler_logprobs).clamp(max=MAX_EXPONENT).exp(), 0)


class Measurements:
    """Of one rollout batch. Reductions span the whole job, so that every rank gets the same result.

    A micro-batch only leaves its tensors here. `finish` does the arithmetic on all of them at once, so that the
    launches don't grow with the micro-batches. It shows the KL to `controller`, or else to the state's own.
    """

    def __init__(
        self, state: KLState, settings: RegularizerSettings, term: KLTerm, *, controller: KLController | None = None
    ) -> None:
        self._state = state
        self._settings = settings
        self._term = term
        self._controller = controller
        self._taken: list[_Tokens] = []
        self._totals = Totals(["kl_loss"], state.chunks.world)
        self._correction = None
        if settings.importance_sampling is not None:
            self._correction = ImportanceSampling(settings.importance_sampling, settings.importance_threshold)

    def take(self, micro: MicroBatch, logprobs: Tensor, *, dense_kl: Tensor | None) -> StartScores:
        """Note the policy's `logprobs` on the starting weights, and return what training needs of them."""
        # Copies, because the user's loss is handed the originals, and may change them in place.
        logprobs = logprobs.detach().clone()
        dense_kl = None if dense_kl is None else dense_kl.detach().clone()
        weights = None
        clipped = None
        if self._correction is not None and micro.sampler_logprobs is not None:
            weights, clipped = self._correction.weights(logprobs - micro.sampler_logprobs, micro.mask, micro.sequences)
        if self._state.chunks.counts_tokens:
            tokens = _Tokens(
                mask=micro.mask,
                seq_tokens=micro.seq_tokens,
                logprobs=logprobs,
                dense_kl=dense_kl,
                ref_logprobs=micro.ref_logprobs,
                initial_logprobs=micro.reference.initial_logprobs,
                sampler_logprobs=micro.sampler_logprobs,
                importance_weights=weights,
                clipped=clipped,
            )
            self._taken.append(tokens)
        return StartScores(logprobs=logprobs, dense_kl=dense_kl, importance_weights=1.0 if weights is None else weights)

    def add_loss(self, term: Tensor) -> None:
        """Note what a micro-batch's KL has added to the loss."""
        if self._state.chunks.counts_tokens:
            self._totals.add(kl_loss=term)

    def finish(self, *, optimizer_steps: int, mismatch: bool) -> dict[str, float | None]:
        """Show the controller the batch, and return the metrics besides its own. Its `step` comes after this."""
        tokens = self._all_tokens()
        if tokens is not None:
            self._show_controller(tokens)
        metrics: dict[str, float | None] = {}
        if self._settings.kl_log_initial:
            metrics["kl/initial"] = self._kl_to_initial(tokens)
        if mismatch:
            metrics.update(self._mismatch(tokens))
        metrics["kl/loss"] = self._totals.reduce()["kl_loss"] / optimizer_steps
        return metrics

    def _all_tokens(self) -> _Tokens | None:
        """In one dimension. None on a rank that counts no tokens."""
        taken = self._taken
        self._taken = []
        if not taken:
            return None
        return _Tokens._make(None if parts[0] is None else flattened(parts) for parts in zip(*taken, strict=True))

    def _show_controller(self, tokens: _Tokens) -> None:
        log_ratio = None
        importance_ratio = None
        if tokens.dense_kl is not None:
            kl = tokens.dense_kl
        elif tokens.ref_logprobs is not None:
            kl = self._term.estimate(tokens.logprobs, tokens.ref_logprobs)
            log_ratio = tokens.logprobs - tokens.ref_logprobs
            importance_ratio = tokens.ratio_to_sampler()
        else:
            return
        if self._controller is None:
            self._state.observe(
                kl,
                tokens.mask,
                seq_tokens=tokens.seq_tokens,
                log_ratio=log_ratio,
                importance_ratio=importance_ratio,
                split_over_cp=True,
            )
        else:
            self._controller.observe(kl, tokens.mask, seq_tokens=tokens.seq_tokens)

    def _kl_to_initial(self, tokens: _Tokens | None) -> float | None:
        meter = FixedKLController(0, unit=self._settings.kl_unit, group=self._state.chunks.world)
        if tokens is not None and tokens.initial_logprobs is not None:
            kl = kl_estimate(tokens.logprobs, tokens.initial_logprobs, "k3")
            meter.observe(kl, tokens.mask, seq_tokens=tokens.seq_tokens)
        return meter.step()

    def _mismatch(self, tokens: _Tokens | None) -> dict[str, float]:
        meter = Mismatch(self._state.chunks.world)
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
