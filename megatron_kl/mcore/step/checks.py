"""Refuse settings that conflict or would be ignored, and models and data that `KLRegularizer` can't score."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import get_args

from megatron_kl._support import check_choice, check_number, check_temperature
from megatron_kl.distributed import groups
from megatron_kl.mcore.domains import DomainSettings
from megatron_kl.mcore.head.output_layer import defined_by_megatron
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.checks import KEEP_SETS_HIDE_THE_REST
from megatron_kl.ops.divergences import REVERSE_KL
from megatron_kl.rl.aggregation import check_aggregation
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.fraction import Share, check_fraction
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import PlainLoss, RegularizerSettings


def check_model(chunks: Chunks) -> None:
    chunks.check_forward_is_called()
    for name in ("hybrid_context_parallel", "dynamic_context_parallel"):
        if getattr(chunks.config, name, False):
            raise ValueError(f"{name} isn't supported: use one context-parallel size")
    if chunks.config.cuda_graph_impl == "local":
        raise ValueError(
            "with cuda_graph_impl local, the reference's pass would replay the training pass's graphs, and enter their "
            "statistics. Use cuda_graph_impl transformer_engine."
        )
    if not defined_by_megatron(chunks.models[-1], "compute_language_model_loss"):
        name = type(chunks.models[-1]).__name__
        raise ValueError(f"{name} has its own compute_language_model_loss, which scoring would bypass")


def check_extra_passes(policy: Chunks) -> None:
    """Refuse a policy whose layers can't run a pass of ours without a trace."""
    config = policy.config
    if config.fp8 and config.fp8_recipe == "delayed":
        raise ValueError(
            "with FP8's delayed scaling, a pass on the reference's or the starting weights would enter the policy's "
            "amax history. Use fp8_recipe tensorwise, blockwise or mxfp8, which keep none."
        )


def check_swap(policy: Chunks) -> None:
    if getattr(policy.config, "moe_training_matches_inference", False):
        raise ValueError(
            "moe_training_matches_inference keeps its own copy of the experts' weights, which a swap wouldn't reach: "
            "use a separate reference model"
        )


def check_dense_teacher(teacher: Chunks, policy: Chunks) -> None:
    if groups.size(teacher.tp) != groups.size(policy.tp):
        raise ValueError(
            "for full, forward and jsd, ref_model must have the policy's tensor-parallel size. Without "
            "sampler_logprobs, full is the default."
        )


def check_teacher(teacher: Chunks, policy: Chunks, *, vocab_size: int | None) -> None:
    """`vocab_size` is None if the user didn't give it."""
    if len(teacher.models) != len(policy.models) or (teacher.last is None) != (policy.last is None):
        raise ValueError("ref_model must be split into the same pipeline stages as the policy")
    if groups.size(teacher.cp) != groups.size(policy.cp):
        raise ValueError("ref_model must have the policy's context-parallel size")
    width = teacher.models[-1].vocab_size
    policy_width = policy.models[-1].vocab_size
    if vocab_size is None and width != policy_width:
        raise ValueError(
            f"ref_model has {width} tokens, and the policy {policy_width}. If they share a tokenizer and are only "
            "padded differently, pass the tokenizer's size as vocab_size."
        )
    if vocab_size is not None and width < vocab_size:
        raise ValueError(
            f"ref_model has only {width} tokens, and vocab_size is {vocab_size}: is its tokenizer another?"
        )


def term_of(settings: RegularizerSettings) -> KLTerm:
    return KLTerm.choose(
        placement=settings.kl_placement,
        estimator=settings.kl_estimator,
        off_policy_ratio=settings.kl_off_policy_ratio,
        jsd_beta=settings.kl_jsd_beta,
        rest=settings.kl_rest,
    )


def correction_of(settings: RegularizerSettings) -> ImportanceSampling | None:
    if settings.importance_sampling is None:
        return None
    return ImportanceSampling(settings.importance_sampling, settings.importance_threshold)


def term_for_batch(
    term: KLTerm, settings: RegularizerSettings, *, passed: Collection[str], precomputed: bool
) -> KLTerm:
    """`term` is `term_of(settings)`. Its default in the loss, k3+, is a KL only on tokens that the policy sampled."""
    if settings.kl_estimator is not None or settings.kl_placement != "loss" or "sampler_logprobs" in passed:
        return term
    if "ref_logprobs" in passed:
        raise ValueError(
            "ref_logprobs give a KL only on tokens that the policy sampled, and nothing says that these are. If they "
            "are, pass sampler_logprobs too, or set kl_estimator to k3+. If not, the reference needs its weights."
        )
    return term if precomputed else dataclasses.replace(term, estimator=REVERSE_KL)


