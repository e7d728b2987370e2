"""Megatron-LM's loop gets the --kl-* flags, a KL anchor in its loss, and our metrics and checkpoint entries."""

import contextlib
import statistics
import sys
from collections.abc import Callable
from typing import Any

from megatron_kl import flags
from megatron_kl._support import patched
from megatron_kl.hosts import megatron_rl
from megatron_kl.hosts.common import supervised
from megatron_kl.hosts.common.megatron_checkpoints import (
    CHECKPOINT_PATCH_POINTS,
    CheckpointHooks,
    check_checkpoint_format,
)
from megatron_kl.hosts.common.patch_points import Adapter, Original, PatchPoint
from megatron_kl.hosts.common.run_state import RunState
from megatron_kl.hosts.common.settings import (
    check_divergence_settings,
    read_variable,
    reference_settings,
    refuse_domains,
)
from megatron_kl.mcore import core
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.settings import HostSettings

_TRAINING = "megatron.training.training"


class _Hooks(CheckpointHooks[KLRegularizer | RunState]):
    host = "Megatron-LM"

    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._rl: megatron_rl.MegatronRLHooks | None = None
        self._regularizer: KLRegularizer | None = None
        self._reports: dict[str, list[float]] = {}  # our metrics since Megatron last reset its console's sums

    def add_megatron_arguments(self, original: Original) -> Any:
        parser = original()
        flags.add_flags(parser.add_argument_group(title="megatron-kl"), HostSettings)
        return parser

    def train(self, original: Original, *, model: Any) -> Any:
        from megatron.training import get_args

        args = get_args()
        has_flags = flags.from_namespace(HostSettings, args) != HostSettings()
        if not has_flags and getattr(args, "yaml_cfg", None) and any(word.startswith("--kl-") for word in sys.argv):
            raise ValueError(
                "--yaml-cfg replaces the command line, and the --kl-* flags with it: put them in that file"
            )
        settings = self.settings = flags.from_namespace(HostSettings, args, defaults=read_variable())
        check_divergence_settings(settings, self.host)
        refuse_domains(settings, self.host)
        if getattr(args, "perform_rl_step", False):
            if settings.kl_target is not None or reference_settings(settings):
                check_checkpoint_format(args)
            self._rl = megatron_rl.install(args, model, settings)
            self.register_state(self._rl.state)
        elif settings not in (HostSettings(), HostSettings(kl_coef=0)):
            if getattr(args, "moe_expert_rank_capacity_factor", None) is not None:
                raise ValueError(
                    "--moe-expert-rank-capacity-factor reruns a step that dropped tokens, which megatron-kl's own "
                    "passes don't do: leave it out, and --moe-paged-stash with it"
                )
            self._regularizer = supervised.make_regularizer(model, settings)
            if supervised.asks_for_kl(settings):
                check_checkpoint_format(args)
                self.register_state(self._regularizer)
        return original()

    def train_step(
        self, original: Original, *, forward_step_func: Callable[..., Any], forward_backward_func: Callable[..., Any]
    ) -> Any:
        if self._rl is not None:
            result, metrics = self._rl.train_step(original, forward_step_func=forward_step_func)
            supervised.add_metrics(result[0], metrics)
            return result
        if self._regularizer is None:
            return original()
        return supervised.train_step(
            self._regularizer,
            original,
            forward_step_func=forward_step_func,
            forward_backward_func=forward_backward_func,
            uncounted=_uncounted,
        )

    def training_log(
        self, original: Original, *, loss_dict: dict[str, Any], total_loss_dict: dict[str, Any], skipped_iter: int
    ) -> Any:
        """The console divides each sum by its count of iterations, but a rollout batch reports in only one of them."""
        if self._rl is not None and not skipped_iter:
            iterations = total_loss_dict.get("advanced iterations", 0) + 1
            if iterations == 1:
                for name in self._reports:
                    total_loss_dict.pop(name, None)
                self._reports = {}
            latest = {name: value.item() for name, value in loss_dict.items() if name.startswith("kl/")}
            for name, value in latest.items():
                self._reports.setdefault(name, []).append(value)
            for name, values in self._reports.items():
                total = statistics.fmean(values) * iterations - latest.get(name, 0)
                total_loss_dict[name] = supervised.on_device([total])
        return original()


def _uncounted() -> contextlib.AbstractContextManager[None]:
    return patched(
        sys.modules[_TRAINING],
        _seqlen_stats_in_iteration=None,
        _seqlen_stats_active=False,
        _seqlen_stats_are_global=False,
    )


ADAPTER: Adapter[_Hooks] = Adapter(
    _Hooks.host,
    tested=("0.16.1", "0.19.1", "0.21.0"),  # the tag core_v0.19.0 calls itself 0.19.1
    patch_points=[
        PatchPoint("megatron.training.arguments", "add_megatron_arguments", _Hooks.add_megatron_arguments),
        PatchPoint(_TRAINING, "train", _Hooks.train),
        PatchPoint(_TRAINING, "train_step", _Hooks.train_step),
        PatchPoint(_TRAINING, "training_log", _Hooks.training_log),
        *CHECKPOINT_PATCH_POINTS,
    ],
)


def install() -> None:
    """Call this before Megatron parses its arguments. Without a setting, pre-training stays as it is."""
    ADAPTER.install(ADAPTER.hooks or _Hooks(HostSettings()))
    ADAPTER.note_version(core().__version__.split("+")[0])


def uninstall() -> None:
    """Give Megatron-LM and Megatron RL their own functions back."""
    megatron_rl.uninstall()
    ADAPTER.uninstall()
