"""Every loop and host decides here how the KL enters training: which estimator, where, and with which ratio."""

import dataclasses
from typing import get_args

from torch import Tensor

from megatron_kl._support import check_choice, warn_once
from megatron_kl.ops.divergences import (
    REVERSE_KL,
    SAMPLED_REST,
    canonical_estimator,
    check_options,
    divergence_of,
    has_beta,
    is_dense,
)
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.settings import KLSettings, Placement


@dataclasses.dataclass(frozen=True, kw_only=True)
class KLTerm:
    estimator: str  # canonical
    placement: str
    off_policy_ratio: bool
    jsd_beta: float = KLSettings.kl_jsd_beta
    rest: str = KLSettings.kl_rest

    @classmethod
    def choose(
        cls,
        *,
        placement: str,
        estimator: str | None,
        off_policy_ratio: bool,
        jsd_beta: float = KLSettings.kl_jsd_beta,
        rest: str = KLSettings.kl_rest,
    ) -> "KLTerm":
        """The default estimator is the one with the right gradient in that placement. A useless one gets a warning."""
        check_choice("placement", placement, get_args(Placement))
        if rest == SAMPLED_REST:
            _check_sampled_rest(placement=placement, off_policy_ratio=off_policy_ratio)
            estimator = REVERSE_KL if estimator is None else estimator
        if estimator is None:
            estimator = "k3+" if placement == "loss" else "k1"
        estimator = canonical_estimator(estimator)
        _check_options(estimator, jsd_beta=jsd_beta, rest=rest)
        divergence = divergence_of(estimator)
        if placement == "loss" and divergence.caveat_in_loss and not estimator.endswith("+"):
            warn_once(f"{estimator} in the loss {divergence.caveat_in_loss}. Use k3+.")
        if placement != "loss" and divergence.caveat_in_reward:
            advice = "Use k1 there, or place the KL in the loss."
            warn_once(f"{estimator} in the {placement} {divergence.caveat_in_reward}. {advice}")
        return cls(
            estimator=estimator, placement=placement, off_policy_ratio=off_policy_ratio, jsd_beta=jsd_beta, rest=rest
        )

    @property
    def dense(self) -> bool:
        """Return whether it needs the reference's whole distribution, or its top-k. Only a head can then compute it."""
        return is_dense(self.estimator)

    @property
    def samples_rest(self) -> bool:
        """Return whether the tokens outside a top-k reference are estimated from the sampled one."""
        return self.rest == SAMPLED_REST

    def ratio_to(self, old_logprobs: Tensor | None) -> Tensor | None:
        """Return the `old_logprobs` to give the ops. Only a sampled estimator in the loss is weighted by the ratio."""
        weighted = self.off_policy_ratio and self.placement == "loss" and not self.dense
        return old_logprobs if weighted else None

    def estimate(
        self, logprobs: Tensor, ref_logprobs: Tensor, *, mask: Tensor | None = None, old_logprobs: Tensor | None = None
    ) -> Tensor:
        """Return each token's sampled estimate. A measurement leaves `old_logprobs` out, and so is never weighted."""
        return kl_estimate(logprobs, ref_logprobs, self.estimator, mask=mask, old_logprobs=self.ratio_to(old_logprobs))


def _check_options(estimator: str, *, jsd_beta: float, rest: str) -> None:
    check_options(estimator, jsd_beta=jsd_beta, rest=rest)
    if jsd_beta != KLSettings.kl_jsd_beta and not has_beta(estimator):
        raise ValueError(f"kl_jsd_beta only applies to kl_estimator jsd, not to {estimator}")
    if rest != KLSettings.kl_rest and not is_dense(estimator):
        raise ValueError(f"kl_rest only applies to a top-k reference with full, forward or jsd, not to {estimator}")


def _check_sampled_rest(*, placement: str, off_policy_ratio: bool) -> None:
    if placement != "loss":
        raise ValueError(
            f"kl_rest sampled needs the KL in the loss. In the {placement}, its sum over the top k would give no "
            "gradient: use k1 there."
        )
    if not off_policy_ratio:
        raise ValueError("kl_rest sampled is unbiased only with its ratio to the sampler: leave kl_off_policy_ratio on")
