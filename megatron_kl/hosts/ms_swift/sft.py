"""`megatron sft` and `megatron pt` get the fused head, and an anchor from `KLRegularizer`."""

import contextlib
import sys
from typing import Any

from megatron_kl._support import patched
from megatron_kl.hosts.common import supervised
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.ms_swift.job import TRAINERS, CanFuse, Job, with_metrics
from megatron_kl.settings import HostSettings

_BASE = f"{TRAINERS}.base"


def _needs_regularizer(settings: HostSettings) -> bool:
    return supervised.asks_for_kl(settings) or settings.kl_plain_loss


class FineTuning(Job):
    """Without the regularizer, as in every evaluation, the head only stands in for the model's cross-entropy."""

    @staticmethod
    def check(args: Any, settings: HostSettings) -> None:
        if args.tuner_type != "full" and settings.kl_ref_checkpoint is not None:
            raise ValueError(
                "kl_ref_checkpoint is swapped into the policy's weights, and has no values for LoRA's adapters. "
                "Without it, the reference is the model that the job starts from."
            )
        if _needs_regularizer(settings) and args.context_parallel_size > 1 and args.cp_partition_mode != "zigzag":
            raise ValueError("megatron-kl finds a sequence's tokens by --cp_partition_mode zigzag, and by no other")

    def __init__(self, trainer: Any, settings: HostSettings, *, can_fuse: CanFuse) -> None:
        if settings.kl_plain_loss:
            _check_loss_is_plain(trainer)
        model = trainer.wrapped_models
        fuses = can_fuse(supervised.model_needs_own_head(model))
        self._regularizer = supervised.make_regularizer(model, settings) if _needs_regularizer(settings) else None
        self.state = self._regularizer if supervised.asks_for_kl(settings) else None
        self._head = supervised.FusedCrossEntropy(model, settings, can_fuse=can_fuse) if fuses else None

    def forward_step(self, original: Original, trainer: Any) -> Any:
        with contextlib.nullcontext() if self._head is None else self._head.active():
            return original()

    def train_step(self, original: Original, trainer: Any) -> Any:
        if self._regularizer is None:
            return original()
        base = sys.modules[_BASE]
        schedule = supervised.schedule_of(self._regularizer, in_place_of=base.get_forward_backward_func())
        with patched(base, get_forward_backward_func=lambda: schedule), patched(self, _head=None):
            result = original()
        *_, updated = result
        return with_metrics(result, supervised.finish_step(self._regularizer, updated=updated))


def _check_loss_is_plain(trainer: Any) -> None:
    is_binary = trainer.template.is_binary_loss_scale
    if is_binary is None:
        is_binary = trainer.template.loss_scale.is_binary_loss_scale
    if trainer.args.enable_dft_loss or not is_binary:
        option = "--enable_dft_loss" if is_binary else f"--loss_scale {trainer.args.loss_scale}"
        raise ValueError(f"kl_plain_loss needs the plain cross-entropy, and {option} weights it: leave one out")


PATCH_POINTS = [
    FineTuning.point("trainer", "MegatronTrainer.forward_step", FineTuning.forward_step),
    FineTuning.point("trainer", "MegatronTrainer.train_step", FineTuning.train_step),
    PatchPoint(_BASE, "get_forward_backward_func"),
]
