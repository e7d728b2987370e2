"""What is measured on the weights that a rollout batch starts with: the controller's input, and the mismatch."""

import math

from torch import Tensor

from megatron_kl.mcore.regularizer.microbatch import MicroBatch, StartScores
from megatron_kl.mcore.state import KLState
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.controllers import FixedKLController
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.meters import Mismatch, Totals
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.settings import RegularizerSettings


class Measurements:
    """Of one rollout batch. Reductions span the whole job, so that every rank gets the same result."""

    def __init__(self, state: KLState, settings: RegularizerSettings, term: KLTerm) -> None:
        world = state.chunks.world
        self._state = state
        self._settings = settings
        self._term = term
        self._initial = FixedKLController(0, unit=settings.kl_unit, group=world)
        self._mismatch = Mismatch(world)
        self._totals = Totals(["kl_loss"], world)
        # Without a correction, the mismatch is described by the weights as they are.
        self._correction = ImportanceSampling("token-truncate", 2 * math.exp(MAX_EXPONENT))
        if settings.importance_sampling is not None:
            self._correction = ImportanceSampling(settings.importance_sampling, settings.importance_threshold)

    def take(self, micro: MicroBatch, logprobs: Tensor, *, dense_kl: Tensor | None) -> StartScores:
        """Note the policy's `logprobs` on the starting weights, and return all that follows from them."""
        logprobs = logprobs.detach()
        kl = None
        if dense_kl is not None:
            kl = dense_kl.detach()
        elif micro.ref_logprobs is not None:
            kl = self._term.estimate(logprobs, micro.ref_logprobs, mask=micro.mask)
        if kl is not None:
            self._state.observe(kl, micro.mask, seq_tokens=micro.seq_tokens, split_over_cp=True)
        if micro.reference.initial_logprobs is not None and self._state.chunks.counts_tokens:
            to_initial = kl_estimate(logprobs, micro.reference.initial_logprobs, "k3")
            self._initial.observe(to_initial, micro.mask, seq_tokens=micro.seq_tokens)
        return StartScores(logprobs=logprobs, kl=kl, importance_weights=self._compare_with_sampler(micro, logprobs))

    def _compare_with_sampler(self, micro: MicroBatch, logprobs: Tensor) -> Tensor | float:
        """Returns the importance weights."""
        if micro.sampler_logprobs is None:
            return 1.0
        weights, clipped = self._correction.weights(logprobs - micro.sampler_logprobs, micro.mask, micro.sequences)
        if self._state.chunks.counts_tokens:
            self._mismatch.observe(logprobs, micro.sampler_logprobs, micro.mask, weights, clipped)
        return 1.0 if self._settings.importance_sampling is None else weights

    def add_loss(self, term: Tensor) -> None:
        """Note what a micro-batch's KL has added to the loss."""
        if self._state.chunks.counts_tokens:
            self._totals.add(kl_loss=term)

    def finish(self, *, optimizer_steps: int, mismatch: bool) -> dict[str, float | None]:
        """The metrics, besides the state's own."""
        metrics: dict[str, float | None] = {}
        if self._settings.kl_log_initial:
            metrics["kl/initial"] = self._initial.step()
        if mismatch:
            metrics.update(self._mismatch.reduce())
        metrics["kl/loss"] = self._totals.reduce()["kl_loss"] / optimizer_steps
        return metrics