def check_settings(settings: RegularizerSettings, *, domains: Sequence[DomainSettings] = ()) -> None:
    term = term_of(settings)
    make_schedule(settings)
    if not domains:
        make_controller(settings, None)
    check_choice("kl_reward_level", settings.kl_reward_level, ("token", "sequence"))
    check_choice("kl_source", settings.kl_source, ("learner", "sampler"))
    check_temperature("temperature", settings.temperature)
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
    correction_of(settings)
    check_fraction(settings.kl_fraction)
    if settings.kl_fraction != 1 and not (settings.uses_kl or domains):
        raise ValueError("kl_fraction has no effect with a coefficient of 0: set kl_log_always to measure the KL")
    check_fraction_fits_placement(settings, coef=max([each.settings.kl_coef for each in domains] or [settings.kl_coef]))


def check_plain_loss(plain_loss: str | None, settings: RegularizerSettings) -> None:
    if plain_loss is None:
        return
    check_choice("plain_loss", plain_loss, get_args(PlainLoss))
    if not settings.kl_fused_head or settings.kl_placement != "loss":
        raise ValueError("plain_loss takes the loss inside the head, so it needs kl_fused_head and kl_placement loss")


def check_fraction_fits_placement(settings: RegularizerSettings, *, coef: float) -> None:
    if settings.kl_fraction != 1 and settings.kl_placement != "loss" and coef > 0:
        raise ValueError(
            f"kl_fraction needs the KL in the loss, or only logged. In the {settings.kl_placement}, a reweighted share "
            "would bias the gradient, because advantages are normalised and clipped."
        )


def checked_shares(shares: Sequence[Share], *, counts: list[int], fraction: float) -> list[Share]:
    """Return a loop's own `kl_shares`, with their indices in order. `counts` are its optimizer steps' micro-batches."""
    if fraction == 1:
        raise ValueError("kl_shares goes with a kl_fraction below 1")
    if len(shares) != len(counts):
        raise ValueError(f"kl_shares has {len(shares)} entries, but there are {len(counts)} optimizer steps")
    checked = []
    for (indices, weight), count in zip(shares, counts, strict=True):
        if not 0 < len(indices) == len(set(indices).intersection(range(count))):
            raise ValueError(f"kl_shares must name one or more of {count} micro-batches, each once, got {indices}")
        checked.append(Share(indices=sorted(map(int, indices)), weight=check_number("a weight in kl_shares", weight)))
    return checked


def check_passed_reference(passed: Collection[str], *, term: KLTerm, precomputed: bool) -> None:
    """Refuse a forward step whose extra keywords, `passed`, aren't the reference that the settings use."""
    has_logprobs = "ref_logprobs" in passed
    has_top_k = "ref_top_ids" in passed
    if (has_logprobs or has_top_k) != precomputed:
        raise ValueError(
            "ref_precomputed=True goes together with passing ref_logprobs=, or ref_top_ids= and ref_top_logprobs=, "
            "to the model"
        )
    if precomputed and "ref_inputs" in passed:
        raise ValueError("ref_inputs are for a reference that runs here, and with ref_precomputed none does")
    if has_logprobs and has_top_k and not term.samples_rest:
        raise ValueError(
            "the forward step passes both ref_logprobs= and ref_top_ids=, and only one can be the reference, unless "
            "kl_rest is sampled"
        )
    if has_top_k and not term.dense:
        raise ValueError(
            f"the forward step passes a top-k reference, which the sampled estimator {term.estimator} can't use: "
            "set kl_estimator to forward, reverse or jsd"
        )
    if term.samples_rest:
        _check_passed_for_sampled_rest(passed)
    elif has_logprobs and term.dense:
        raise ValueError(
            f"kl_estimator {term.estimator} needs the reference's weights, or ref_top_ids= and ref_top_logprobs=, "
            "and not ref_logprobs="
        )


def _check_passed_for_sampled_rest(passed: Collection[str]) -> None:
    needs = {
        "ref_top_ids": "the teacher's top k",
        "ref_logprobs": "the teacher's logprobs of the labels",
        "sampler_logprobs": "because it gives a KL only on tokens that were sampled",
    }
    for name, what in needs.items():
        if name not in passed:
            raise ValueError(f"kl_rest sampled needs the forward step to pass {name}=, {what}")
    if "keep_ids" in passed:
        raise ValueError(KEEP_SETS_HIDE_THE_REST)


def check_passed_sampler(passed: Collection[str], settings: RegularizerSettings) -> None:
    needs_sampler = settings.kl_source == "sampler" or settings.importance_sampling is not None
    if needs_sampler and "sampler_logprobs" not in passed:
        raise ValueError("kl_source sampler and importance_sampling need the sampler's logprobs, and there are none")
