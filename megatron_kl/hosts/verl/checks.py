"""Refuse the settings that can't act in a verl job, before it samples anything."""

from megatron_kl.hosts.common.run_state import reference_settings, term_settings
from megatron_kl.settings import HostSettings


def check_job(settings: HostSettings, *, engine: str, in_loss: bool, in_reward: bool | None) -> None:
    """`engine` is the actor's strategy. `in_reward` is None in a worker, which doesn't see that switch."""
    of_term = term_settings(settings)
    of_reference = reference_settings(settings)
    if not in_loss and in_reward is False and (of_term or of_reference):
        raise ValueError(
            f"MEGATRON_KL sets {[*of_term, *of_reference][0]}, but verl has no KL term: "
            "turn on actor_rollout_ref.actor.use_kl_loss or algorithm.use_kl_in_reward"
        )
    if not in_loss and settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio only applies with actor_rollout_ref.actor.use_kl_loss")
    # The KL in the reward is the driver's, and works with any engine.
    of_workers = [*of_reference, *of_term] if in_loss else of_reference
    if engine != "megatron" and of_workers:
        raise ValueError(f"MEGATRON_KL sets {of_workers[0]}, which needs verl's Megatron engine, and not {engine}")
