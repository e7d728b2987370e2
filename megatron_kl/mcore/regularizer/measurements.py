"""What is measured on the weights that a rollout batch starts with: the controller's input, and the mismatch."""

import math

from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.regularizer.microbatch import MicroBatch
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.rl.controllers import FixedKLController, make_controller
from megatron_kl.rl.meters import Mismatch, Totals
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.settings import RegularizerSettings


class Measurements:
    """Reductions span the whole job, so that every rank gets the same result. One rank speaks for each token."""

    def __init__(self, chunks: Chunks, settings: RegularizerSettings, estimator: str) -> None:
        self._chunks, self._settings, self._estimator = chunks, settings, estimator
        self.controller = make_controller(settings, chunks.world)
        self.clear()
        # Without a correction, the mismatch is described by the weights as they are.
        self._correction = ImportanceSampling("token-truncate", 2 * math.exp(MAX_EXPONENT))
        if settings.importance_sampling is not None:
            self._correction = ImportanceSampling(settings.importance_sampling, settings.importance_threshold)

    def clear(self) -> None:
        self.controller.clear()
        self._initial = FixedKLController(0, unit=self._settings.kl_unit, group=self._chunks.world)
        self._mismatch = Mismatch(self._chunks.world)
        self.totals = Totals(["kl_loss"], self._chunks.world)

    def take(self, micro: MicroBatch, logprobs: Tensor, exact_kl: Tensor | None) -> None:
        """Note the policy's `logprobs` on the starting weights, and all that follows from them."""
        micro.start_logprobs = logprobs = logprobs.detach()
        reports = self._chunks.reports
        if exact_kl is not None:
            micro.start_kl = exact_kl.detach()
        elif micro.ref_logprobs is not None:
            micro.start_kl = kl_estimate(logprobs, micro.ref_logprobs, self._estimator, mask=micro.mask)
        if reports and micro.start_kl is not None:
            self.controller.observe(micro.start_kl, micro.mask, seq_tokens=micro.seq_tokens)
        if reports and micro.initial_logprobs is not None:
            kl = kl_estimate(logprobs, micro.initial_logprobs, "k3")
            self._initial.observe(kl, micro.mask, seq_tokens=micro.seq_tokens)
        if micro.sampler_logprobs is not None:
            weights, clipped = self._correction.weights(logprobs - micro.sampler_logprobs, micro.mask, micro.sequences)
            if self._settings.importance_sampling is not None:
                micro.importance_weights = weights
            if reports:
                self._mismatch.observe(logprobs, micro.sampler_logprobs, micro.mask, weights, clipped)

    def finish(self, *, update: bool, mismatch: bool) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {"kl/coef": self.controller.value}
        metrics["kl/mean"] = self.controller.step(update=update)
        if self._settings.kl_log_initial:
            metrics["kl/initial"] = self._initial.step()
        return {**metrics, **(self._mismatch.reduce() if mismatch else {})}
