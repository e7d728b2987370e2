"""Read the settings of a slime job, and refuse those that can't act in it, before it samples anything."""

from typing import Any

from megatron_kl._support import first_that_applies
from megatron_kl.flags import flag
from megatron_kl.hosts.common.hooks import read_settings, read_variable
from megatron_kl.hosts.common.run_state import (
    check_coefficient,
    check_for_rl_host,
    check_sampling,
    kl_settings,
    reference_settings,
)
from megatron_kl.settings import HostSettings

# Their advantages take only the shape of the KL.
_WITHOUT_KL_IN_REWARD = ("grpo", "gspo", "cispo")


def settings_of(args: Any) -> HostSettings:
    """Those of the job's YAML file, over those of MEGATRON_KL."""
    given = getattr(args, "megatron_kl", None) or {}
    settings = read_settings("megatron_kl in --custom-config-path", given.items(), defaults=read_variable())
    check_for_rl_host(settings, "slime")
    return settings


def coefficient_name(args: Any) -> str:
    """The argument that holds the coefficient in use. slime allows only one above 0."""
    return "kl_coef" if args.kl_coef != 0 else "kl_loss_coef"


def check_actor(args: Any, settings: HostSettings) -> None:
    given = kl_settings(settings)
    in_reward = args.kl_coef != 0
    if given:
        if not args.use_kl_loss and not in_reward:
            raise ValueError(f"megatron-kl's {given[0]} needs slime's --use-kl-loss, or its --kl-coef above 0")
        if obstacle := _keeps_kl_from_acting(args):
            raise ValueError(f"megatron-kl's {given[0]} can't act, because {obstacle}")
        # With top-p, slime records the sets that it sampled from, and every pass is renormalised over them.
        top_k = getattr(args, "rollout_top_k", -1)
        check_sampling(
            settings, {f"--rollout-top-k {top_k} and no --rollout-top-p": top_k > 0 and args.rollout_top_p == 1}
        )
    name = coefficient_name(args)
    check_coefficient(settings, host_coef=getattr(args, name), host_option=flag(name))
    if in_reward and settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio only applies to --use-kl-loss")
    if getattr(args, "ref_update_interval", None) and reference_settings(settings):
        raise ValueError("--ref-update-interval conflicts with megatron-kl's reference schedule: choose one")


def _keeps_kl_from_acting(args: Any) -> str | None:
    estimator = args.advantage_estimator
    ignores_reward = estimator in _WITHOUT_KL_IN_REWARD and args.custom_advantage_function_path is None
    scores_reference = getattr(args, "compute_advantages_and_returns", True)
    return first_that_applies(
        {
            "--loss-type sft_loss has no KL term": args.loss_type == "sft_loss",
            "--disable-compute-advantages-and-returns skips the reference's pass": not scores_reference,
            f"--advantage-estimator {estimator} ignores --kl-coef: use --use-kl-loss and --kl-loss-coef": (
                args.kl_coef != 0 and ignores_reward
            ),
        }
    )
