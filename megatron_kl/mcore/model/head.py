"""Take over a Megatron model's output layer and loss, before any transpose, gather or upcast."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypedDict, overload

import torch
from torch import Tensor

from megatron_kl._support import patched, warn_once
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.head_spec import describe_head
from megatron_kl.mcore.model.intercept import Arguments
from megatron_kl.mcore.model.request import HeadInput, Request
from megatron_kl.ops import groups
from megatron_kl.ops.hidden import score_hidden
from megatron_kl.ops.kernels.registry import check_backend_name
from megatron_kl.ops.logits import score_logits
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings

OnHead = Callable[[HeadInput], Tensor]


class _SharedKeywords(TypedDict):
    """Those that both ops take."""

    ref_logprobs: Tensor | None
    old_logprobs: Tensor | None
    estimator: str
    entropy: bool
    mask: Tensor | None
    temperature: float | Tensor
    vocab_size: int
    tp_group: groups.Group
    backend: str


@overload
def _swapped(tensor: Tensor) -> Tensor: ...
@overload
def _swapped(tensor: None) -> None: ...
def _swapped(tensor: Tensor | None) -> Tensor | None:
    """From [b, s, ...], as labels are, to [s, b, ...], as activations are; or back."""
    return None if tensor is None else tensor.transpose(0, 1).contiguous()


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
    """Scores the tokens of the last pipeline stage. `vocab_size` is the true size, if the model's is padded."""

    def __init__(self, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> None:
        assert chunks.last is not None
        check_backend_name("kl_backend", settings.kl_backend)
        self.model = chunks.last
        self.spec = describe_head(self.model)
        self.vocab_size = self.model.vocab_size if vocab_size is None else vocab_size
        self.obstacle = self.spec.opaque_because if settings.kl_fused_head else "kl_fused_head is off"
        self._settings = settings
        self._overlaps_reduction = chunks.ddp_option("overlap_grad_reduce")
        if self.obstacle and (settings.kl_recompute_logits or settings.kl_fp32_logits):
            raise ValueError(f"kl_recompute_logits and kl_fp32_logits need the fused head, but {self.obstacle}")
        if self.obstacle and settings.kl_fused_head:
            warn_once(f"The fused head can't serve this model, because {self.obstacle}. It is scored from its logits.")
        if getattr(self.model.config, "batch_invariant_mode", False):
            warn_once(_about_invariance(fused=not self.obstacle))

    @classmethod
    def of(cls, chunks: Chunks, settings: KLSettings, *, vocab_size: int | None) -> "Head | None":
        """None on the stages that have no head."""
        return None if chunks.last is None else cls(chunks, settings, vocab_size=vocab_size)

    def forward(self, forward: Callable[..., Any], arguments: Arguments, on_head: OnHead) -> Any:
        """Call the model's `forward`, with `on_head` in place of its output layer and loss. `labels` must be set."""
        if arguments.get("output_processor") is not None:
            raise ValueError("the forward step passes an output_processor of its own, which would replace the scoring")
        layer = self.model.output_layer
        stock_loss = self.model.compute_language_model_loss

        def loss(labels: Tensor, logits: Any, **options: Any) -> Any:
            if isinstance(logits, HeadInput):
                return on_head(logits)
            if labels is arguments["labels"]:
                return on_head(HeadInput(values=logits))
            # Multi-token prediction comes here too, with labels that it has shifted further.
            return stock_loss(labels, logits, **options)

        def process(hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> Any:
            # Through the layer, because its pre-hook is what waits for an overlapped gather of the weight.
            given, _bias = layer(hidden_states, weight=output_weight)
            return on_head(given)

        arguments = {**arguments, "runtime_gather_output": False}
        if self.obstacle:
            with patched(self.model, compute_language_model_loss=loss):
                return forward(**arguments)
        if self.spec.has_output_processor:
            arguments["output_processor"] = process
        with self._handing_over(), patched(self.model, compute_language_model_loss=loss):
            return forward(**arguments)

    @contextlib.contextmanager
    def _handing_over(self) -> Iterator[None]:
        """Make the output layer return its operands, in place of their product."""
        layer = self.model.output_layer

        def hand_over(input_: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[HeadInput, None]:
            return HeadInput(values=input_, weight=layer.weight if weight is None else weight), None

        with patched(layer, forward=hand_over):
            yield

    def score(self, given: HeadInput, request: Request) -> Scores:
        """The results are [b, s], as the request's tensors are."""
        if given.weight is None:
            labels = _swapped(request.labels)
            scores = score_logits(given.values, labels, inplace=True, **self._keywords(request, scale=1.0))
        else:
            scores = self._score_hidden(given.values, given.weight, request)
        return Scores(
            logprobs=_swapped(scores.logprobs),
            entropy=_swapped(scores.entropy),
            kl=_swapped(scores.kl),
            mask=_swapped(scores.mask),
        )

    def _keywords(self, request: Request, *, scale: float) -> _SharedKeywords:
        """`scale` is the factor that the logits still lack."""
        temperature = request.temperature / scale
        group = self.model.output_layer.tp_group
        return _SharedKeywords(
            ref_logprobs=_swapped(request.ref_logprobs),
            old_logprobs=_swapped(request.old_logprobs),
            estimator=request.estimator,
            entropy=request.entropy,
            mask=_swapped(request.mask),
            temperature=_swapped(temperature) if isinstance(temperature, Tensor) else temperature,
            vocab_size=self.vocab_size,
            tp_group=group if groups.size(group) > 1 else None,
            backend=self._settings.kl_backend,
        )

    def _score_hidden(self, hidden: Tensor, weight: Tensor, request: Request) -> Scores:
        ref_hidden = None
        ref_weight = None
        if request.teacher is not None:
            ref_hidden = request.teacher.values.to(hidden.device, non_blocking=True)
            ref_weight = request.teacher.weight
        main_grad = getattr(weight, "main_grad", None)
        accumulates = main_grad is not None and main_grad.dtype == torch.float32 and weight.requires_grad
        if accumulates and self._overlaps_reduction:
            weight = _StandInGradient.apply(weight)
        return score_hidden(
            hidden.to(weight.dtype),  # a model may keep its residual stream in fp32
            weight,
            _swapped(request.labels),
            ref_hidden=ref_hidden,
            ref_weight=ref_weight,
            sequence_parallel=self.model.output_layer.sequence_parallel,
            recompute=self._settings.kl_recompute_logits,
            fp32_logits=self._settings.kl_fp32_logits or self.spec.fp32_logits,
            weight_grad=main_grad if accumulates else None,
            **self._keywords(request, scale=self.spec.scale),
        )
