"""Read megatron-kl's settings in a host, and refuse at start-up those that can't act there."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_kl import flags
from megatron_kl._support import first_that_applies, warn_once
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.domain_file import read_domain_file
from megatron_kl.mcore.domains import read_domains
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.divergences import has_beta, is_dense
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.fraction import check_fraction
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import SCHEDULE_SETTINGS, HostSettings

VARIABLE = "MEGATRON_KL"
_TERM_SETTINGS = ("kl_coef", "kl_target", "kl_unit", "kl_estimator", "kl_off_policy_ratio", "kl_fraction", "kl_domains")


def read_variable(text: str | None = None) -> dict[str, Any]:
    """Parse `text`, by default MEGATRON_KL's. It has key=value pairs with commas between, or is 0 or 1 for none."""
    if text is None:
        text = os.environ.get(VARIABLE, "")
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip() not in ("", "0", "1")]
    return flags.parse_values(HostSettings, [(VARIABLE, key, value.strip()) for key, _, value in entries])


def term_settings(settings: HostSettings) -> list[str]:
    """Name the settings that were given, and that act only where the host has a KL term."""
    given = [name for name in _TERM_SETTINGS if getattr(settings, name) != getattr(HostSettings, name)]
    return [name for name in given if name != "kl_coef" or settings.kl_coef]  # a coefficient of 0 asks for nothing


def reference_settings(settings: HostSettings) -> list[str]:
    """Name the settings that were given, and that act only where the host runs a reference's pass."""
    return [name for name in SCHEDULE_SETTINGS if getattr(settings, name) is not None]


def kl_settings(settings: HostSettings) -> list[str]:
    """Name the settings that were given, and that ask for a KL. With none, the job's numbers are the host's."""
    return [*term_settings(settings), *reference_settings(settings)]


def sample_setting(settings: HostSettings) -> str | None:
    """Name a setting, if any, for which verl and slime need a `SamplePlan`."""
    return first_that_applies(
        {
            f"kl_estimator {settings.kl_estimator}": is_dense(settings.kl_estimator or None),
            "kl_fraction": settings.kl_fraction != 1,
            "kl_domains": settings.kl_domains is not None,
        }
    )


def has_target(settings: HostSettings) -> bool:
    domains = list(read_domain_file(settings.kl_domains).settings.values()) or [{}]
    return any(own.get("kl_target", settings.kl_target) is not None for own in domains)


def refuse_domains(settings: HostSettings, host: str) -> None:
    if settings.kl_domains is not None:
        raise ValueError(f"kl_domains goes by each sample's source, and {host} gives its samples none")


def check_teachers(settings: HostSettings) -> None:
    """Check the domains' teachers, on every rank that is going to read them. One node may lack a file."""
    if settings.kl_domains is not None:
        with groups.failing_together(dist.group.WORLD):
            _check_teachers(settings)


def _check_teachers(settings: HostSettings) -> None:
    domains = read_domain_file(settings.kl_domains)
    if domains.has_only_teachers and (given := reference_settings(settings)):
        raise ValueError(f"{given[0]} can't act, because every domain has a ref_checkpoint of its own")
    if settings.kl_snapshot_dir is not None and not domains.has_teachers and not reference_settings(settings):
        raise ValueError("kl_snapshot_dir needs a rolling reference, or a domain with a ref_checkpoint")
    for name, teacher in domains.teachers.items():
        if teacher is not None and not Path(teacher).expanduser().is_dir():
            raise ValueError(f"domain {name}: its ref_checkpoint {teacher} isn't a folder")


def check_divergence_settings(settings: HostSettings, host: str) -> None:
    if settings.kl_rest != HostSettings.kl_rest:
        raise ValueError(f"kl_rest applies to a top-k reference, and {host} hands megatron-kl's KL term none")
    if settings.kl_jsd_beta != HostSettings.kl_jsd_beta and not has_beta(settings.kl_estimator or None):
        raise ValueError("kl_jsd_beta only applies with kl_estimator jsd")


def check_for_rl_host(settings: HostSettings, host: str) -> None:
    make_schedule(settings)
    check_divergence_settings(settings, host)
    dense = is_dense(settings.kl_estimator or None)
    if settings.kl_plain_loss:
        raise ValueError(f"kl_plain_loss is for pre-training and SFT, and {host}'s loss is a policy gradient")
    if settings.kl_ref_checkpoint is not None:
        raise ValueError(f"{host} loads a fixed reference itself: use its own option, not kl_ref_checkpoint")
    check_fraction(settings.kl_fraction)
    keeps_weights = reference_settings(settings) or settings.kl_domains is not None
    if settings.kl_snapshot_dir is not None and not keeps_weights:
        raise ValueError(f"kl_snapshot_dir needs a rolling reference: {host} keeps a fixed one itself")
    if settings.kl_off_policy_ratio is not None and (dense or not settings.kl_estimator):
        raise ValueError("kl_off_policy_ratio weights a sampled estimator of ours: set kl_estimator to one")


def check_coefficient(settings: HostSettings, *, host_coef: float, host_option: str) -> None:
    """Refuse a controller that can't start. `host_option` is the host's name for `host_coef`."""
    coef = host_coef if settings.kl_coef is None else settings.kl_coef
    if domains := read_domain_file(settings.kl_domains).settings:
        for name, own in domains.items():
            if settings.kl_coef is None and coef == 0 and "kl_coef" not in own:
                raise ValueError(
                    f"domain {name} can't act, because {host_option} is 0: give it a kl_coef, or kl_coef 0 to only log"
                )
        read_domains(domains, dataclasses.replace(settings, kl_coef=coef), sources=())
        return
    if settings.kl_target is not None and coef == 0:
        raise ValueError(
            f"kl_target adapts the coefficient by factors, so it can't start from {host_option} 0: "
            "give megatron-kl a kl_coef above 0"
        )
    if settings.kl_coef is None and coef == 0 and (given := kl_settings(settings)):
        raise ValueError(
            f"{given[0]} can't act, because {host_option} is 0: give megatron-kl a kl_coef, or kl_coef 0 to only log"
        )
    make_controller(dataclasses.replace(settings, kl_coef=coef), group=None)


def check_sampling(settings: HostSettings, biases: Mapping[str, object]) -> None:
    """Refuse a target that samples can't measure. `biases` says which of the options that bias them are on."""
    bias = first_that_applies(biases)
    if bias is None or is_dense(settings.kl_estimator or None):
        return
    if has_target(settings):
        raise ValueError(
            f"kl_target needs the policy's true KL, which sampled tokens can't show with {bias}. "
            "Change that, or use a fixed coefficient."
        )
    if settings.kl_estimator:
        warn_once(f"With {bias}, kl_estimator {settings.kl_estimator} averages over the sampler's tokens only.")


def check_weights_can_be_swapped(chunks: Chunks) -> None:
    """Refuse before the swap does, whose advice to pass a reference model no host can follow."""
    for option in ("fp8_param_gather", "use_megatron_fsdp", "use_custom_fsdp"):
        if chunks.ddp_option(option):
            raise ValueError(
                f"megatron-kl swaps its reference into the policy's weights, which {option} doesn't allow: "
                f"switch {option} off. FP8 GEMMs and the distributed optimizer work without it."
            )


def host_term(settings: HostSettings, *, placement: str) -> KLTerm | None:
    """Return our KL term, or None if the host keeps its own formula."""
    if not settings.kl_estimator:
        return None
    return KLTerm.choose(
        placement=placement,
        estimator=settings.kl_estimator,
        off_policy_ratio=settings.kl_off_policy_ratio is not False,
        jsd_beta=settings.kl_jsd_beta,
    )
