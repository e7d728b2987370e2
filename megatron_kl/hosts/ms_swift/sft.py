"""`megatron sft` and `megatron pt` get the fused head, and an anchor from `KLRegularizer`."""

import sys
from typing import Any

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.hosts.common import supervised
from megatron_kl.hosts.common.patch_points import Original, PatchPoint
from megatron_kl.hosts.ms_swift.job import TRAINERS, Job, with_metrics
from megatron_kl.mcore.head.head import Head, Task
from megatron_kl.mcore.head.output_layer import defined_by_megatron
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.ops.request import Request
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

    @staticmethod
    def needs_own_head(trainer: Any, settings: HostSettings) -> dict[str, object]:
        model = Chunks(trainer.wrapped_models).models[-1]
        return {f"{type(model).__name__}'s own loss": not defined_by_megatron(model, "compute_language_model_loss")}

    def __init__(self, trainer: Any, settings: HostSettings, *, fuses: bool) -> None:
        if settings.kl_plain_loss:
            _check_loss_is_plain(trainer)
        chunks = Chunks(trainer.wrapped_models)
        self._language_models = Chunks(chunks.models)  # a multimodal model around them may change the labels
        self._regularizer = None
        if _needs_regularizer(settings):
            self._regularizer = supervised.make_regularizer(trainer.wrapped_models, settings)
            self.state = self._regularizer if supervised.asks_for_kl(settings) else None
        with groups.failing_together(chunks.world):
            self._head = Head.of(chunks, settings, vocab_size=settings.kl_vocab_size) if fuses else None
        if self._head is not None and self._regularizer is None:
            self._head.announce_path()

    def forward_step(self, original: Original, trainer: Any) -> Any:
        head = self._head
        if head is None:
            return original()

        def on_call(call: Call) -> Any:
            labels = call.arguments().get("labels")
            if labels is None or not call.has_head:
                return call.run()
            output, _ = head.run_with_loss(call, Task(Request(labels=labels)))
            return output

        with intercepted(self._language_models, on_call):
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
