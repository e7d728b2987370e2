"""Take over a Megatron model's output layer and loss, before any transpose, gather or upcast."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.mcore import core
from megatron_kl.ops import groups
from megatron_kl.ops.hidden import score_hidden
from megatron_kl.ops.kernels.registry import check_backend_name
from megatron_kl.ops.logits import score_logits
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings


@dataclasses.dataclass(frozen=True)
class HeadInput:
    """Hidden states [s, b, h] with the head's weight [V/tp, h], or else the logits' shard [s, b, V/tp]."""

    values: Tensor
    weight: Tensor | None = None


def _defined_by_megatron(model: Any, method: str) -> bool:
    return getattr(getattr(model, method, None), "__module__", "megatron.core.").startswith("megatron.core.")


def _obstacle(model: Any) -> str | None:
    """Why the logits aren't just hidden @ weight.T times a constant, if they aren't."""
    layer, config = model.output_layer, model.config
    plain = type(layer) is core("tensor_parallel").ColumnParallelLinear and not list(layer.children())
    obstacles = {
        "its head is wrapped, hooked or has an adapter": not plain or "forward" in vars(layer) or layer._forward_hooks,
        "its head has a bias": getattr(layer, "bias", None) is not None,
        "it predicts several tokens": config.mtp_num_layers,
        "it defers the head's weight gradient": config.defer_embedding_wgrad_compute,
        "its head's weight is sharded beyond tensor parallelism": getattr(layer, "gtp_remat_size", 1) > 1,
        "it transforms its logits": not _defined_by_megatron(model, "_scale_logits")
        or not _defined_by_megatron(model, "_postprocess")
        or getattr(config, "final_logit_softcapping", None)
        or (getattr(config, "use_mup", False) and not _has_output_processor(model)),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _has_output_processor(model: Any) -> bool:
    return "output_processor" in inspect.signature(type(model).forward).parameters


def _about_invariance(*, fused: bool) -> str:
    """What Megatron's batch_invariant_mode promises, and scoring doesn't keep."""
    batch = "megatron-kl's logprobs don't depend on the batch."
    if fused:
        batch = (
            "megatron-kl's fused head uses library GEMMs, whose last bits depend on the batch. "
            "Turn kl_fused_head off for logprobs that don't."
        )
    return (
        f"batch_invariant_mode is on. {batch} They match an inference engine's, or those of another "
        "tensor-parallel size, only to rounding and not bit for bit."
    )


class _StandInGradient(torch.autograd.Function):
    """DDP's overlapped reduction insists on a gradient from autograd, though ours is already in main_grad."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.zero = weight.new_zeros(()).expand_as(weight)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor:
        return ctx.zero


class Head:
    """Scores the tokens of the last pipeline stage's `model`.

    Args:
        vocab_size: The true size, if the model's is padded.
        overlap_grad_reduce: DDP's setting.
    """

    def __init__(
        self, model: Any, settings: KLSettings, *, vocab_size: int | None = None, overlap_grad_reduce: bool = False
    ) -> None:
        check_backend_name("kl_backend", settings.kl_backend)
        if not _defined_by_megatron(model, "compute_language_model_loss"):
            raise ValueError(
                f"{type(model).__name__} has its own compute_language_model_loss, which scoring would bypass"
            )
        self.model, self._settings, self._overlap = model, settings, overlap_grad_reduce
        self.vocab_size = model.vocab_size if vocab_size is None else vocab_size
        self.obstacle = _obstacle(model) if settings.kl_fused_head else "kl_fused_head is off"
        if self.obstacle and (settings.kl_recompute_logits or settings.kl_fp32_logits):
            raise ValueError(f"kl_recompute_logits and kl_fp32_logits need the fused head, but {self.obstacle}")
        if self.obstacle and settings.kl_fused_head:
            warn_once(f"The fused head can't serve this model, because {self.obstacle}. It is scored from its logits.")
        if getattr(model.config, "batch_invariant_mode", False):
            warn_once(_about_invariance(fused=not self.obstacle))
        self.scale = model.config.mup_output_mult if getattr(model.config, "use_mup", False) else 1.0

    def forward(
        self, forward: Callable[..., Any], arguments: dict[str, Any], on_head: Callable[[HeadInput], Any]
    ) -> Any:
        """Call the model's `forward`, with `on_head` in place of its output layer and loss. `labels` must be set."""
        if arguments.get("output_processor") is not None:
            raise ValueError("the forward step passes an output_processor of its own, which would replace the scoring")
        layer, stock_loss = self.model.output_layer, self.model.compute_language_model_loss

        def loss(labels: Tensor, logits: Any, **options: Any) -> Any:
            if isinstance(logits, HeadInput):
                return on_head(logits)
            # Multi-token prediction comes here too, with labels that it has shifted further.
            return (
                on_head(HeadInput(logits)) if labels is arguments["labels"] else stock_loss(labels, logits, **options)
            )

        def process(hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> Any:
            # Through the layer, because its pre-hook is what waits for an overlapped gather of the weight.
            return on_head(layer(hidden_states, weight=output_weight)[0])

        extra: dict[str, Any] = {"runtime_gather_output": False}
        with contextlib.ExitStack() as stack:
            if not self.obstacle:
                stack.enter_context(self._passing_through())
            if not self.obstacle and _has_output_processor(self.model):
                extra["output_processor"] = process
            else:
                stack.enter_context(patched(self.model, compute_language_model_loss=loss))
            return forward(**{**arguments, **extra})

    @contextlib.contextmanager
    def _passing_through(self) -> Iterator[None]:
        layer = self.model.output_layer

        def hand_over(input_: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[HeadInput, None]:
            return HeadInput(input_, layer.weight if weight is None else weight), None

        with patched(layer, forward=hand_over):
            yield

    def score(
        self,
        given: HeadInput,
        labels: Tensor,
        *,
        temperature: float | Tensor,
        exact_reference: HeadInput | None = None,
        **options: Any,
    ) -> Scores:
        """Score `labels` [b, s]. Tensors among `score_logits`'s `options` are [b, s] too, as are the results."""
        layer, settings = self.model.output_layer, self._settings
        options["temperature"] = temperature if given.weight is None else temperature / self.scale
        options = {name: value.T if isinstance(value, Tensor) else value for name, value in options.items()}
        group = layer.tp_group if groups.size(layer.tp_group) > 1 else None
        options.update(vocab_size=self.vocab_size, tp_group=group, backend=settings.kl_backend)
        if given.weight is None:
            scores = score_logits(given.values, labels.T, inplace=True, **options)
        else:
            if exact_reference is not None:
                options["ref_hidden"] = exact_reference.values.to(given.values.device, non_blocking=True)
                options["ref_weight"] = exact_reference.weight
            weight, main_grad = given.weight, getattr(given.weight, "main_grad", None)
            if main_grad is not None and main_grad.dtype == torch.float32 and weight.requires_grad:
                options["weight_grad"] = main_grad
                weight = _StandInGradient.apply(weight) if self._overlap else weight
            scores = score_hidden(
                given.values.to(weight.dtype),  # a model may keep its residual stream in fp32
                weight,
                labels.T,
                sequence_parallel=layer.sequence_parallel,
                recompute=settings.kl_recompute_logits,
                fp32_logits=settings.kl_fp32_logits or getattr(layer, "output_dtype", None) == torch.float32,
                **options,
            )
        fields = (scores.logprobs, scores.entropy, scores.kl, scores.mask)
        logprobs, entropy, kl, mask = (None if field is None else field.T.contiguous() for field in fields)
        assert logprobs is not None and mask is not None
        return Scores(logprobs, entropy, kl, mask)
