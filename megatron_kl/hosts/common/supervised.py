"""A host that trains on a data set gets its KL from `KLRegularizer`, in place of Megatron's schedule."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megatron_kl._support import announce, warn_once
from megatron_kl.distributed import groups
from megatron_kl.hosts.common.patch_points import Original
from megatron_kl.hosts.common.settings import check_weights_can_be_swapped
from megatron_kl.mcore import core
from megatron_kl.mcore.head.head import Head, Task
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.intercept import Call, intercepted
from megatron_kl.mcore.step.checks import check_model
from megatron_kl.mcore.step.regularizer import KLRegularizer
from megatron_kl.ops.divergences import REVERSE_KL, is_dense
from megatron_kl.ops.request import Request
from megatron_kl.settings import HostSettings, KLSettings, values_of

_OF_THE_HEAD = (
    "kl_fused_head", "kl_recompute_logits", "kl_fp32_logits", "kl_backend", "kl_vocab_size", "kl_plain_loss"
)  # fmt: skip


def asks_for_kl(settings: HostSettings) -> bool:
    """Any setting does, but for those of the head and a coefficient of 0."""
    others = {name: value for name, value in values_of(settings, HostSettings).items() if name not in _OF_THE_HEAD}
    return HostSettings(**others) not in (HostSettings(), HostSettings(kl_coef=0))


def model_needs_own_head(model: Model) -> dict[str, object]:
    try:
        check_model(Chunks(model))
    except ValueError as error:
        return {f"this model ({error})": True}
    return {}


class FusedCrossEntropy:
    """The head alone stands in for a language model's cross-entropy. Making one is a collective.

    It asks nothing of the forward step, or of a multimodal model around the language model, which may change labels.
    `can_fuse` is that of the host's hooks.
    """

    def __init__(
        self, model: Model, settings: HostSettings, *, can_fuse: Callable[[Mapping[str, object]], bool]
    ) -> None:
        chunks = Chunks(model)
        self._can_fuse = can_fuse
        self._language_models = Chunks(chunks.models)
        with groups.failing_together(chunks.world):
            self._head = Head.of(chunks, settings, vocab_size=settings.kl_vocab_size)
        if self._head is not None:
            self._head.announce_path()

    def active(self) -> contextlib.AbstractContextManager[None]:
        return intercepted(self._language_models, self._run)

    def _run(self, call: Call) -> Any:
        if self._head is None or not call.has_head:
            return call.run()
        arguments = call.arguments()
        labels, loss_mask = arguments.get("labels"), arguments.get("loss_mask")
        need_own_head = {
            "a language model that gets no labels": labels is None,
            "an output_processor": arguments.get("output_processor") is not None,
        }
        if not self._can_fuse(need_own_head):
            return call.run()
        assert labels is not None
        mask = None if loss_mask is None or loss_mask.shape != labels.shape else loss_mask != 0
        output, _ = self._head.run_with_loss(call, Task(Request(labels=labels, mask=mask)))
        return output


def make_regularizer(model: Model, settings: HostSettings, **keywords: Any) -> KLRegularizer:
    """What `settings` leave open gets its default for a data set. `keywords` go to `KLRegularizer`.

    Unless they ask for a KL, the regularizer is only the fused head. With a coefficient of 0 it only measures the KL.
    """
    if settings.kl_off_policy_ratio is not None:
        raise ValueError("kl_off_policy_ratio applies to RL, and a data set's tokens have no old logprobs")
    has_kl = asks_for_kl(settings)
    default_coef = KLSettings.kl_coef if has_kl else 0.0
    coef = default_coef if settings.kl_coef is None else settings.kl_coef
    estimator = settings.kl_estimator or REVERSE_KL
    if not is_dense(estimator):
        warn_once(
            "A data set's tokens weren't sampled from the policy, "
            "so only the estimators full, forward and jsd measure a divergence here."
        )
    if has_kl:
        check_weights_can_be_swapped(Chunks(model))
    regularizer = KLRegularizer(
        model,
        vocab_size=settings.kl_vocab_size,
        plain_loss="cross-entropy" if settings.kl_plain_loss else None,
        ref_checkpoint=settings.kl_ref_checkpoint,
        kl_log_always=has_kl,
        **values_of(dataclasses.replace(settings, kl_coef=coef, kl_estimator=estimator), KLSettings),
        **keywords,
    )
    controller = type(regularizer.controller).__name__
    announce(f"active, with {controller} from {coef:g} and estimator {estimator}." if has_kl else "active, with no KL.")
    return regularizer


def schedule_of(regularizer: KLRegularizer, *, in_place_of: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Return what the host calls as its schedule. One that isn't Megatron's own is refused."""
    if getattr(in_place_of, "__module__", None) != core("pipeline_parallel.schedules").__name__:
        name = getattr(in_place_of, "__name__", type(in_place_of).__name__)
        raise ValueError(f"megatron-kl runs Megatron's plain schedule, so it can't honour this job's {name}")

    def forward_backward(**schedule: Any) -> list[Any]:
        regularizer.discard()  # Megatron reruns a batch whose result looks wrong
        return regularizer.forward_backward(**schedule)

    return forward_backward


def finish_step(regularizer: KLRegularizer, *, updated: bool) -> dict[str, float]:
    """End the step after the optimizer's, and return the metrics that were measured."""
    metrics = regularizer.step(updated)
    return {name: value for name, value in metrics.items() if value is not None and regularizer.settings.uses_kl}


def train_step(
    regularizer: KLRegularizer,
    original: Original,
    *,
    forward_step_func: Callable[..., Any],
    forward_backward_func: Callable[..., Any],
    uncounted: Callable[[], contextlib.AbstractContextManager[object]],
) -> Any:
    """Run the `train_step` of Megatron-LM or Megatron Bridge, and add our metrics to its losses.

    The forward step adds to the counts behind the host's TFLOP/s. Outside the training pass it runs in `uncounted()`.
    """

    def forward_step(*arguments: Any, **options: Any) -> Any:
        with contextlib.nullcontext() if torch.is_grad_enabled() else uncounted():
            return forward_step_func(*arguments, **options)

    forward_backward = schedule_of(regularizer, in_place_of=forward_backward_func)
    result = original(forward_step_func=forward_step, forward_backward_func=forward_backward)
    losses, skipped, _should_checkpoint, should_exit, *_ = result
    if should_exit:  # before the optimizer's step
        regularizer.discard()
    else:
        add_metrics(losses, finish_step(regularizer, updated=not skipped))
    return result


def add_metrics(losses: dict[str, Any], metrics: Mapping[str, float]) -> None:
    """The host prints the last stage's `losses`, and sends each to TensorBoard and W&B. Other stages have none."""
    if losses:
        losses.update({name: on_device(value) for name, value in metrics.items()})


def on_device(value: float | list[float]) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device=torch.cuda.current_device())
