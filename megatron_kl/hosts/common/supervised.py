"""A host that trains on a data set gets its KL from `KLRegularizer`, in place of Megatron's schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

from megatron_kl._support import announce, warn_once
from megatron_kl.hosts.common.settings import check_weights_can_be_swapped
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.ops.divergences import REVERSE_KL, is_dense
from megatron_kl.settings import HostSettings, KLSettings, values_of


def make_regularizer(model: Model, settings: HostSettings, **keywords: Any) -> KLRegularizer:
    """What `settings` leave open gets its default for a data set. `keywords` go to `KLRegularizer`."""
    if settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio applies to RL, and a data set's tokens have no old logprobs")
    coef = KLSettings.kl_coef if settings.kl_coef is None else settings.kl_coef
    estimator = settings.kl_estimator or REVERSE_KL
    if not is_dense(estimator):
        warn_once(
            "A data set's tokens weren't sampled from the policy, "
            "so only the estimators full, forward and jsd measure a divergence here."
        )
    if coef != 0:
        check_weights_can_be_swapped(Chunks(model))
    regularizer = KLRegularizer(
        model,
        vocab_size=settings.kl_vocab_size,
        plain_loss="cross-entropy" if settings.kl_plain_loss else None,
        ref_checkpoint=settings.kl_ref_checkpoint,
        **values_of(dataclasses.replace(settings, kl_coef=coef, kl_estimator=estimator), KLSettings),
        **keywords,
    )
    announce(f"active, with {type(regularizer.controller).__name__} from {coef:g} and estimator {estimator}.")
    return regularizer


def schedule_of(regularizer: KLRegularizer, *, in_place_of: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Return what the host calls as its schedule. One that isn't Megatron's own is refused."""
    if getattr(in_place_of, "__module__", None) != core("pipeline_parallel.schedules").__name__:
        name = getattr(in_place_of, "__name__", type(in_place_of).__name__)
        raise ValueError(f"megatron-kl runs Megatron's plain schedule, so it can't honour this job's {name}")

    def forward_backward(**schedule: Any) -> list[Any]:
        regularizer.discard()  # Megatron reruns a batch whose result looks wrong
        return regularizer.forward_backward(**schedule)

    return forward_backward


def finish_step(regularizer: KLRegularizer, *, updated: bool) -> dict[str, float]:
    """End the step after the optimizer's, and return the metrics that were measured."""
    return {name: value for name, value in regularizer.step(updated).items() if value is not None}
