"""KL regularisation for Megatron-Core trainers.

Importing the package loads nothing and patches nothing: each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

_HOMES = {
    "AdaptiveKLController": "rl.controllers",
    "FixedKLController": "rl.controllers",
    "FlowSchedule": "rl.flow",
    "KLRegularizer": "mcore.step.regularizer",
    "PIKLController": "rl.controllers",
    "ReferenceSchedule": "rl.schedules",
    "RollingReference": "rl.reference",
    "Scores": "ops.request",
    "aggregation_weights": "rl.aggregation",
    "clipped_policy_loss": "rl.policy_loss",
    "dispatch": "rl.dispatch",
    "flatten_trajectories": "rl.flow",
    "kl_estimate": "ops.estimators",
    "kl_penalized_advantages": "rl.advantages",
    "loss_from_hidden": "ops.fused_loss",
    "reference_step": "rl.schedules",
    "register_estimator": "ops.divergences",
    "scaled_step": "rl.grad_scaler",
    "score_hidden": "ops.score",
    "score_logits": "ops.score",
    "sequence_kl_mask": "rl.trust_region",
    "token_kl_mask": "rl.trust_region",
    "vocab_parallel_cross_entropy": "mcore.cross_entropy",
}
__all__ = list(_HOMES)
__version__ = "0.2.0"

if TYPE_CHECKING:
    from megatron_kl.mcore.cross_entropy import vocab_parallel_cross_entropy as vocab_parallel_cross_entropy
    from megatron_kl.mcore.step.regularizer import KLRegularizer as KLRegularizer
    from megatron_kl.ops.divergences import register_estimator as register_estimator
    from megatron_kl.ops.estimators import kl_estimate as kl_estimate
    from megatron_kl.ops.fused_loss import loss_from_hidden as loss_from_hidden
    from megatron_kl.ops.request import Scores as Scores
    from megatron_kl.ops.score import score_hidden as score_hidden
    from megatron_kl.ops.score import score_logits as score_logits
    from megatron_kl.rl.advantages import kl_penalized_advantages as kl_penalized_advantages
    from megatron_kl.rl.aggregation import aggregation_weights as aggregation_weights
    from megatron_kl.rl.controllers import AdaptiveKLController as AdaptiveKLController
    from megatron_kl.rl.controllers import FixedKLController as FixedKLController
    from megatron_kl.rl.controllers import PIKLController as PIKLController
    from megatron_kl.rl.dispatch import dispatch as dispatch
    from megatron_kl.rl.flow import FlowSchedule as FlowSchedule
    from megatron_kl.rl.flow import flatten_trajectories as flatten_trajectories
    from megatron_kl.rl.grad_scaler import scaled_step as scaled_step
    from megatron_kl.rl.policy_loss import clipped_policy_loss as clipped_policy_loss
    from megatron_kl.rl.reference import RollingReference as RollingReference
    from megatron_kl.rl.schedules import ReferenceSchedule as ReferenceSchedule
    from megatron_kl.rl.schedules import reference_step as reference_step
    from megatron_kl.rl.trust_region import sequence_kl_mask as sequence_kl_mask
    from megatron_kl.rl.trust_region import token_kl_mask as token_kl_mask


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
