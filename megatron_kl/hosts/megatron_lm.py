"""Megatron-LM's training loop: --kl-* flags, a KL anchor in the loss, its metrics, and its state in the checkpoints."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch

from megatron_kl import flags
from megatron_kl._support import warn_once
from megatron_kl.hosts import megatron_rl
from megatron_kl.hosts.common.saving import MegatronCheckpoints
from megatron_kl.hosts.common.seams import Adapter, Seam, announce
from megatron_kl.mcore import core
from megatron_kl.mcore.regularizer import KLRegularizer
from megatron_kl.ops.divergences import REVERSE_KL, is_dense
from megatron_kl.settings import HostSettings, KLSettings, values_of

_TRAINING = "megatron.training.training"
checkpoints = MegatronCheckpoints()


def _add_flags(original: Callable[..., Any], parser: Any) -> Any:
    parser = original(parser)
    flags.add_flags(parser.add_argument_group(title="megatron-kl"), HostSettings)
    return parser


def _train(original: Callable[..., Any], **arguments: Any) -> Any:
    from megatron.training import get_args

    args, model = get_args(), arguments["model"]
    settings = flags.from_namespace(HostSettings, args)
    if settings == HostSettings() and getattr(args, "yaml_cfg", None) and any(a.startswith("--kl-") for a in sys.argv):
        raise ValueError("--yaml-cfg replaces the command line, and the --kl-* flags with it: put them in that file")
    if getattr(args, "perform_rl_step", False):
        checkpoints.adopt(megatron_rl.install(args, model, settings), args)
    elif settings != HostSettings() and (settings.kl_coef != 0 or settings.kl_target is not None):
        checkpoints.adopt(_regularizer(model, settings), args)
    return original(**arguments)


def _regularizer(model: Any, settings: HostSettings) -> KLRegularizer:
    coef = KLSettings.kl_coef if settings.kl_coef is None else settings.kl_coef
    settings = dataclasses.replace(settings, kl_coef=coef, kl_estimator=settings.kl_estimator or REVERSE_KL)
    if not is_dense(settings.kl_estimator):
        warn_once(
            "A data set's tokens weren't sampled from the policy, so only --kl-estimator full measures a KL here."
        )
    regularizer = KLRegularizer(
        model,
        vocab_size=settings.kl_vocab_size,
        ref_checkpoint=settings.kl_ref_checkpoint,
        **values_of(settings, KLSettings),
    )
    announce(
        f"active, with {type(regularizer.controller).__name__} from {coef:g} and estimator {settings.kl_estimator}."
    )
    return regularizer


def _regularized_step(
    step: Callable[..., Any], regularizer: KLRegularizer, arguments: dict[str, Any]
) -> tuple[Any, Any]:
    def forward_backward(**schedule: Any) -> Any:
        regularizer.discard()  # Megatron reruns a batch whose result looks wrong
        return regularizer.forward_backward(**schedule)

    result = step(**{**arguments, "forward_backward_func": forward_backward})
    _, skipped, _, should_exit, *_ = result
    if should_exit:  # before the optimizer's step
        regularizer.discard()
        return result, {}
    return result, regularizer.step(updated=not skipped)


def _train_step(original: Callable[..., Any], **arguments: Any) -> Any:
    if checkpoints.state is None:
        return original(**arguments)
    if isinstance(checkpoints.state, KLRegularizer):
        result, metrics = _regularized_step(original, checkpoints.state, arguments)
    else:
        result, metrics = checkpoints.state.train_step(original, arguments)
    # Megatron prints the last stage's losses, and sends each to TensorBoard and W&B.
    if losses := result[0]:
        device = torch.cuda.current_device()
        losses.update(
            {name: torch.tensor(float(value), device=device) for name, value in metrics.items() if value is not None}
        )
    return result


ADAPTER = Adapter(
    "Megatron-LM",
    ("0.16.1", "0.19.1", "0.21.0"),  # the tag core_v0.19.0 calls itself 0.19.1
    [
        Seam("megatron.training.arguments", "add_megatron_arguments", "parser", _add_flags),
        Seam(_TRAINING, "train", "model", _train),
        Seam(_TRAINING, "train_step", "forward_step_func forward_backward_func", _train_step),
        *checkpoints.seams,
    ],
)


def install() -> None:
    """Call this before Megatron parses its arguments. Without a --kl-* flag, pre-training stays as it is."""
    ADAPTER.install()
    ADAPTER.note_version(core().__version__.split("+")[0])


def uninstall() -> None:
    megatron_rl.uninstall()
    ADAPTER.uninstall()
    checkpoints.reset()
