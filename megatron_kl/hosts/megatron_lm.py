"""Megatron-LM's training loop: --kl-* flags, a KL anchor in the loss, its metrics, and its state in the checkpoints."""

import contextlib
import dataclasses
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megatron_kl import flags
from megatron_kl._support import announce, patched, warn_once
from megatron_kl.hosts import megatron_rl
from megatron_kl.hosts.common.hooks import read_variable
from megatron_kl.hosts.common.megatron_hooks import CHECKPOINT_SEAMS, MegatronHooks, check_checkpoint_format
from megatron_kl.hosts.common.run_state import (
    check_divergence_settings,
    check_weights_can_be_swapped,
    reference_settings,
)
from megatron_kl.hosts.common.seams import Adapter, Original, Seam
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.ops.divergences import REVERSE_KL, is_dense
from megatron_kl.settings import HostSettings, KLSettings, values_of


class _Hooks(MegatronHooks[KLRegularizer | megatron_rl.Run]):
    host = "Megatron-LM"

    def __init__(self, settings: HostSettings) -> None:
        super().__init__(settings)
        self._reports: dict[str, list[float]] = {}  # our metrics since Megatron last reset its console's sums

    def add_megatron_arguments(self, original: Original, parser: Any) -> Any:
        parser = original(parser)
        flags.add_flags(parser.add_argument_group(title="megatron-kl"), HostSettings)
        return parser

    def train(self, original: Original, *, model: Any, **others: Any) -> Any:
        from megatron.training import get_args

        args = get_args()
        has_flags = flags.from_namespace(HostSettings, args) != HostSettings()
        if not has_flags and getattr(args, "yaml_cfg", None) and any(word.startswith("--kl-") for word in sys.argv):
            raise ValueError(
                "--yaml-cfg replaces the command line, and the --kl-* flags with it: put them in that file"
            )
        settings = self.settings = flags.from_namespace(HostSettings, args, defaults=read_variable())
        check_divergence_settings(settings, self.host)
        if getattr(args, "perform_rl_step", False):
            if settings.kl_target is not None or reference_settings(settings):
                check_checkpoint_format(args)
            self.adopt(megatron_rl.install(args, model, settings))
        elif settings != HostSettings() and (settings.kl_coef != 0 or settings.kl_target is not None):
            check_checkpoint_format(args)
            if getattr(args, "moe_expert_rank_capacity_factor", None) is not None:
                raise ValueError(
                    "--moe-expert-rank-capacity-factor reruns a step that dropped tokens, which megatron-kl's own "
                    "passes don't do: leave it out, and --moe-paged-stash with it"
                )
            self.adopt(_regularizer(model, settings))
        return original(model=model, **others)

    def train_step(self, original: Original, **arguments: Any) -> Any:
        if self.state is None:
            return original(**arguments)
        if isinstance(self.state, KLRegularizer):
            result, metrics = _regularized_step(self.state, original, **arguments)
        else:
            result, metrics = self.state.train_step(original, **arguments)
        # Megatron prints the last stage's losses, and sends each to TensorBoard and W&B.
        losses = result[0]
        for name, value in metrics.items():
            if losses and value is not None:
                losses[name] = _on_device(value)
        return result

    def training_log(
        self, original: Original, *, loss_dict: Any, total_loss_dict: Any, skipped_iter: Any, **others: Any
    ) -> Any:
        """The console divides each sum by its count of iterations, but a rollout batch reports in only one of them."""
        if isinstance(self.state, megatron_rl.Run) and not skipped_iter:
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
        return original(loss_dict=loss_dict, total_loss_dict=total_loss_dict, skipped_iter=skipped_iter, **others)


def _on_device(value: float | list[float]) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device=torch.cuda.current_device())


def _regularizer(model: Any, settings: HostSettings) -> KLRegularizer:
    if settings.kl_off_policy_ratio is not None:
        raise ValueError("--kl-off-policy-ratio applies to RL, and a data set's tokens have no old logprobs")
    coef = KLSettings.kl_coef if settings.kl_coef is None else settings.kl_coef
    estimator = settings.kl_estimator or REVERSE_KL
    if not is_dense(estimator):
        warn_once(
            "A data set's tokens weren't sampled from the policy, "
            "so only --kl-estimator full, forward and jsd measure a divergence here."
        )
    check_weights_can_be_swapped(Chunks(model))
    regularizer = KLRegularizer(
        model,
        vocab_size=settings.kl_vocab_size,
        ref_checkpoint=settings.kl_ref_checkpoint,
        **values_of(dataclasses.replace(settings, kl_coef=coef, kl_estimator=estimator), KLSettings),
    )
    announce(f"active, with {type(regularizer.controller).__name__} from {coef:g} and estimator {estimator}.")
    return regularizer


def _regularized_step(
    regularizer: KLRegularizer,
    train_step: Original,
    *,
    forward_step_func: Callable[..., Any],
    forward_backward_func: Callable[..., Any],
    **others: Any,
) -> tuple[Any, Mapping[str, float | None]]:
    if getattr(forward_backward_func, "__module__", None) != core("pipeline_parallel.schedules").__name__:
        name = getattr(forward_backward_func, "__name__", type(forward_backward_func).__name__)
        raise ValueError(f"megatron-kl runs Megatron's plain schedule, so it can't honour this job's {name}")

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

    def forward_backward(**schedule: Any) -> Any:
        regularizer.discard()  # Megatron reruns a batch whose result looks wrong
        return regularizer.forward_backward(**schedule)

    result = train_step(forward_step_func=forward_step, forward_backward_func=forward_backward, **others)
    _losses, skipped, _should_checkpoint, should_exit, *_ = result
    if should_exit:  # before the optimizer's step
        regularizer.discard()
        return result, {}
    return result, regularizer.step(updated=not skipped)


_TRAINING = "megatron.training.training"
ADAPTER: Adapter[_Hooks] = Adapter(
    _Hooks.host,
    tested=("0.16.1", "0.19.1", "0.21.0"),  # the tag core_v0.19.0 calls itself 0.19.1
    seams=[
        Seam("megatron.training.arguments", "add_megatron_arguments", "parser", _Hooks.add_megatron_arguments),
        Seam(_TRAINING, "train", "model", _Hooks.train),
        Seam(_TRAINING, "train_step", "forward_step_func forward_backward_func", _Hooks.train_step),
        Seam(_TRAINING, "training_log", "loss_dict total_loss_dict skipped_iter", _Hooks.training_log),
        *CHECKPOINT_SEAMS,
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
