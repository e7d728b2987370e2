"""Megatron-LM's training loop: --kl-* flags, a KL anchor in the loss, its metrics, and its state in the checkpoints."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import torch

from megatron_kl import flags
from megatron_kl._support import announce, warn_once
from megatron_kl.hosts import megatron_rl
from megatron_kl.hosts.common.megatron_hooks import CHECKPOINT_SEAMS, MegatronHooks, check_checkpoint_format
from megatron_kl.hosts.common.run_state import check_divergence_settings
from megatron_kl.hosts.common.seams import Adapter, Original, Seam
from megatron_kl.mcore import core
from megatron_kl.mcore.regularizer import KLRegularizer
from megatron_kl.ops.divergences import REVERSE_KL, is_dense
from megatron_kl.settings import HostSettings, KLSettings, values_of


class _Hooks(MegatronHooks[KLRegularizer | megatron_rl.Run]):
    host = "Megatron-LM"

    def add_megatron_arguments(self, original: Original, parser: Any) -> Any:
        parser = original(parser)
        flags.add_flags(parser.add_argument_group(title="megatron-kl"), HostSettings)
        return parser

    def train(self, original: Original, **arguments: Any) -> Any:
        from megatron.training import get_args

        args = get_args()
        self.settings = flags.from_namespace(HostSettings, args)
        is_set = self.settings != HostSettings()
        if not is_set and getattr(args, "yaml_cfg", None) and any(word.startswith("--kl-") for word in sys.argv):
            raise ValueError(
                "--yaml-cfg replaces the command line, and the --kl-* flags with it: put them in that file"
            )
        check_divergence_settings(self.settings, self.host)
        if getattr(args, "perform_rl_step", False):
            check_checkpoint_format(args)
            self.adopt(megatron_rl.install(args, arguments["model"], self.settings))
        elif is_set and (self.settings.kl_coef != 0 or self.settings.kl_target is not None):
            check_checkpoint_format(args)
            self.adopt(_regularizer(arguments["model"], self.settings))
        return original(**arguments)

    def train_step(self, original: Original, **arguments: Any) -> Any:
        if self.state is None:
            return original(**arguments)
        if isinstance(self.state, KLRegularizer):
            result, metrics = _regularized_step(original, arguments, self.state)
        else:
            result, metrics = self.state.train_step(original, arguments)
        # Megatron prints the last stage's losses, and sends each to TensorBoard and W&B.
        losses = result[0]
        for name, value in metrics.items():
            if losses and value is not None:
                losses[name] = torch.tensor(float(value), device=torch.cuda.current_device())
        return result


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
    regularizer = KLRegularizer(
        model,
        vocab_size=settings.kl_vocab_size,
        ref_checkpoint=settings.kl_ref_checkpoint,
        **values_of(dataclasses.replace(settings, kl_coef=coef, kl_estimator=estimator), KLSettings),
    )
    announce(f"active, with {type(regularizer.controller).__name__} from {coef:g} and estimator {estimator}.")
    return regularizer


def _regularized_step(
    train_step: Original, arguments: dict[str, Any], regularizer: KLRegularizer
) -> tuple[Any, Mapping[str, float | None]]:
    def forward_backward(**schedule: Any) -> Any:
        regularizer.discard()  # Megatron reruns a batch whose result looks wrong
        return regularizer.forward_backward(**schedule)

    result = train_step(**{**arguments, "forward_backward_func": forward_backward})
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
        *CHECKPOINT_SEAMS,
    ],
)


def install() -> None:
    """Call this before Megatron parses its arguments. Without a --kl-* flag, pre-training stays as it is."""
    ADAPTER.install(ADAPTER.hooks or _Hooks(HostSettings()))
    ADAPTER.note_version(core().__version__.split("+")[0])


def uninstall() -> None:
    """Give Megatron-LM and Megatron RL their own functions back."""
    megatron_rl.uninstall()
    ADAPTER.uninstall()
