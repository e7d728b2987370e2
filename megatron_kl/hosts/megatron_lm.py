"""Megatron-LM's loop gets the --kl-* flags, a KL anchor in its loss, and our metrics and checkpoint entries."""

import contextlib
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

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
        elif settings != HostSettings() and (settings.kl_coef != 0 or settings.kl_target is not None):
            check_checkpoint_format(args)
            if getattr(args, "moe_expert_rank_capacity_factor", None) is not None:
                raise ValueError(
                    "--moe-expert-rank-capacity-factor reruns a step that dropped tokens, which megatron-kl's own "
                    "passes don't do: leave it out, and --moe-paged-stash with it"
                )
            self.register_state(supervised.make_regularizer(model, settings))
        return original()

    def train_step(
        self, original: Original, *, forward_step_func: Callable[..., Any], forward_backward_func: Callable[..., Any]
    ) -> Any:
        if self._rl is not None:
            result, metrics = self._rl.train_step(original, forward_step_func=forward_step_func)
        elif isinstance(self.state, KLRegularizer):
            result, metrics = _regularized_step(
                self.state, original, forward_step_func=forward_step_func, forward_backward_func=forward_backward_func
            )
        else:
            return original()
        # Megatron prints the last stage's losses, and sends each to TensorBoard and W&B.
        losses = result[0]
        if losses:
            losses.update({name: _on_device(value) for name, value in metrics.items()})
        return result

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
                total_loss_dict[name] = _on_device([statistics.fmean(values) * iterations - latest.get(name, 0)])
        return original()


def _on_device(value: float | list[float]) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device=torch.cuda.current_device())


def _regularized_step(
    regularizer: KLRegularizer,
    train_step: Original,
    *,
    forward_step_func: Callable[..., Any],
    forward_backward_func: Callable[..., Any],
) -> tuple[Any, dict[str, float]]:
    def forward_step(*arguments: Any, **options: Any) -> Any:
        # A packed forward step adds to the token counts behind Megatron's TFLOP/s. Only the training pass may.
        uncounted = patched(
            sys.modules[_TRAINING],
            _seqlen_stats_in_iteration=None,
            _seqlen_stats_active=False,
            _seqlen_stats_are_global=False,
        )
        with contextlib.nullcontext() if torch.is_grad_enabled() else uncounted:
            return forward_step_func(*arguments, **options)

    forward_backward = supervised.schedule_of(regularizer, in_place_of=forward_backward_func)
    result = train_step(forward_step_func=forward_step, forward_backward_func=forward_backward)
    _losses, skipped, _should_checkpoint, should_exit, *_ = result
    if should_exit:  # before the optimizer's step
        regularizer.discard()
        return result, {}
    return result, supervised.finish_step(regularizer, updated=not skipped)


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
