"""Refuse the settings that can't act in a verl job, before it samples anything."""

from typing import Any

from megatron_kl._support import first_that_applies
from megatron_kl.hosts.common.settings import check_sampling, kl_settings, reference_settings, sample_setting
from megatron_kl.settings import HostSettings


def refusal(settings: HostSettings, reason: str) -> ValueError:
    return ValueError(f"MEGATRON_KL sets {kl_settings(settings)[0]}, but {reason}")


def check_job(settings: HostSettings, *, engine: str, in_loss: bool, in_reward: bool | None) -> None:
    """Check the actor's `engine` and the KL's placement. `in_reward` is None in a worker, which can't see it."""
    of_reference = reference_settings(settings)
    if not in_loss and in_reward is False and kl_settings(settings):
        raise refusal(
            settings, "verl has no KL term: turn on actor_rollout_ref.actor.use_kl_loss or algorithm.use_kl_in_reward"
        )
    if (in_reward or not in_loss) and (setting := sample_setting(settings)):
        raise ValueError(
            f"{setting} acts in the actor's loss, so it needs actor_rollout_ref.actor.use_kl_loss on, and "
            "algorithm.use_kl_in_reward off"
        )
    if not in_loss and settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio only applies with actor_rollout_ref.actor.use_kl_loss")
    # The KL in the reward is the driver's, and works with any engine.
    of_workers = kl_settings(settings) if in_loss else of_reference
    if engine != "megatron" and of_workers:
        raise ValueError(f"MEGATRON_KL sets {of_workers[0]}, which needs verl's Megatron engine, and not {engine}")


def check_layout(settings: HostSettings, *, is_dynamic: bool) -> None:
    if is_dynamic and (setting := sample_setting(settings)):
        raise ValueError(
            f"{setting} follows each sample on its own ranks from pass to pass, and dynamic_context_parallel moves it "
            "to others: use a fixed context_parallel_size"
        )


def check_resampling(settings: HostSettings, algorithm: Any) -> None:
    resamples = algorithm.get("use_pf_ppo") and algorithm.adv_estimator == "gae"
    if resamples and (setting := sample_setting(settings)):
        raise ValueError(
            f"{setting} needs the actor to train on the samples that the reference has scored, and "
            "algorithm.use_pf_ppo draws them anew in between"
        )


def check_reference(settings: HostSettings, *, engine: str) -> None:
    if engine != "megatron" and (setting := sample_setting(settings)):
        raise ValueError(f"{setting} needs verl's Megatron engine for the reference too, and not {engine}")


def check_distillation(settings: HostSettings, loss_config: Any) -> None:
    if kl_settings(settings) and not loss_config.use_task_rewards:
        raise refusal(
            settings,
            "with distillation_loss.use_task_rewards off, verl drops its whole policy loss, and the KL to the "
            "reference with it. Turn that on, or use MEGATRON_KL=1 for the fused head alone.",
        )


def has_sampler_logprobs(rollout: Any) -> bool:
    """Return whether this rollout config's `rollout_log_probs` are those of the distribution that was sampled."""
    if not rollout.get("calculate_log_probs"):
        return False
    if rollout.name == "vllm":
        mode = rollout.get("logprobs_mode") or "raw_logprobs"
        return mode == "processed_logprobs" or (mode == "raw_logprobs" and rollout.temperature == 1)
    return rollout.name == "sglang" or rollout.temperature == 1


def check_rollout(settings: HostSettings, config: Any) -> None:
    """Check how the job samples. `config` is the whole job's."""
    rollout = config.actor_rollout_ref.rollout
    biases = {
        f"rollout.top_p={rollout.top_p}": rollout.top_p < 1,
        f"rollout.top_k={rollout.top_k}": rollout.top_k > 0,
        "rollout.temperature=0": rollout.temperature <= 0,
        "rollout.calculate_log_probs=False": not rollout.get("calculate_log_probs"),
        f"{rollout.name}'s raw logprobs at a temperature of {rollout.temperature}": not has_sampler_logprobs(rollout),
    }
    check_sampling(settings, biases)


def check_reward(settings: HostSettings, config: Any) -> None:
    """Check a job that has `use_kl_in_reward`."""
    if kl_settings(settings) and config.algorithm.adv_estimator == "gdpo":
        raise refusal(settings, "adv_estimator=gdpo ignores the KL in the reward: use use_kl_loss")
    trainer = config.trainer
    is_separate = trainer.get("use_v1") and trainer.v1.trainer_mode == "separate_async"
    stale = first_that_applies(
        {
            "bypass_mode": (config.algorithm.get("rollout_correction") or {}).get("bypass_mode"),
            "trigger_parameter_sync_step": config.get("async_training", {}).get("trigger_parameter_sync_step", 1) > 1,
            "parameter_sync_step": is_separate and trainer.v1.separate_async.parameter_sync_step > 1,
        }
    )
    if settings.kl_target is not None and stale is not None:
        raise ValueError(
            f"kl_target needs the policy's logprobs, but with this job's {stale} the KL in the reward is an older "
            "policy's: use use_kl_loss, or a fixed coefficient"
        )
