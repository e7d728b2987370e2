"""verl gets the fused head in its Megatron engine, our estimators, and a resumable coefficient and reference.

    MEGATRON_KL="kl_target=0.05,kl_penalty_step_lag=4"      or MEGATRON_KL=1 for the fused head alone

The workers' part wraps the engine. The driver's part wraps the KL of `use_kl_in_reward`.
"""

import dataclasses
import sys

from megatron_kl._support import announce
from megatron_kl.hosts.common.patch_points import Adapter
from megatron_kl.hosts.common.settings import check_for_rl_host, read_variable
from megatron_kl.hosts.verl import distillation, driver, head, reference, worker
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.controllers import make_controller
from megatron_kl.settings import HostSettings

KEEP_OWN_HEAD = (
    "calculate_sum_pi_squared",
    distillation.ANOTHER_LOSS,
    "use_megatron_fsdp",
    "an engine other than megatron",
)


class _Hooks(driver.DriverHooks, worker.WorkerHooks):
    """verl imports the plugin in every process, before that knows which of the two it is."""

    host = "verl"

    def __init__(self, settings: HostSettings, text: str) -> None:
        super().__init__(settings)
        self._text = text


ADAPTER: Adapter[_Hooks] = Adapter(
    _Hooks.host,
    tested=("0.9.1",),
    patch_points=[
        *driver.PATCH_POINTS,
        *worker.PATCH_POINTS,
        *reference.PATCH_POINTS,
        *head.PATCH_POINTS,
        *distillation.PATCH_POINTS,
    ],
    lazy=True,
)


def settings_from(text: str) -> HostSettings:
    settings = HostSettings(**read_variable(text))
    check_for_rl_host(settings, _Hooks.host)
    # verl's own coefficient isn't known yet. Any that fits the bounds will do to check the rest.
    coef = settings.kl_coef or settings.kl_min_coef or settings.kl_max_coef or 1.0
    if settings.kl_domains is None:  # only the launcher and the workers read that file
        make_controller(dataclasses.replace(settings, kl_coef=coef), group=None)
    if is_dense(settings.kl_estimator or None) and not settings.kl_fused_head:
        raise ValueError(f"kl_estimator {settings.kl_estimator} takes hidden states, so it needs kl_fused_head")
    return settings


def install(settings: str = "1") -> None:
    """Patch verl. `settings` is "1", or key=value pairs with commas between. Setting MEGATRON_KL makes this call."""
    chosen = settings_from(settings)
    hooks = ADAPTER.hooks
    if hooks is None or hooks.settings != chosen:
        hooks = _Hooks(chosen, text=settings)
    ADAPTER.install(hooks)
    ADAPTER.note_version(getattr(sys.modules.get("verl"), "__version__", ADAPTER.tested[0]))
    announce(f"the verl plugin is active, with MEGATRON_KL={settings}")


def uninstall() -> None:
    """Give verl its own functions back."""
    ADAPTER.uninstall()
