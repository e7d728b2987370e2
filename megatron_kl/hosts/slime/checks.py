"""Read the settings of a slime or miles job, and refuse those that can't act in it, before it samples anything."""

import sys
from collections.abc import Mapping
from typing import Any

from megatron_kl import flags
from megatron_kl._support import first_that_applies
from megatron_kl.hosts.common.domain_file import read_domain_file
from megatron_kl.hosts.common.megatron_checkpoints import check_checkpoint_format
from megatron_kl.hosts.common.settings import (
    check_coefficient,
    check_for_rl_host,
    check_sampling,
    check_teachers,
    has_target,
    kl_settings,
    read_variable,
    reference_settings,
    sample_setting,
)
from megatron_kl.settings import HostSettings

# Their advantages take only the shape of the KL.
_WITHOUT_KL_IN_REWARD = ("grpo", "gspo", "cispo")


def check_host(named: str) -> None:
    """Both hosts have --custom-megatron-init-path, so a recipe that moves between them may name the wrong adapter."""
    running = [host for host in ("slime", "miles") if f"{host}.backends.megatron_utils.initialize" in sys.modules]
    if running and named not in running:
        raise ValueError(
            f"this job runs {running[0]}, not {named}: pass --custom-megatron-init-path "
            f"megatron_kl.hosts.{running[0]}.install"
        )


def settings_of(args: Any, *, host: str) -> HostSettings:
    """Return the settings of the job's YAML file, over those of MEGATRON_KL."""
    in_file = getattr(args, "megatron_kl", None) or {}
    entries = [("megatron_kl in --custom-config-path", key, str(value).strip()) for key, value in in_file.items()]
    settings = HostSettings(**read_variable() | flags.parse_values(HostSettings, entries))
    check_for_rl_host(settings, host)
    return settings


def placement_of(args: Any) -> str | None:
    """Return where the host puts its KL, if anywhere. It allows only one of its two coefficients above 0."""
    if args.kl_coef != 0:
        return "reward"
    return "loss" if args.use_kl_loss else None


def coefficient_name(placement: str | None) -> str:
    return "kl_coef" if placement == "reward" else "kl_loss_coef"


def check_actor(args: Any, settings: HostSettings, *, host: str, sampling_biases: Mapping[str, object]) -> None:
    """`sampling_biases` says which of the options are on with which tokens can't show the policy's KL."""
    check_teachers(settings)
    given = kl_settings(settings)
    placement = placement_of(args)
    if given:
        if placement is None:
            raise ValueError(f"megatron-kl's {given[0]} needs {host}'s --use-kl-loss, or its --kl-coef above 0")
        if reason := _keeps_kl_from_acting(args):
            raise ValueError(f"megatron-kl's {given[0]} can't act, because {reason}")
        check_sampling(settings, sampling_biases)
    if setting := sample_setting(settings):
        _check_planned_samples(args, settings, setting=setting, host=host)
    name = coefficient_name(placement)
    check_coefficient(settings, host_coef=getattr(args, name), host_option=flags.flag(name))
    if placement == "reward" and settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio only applies to --use-kl-loss")
    if getattr(args, "ref_update_interval", None) and reference_settings(settings):
        raise ValueError("--ref-update-interval conflicts with megatron-kl's reference schedule: choose one")
    if has_target(settings) or reference_settings(settings) or settings.kl_fraction != 1:
        check_checkpoint_format(args)


def _check_planned_samples(args: Any, settings: HostSettings, *, setting: str, host: str) -> None:
    if placement_of(args) != "loss" or args.loss_type != "policy_loss":
        raise ValueError(
            f"{setting} acts in {host}'s policy_loss, so it needs that with --use-kl-loss, and no --kl-coef"
        )
    if getattr(args, "ref_update_interval", None) and read_domain_file(settings.kl_domains).has_only_teachers:
        raise ValueError("--ref-update-interval can't act, because every domain has a ref_checkpoint of its own")


def _keeps_kl_from_acting(args: Any) -> str | None:
    estimator = args.advantage_estimator
    ignores_reward = estimator in _WITHOUT_KL_IN_REWARD and not getattr(args, "custom_advantage_function_path", None)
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
