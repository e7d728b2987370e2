"""Refuse settings that conflict or would be ignored, and models that `KLRegularizer` can't score."""

from megatron_kl._support import check_choice, check_number
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.output_layer import defined_by_megatron
from megatron_kl.rl.aggregation import check_aggregation
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import RegularizerSettings


def check_model(chunks: Chunks) -> None:
    chunks.check_forward_is_called()
    if not defined_by_megatron(chunks.models[-1], "compute_language_model_loss"):
        name = type(chunks.models[-1]).__name__
        raise ValueError(f"{name} has its own compute_language_model_loss, which scoring would bypass")


def term_of(settings: RegularizerSettings) -> KLTerm:
    return KLTerm.choose(
        placement=settings.kl_placement, estimator=settings.kl_estimator, off_policy_ratio=settings.kl_off_policy_ratio
    )


def check_settings(settings: RegularizerSettings) -> str:
    """Returns the estimator."""
    term = term_of(settings)
    make_schedule(settings)
    make_controller(settings, None)
    check_choice("kl_reward_level", settings.kl_reward_level, ("token", "sequence"))
    check_choice("kl_source", settings.kl_source, ("learner", "sampler"))
    check_number("temperature", settings.temperature)
    check_aggregation(settings.aggregation, settings.norm_length)
    if settings.kl_reward_level != "token" and settings.kl_placement != "reward":
        raise ValueError("kl_reward_level only applies to kl_placement reward")
    if settings.kl_source == "sampler" and (settings.kl_placement == "loss" or term.dense):
        raise ValueError("kl_source sampler needs a sampled estimator, placed in the reward or the advantage")
    if not settings.kl_off_policy_ratio and settings.kl_placement != "loss":
        raise ValueError("kl_off_policy_ratio only applies to kl_placement loss")
    if settings.importance_sampling is None and settings.importance_threshold != type(settings).importance_threshold:
        raise ValueError("importance_threshold only applies with importance_sampling")
    if settings.importance_sampling is not None and not settings.recompute_old_logprobs:
        raise ValueError(
            "importance_sampling compares recomputed logprobs with the sampler's: set recompute_old_logprobs"
        )
    if settings.importance_sampling is not None:
        ImportanceSampling(settings.importance_sampling, settings.importance_threshold)
    return term.estimator
