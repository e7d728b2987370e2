"""Hand what reached a head to the ops, in their layout."""

import dataclasses
import math
from typing import Any, TypedDict, overload

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.request import HeadInput, Operands, Request
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.hidden import score_hidden
from megatron_kl.ops.logits import score_logits
from megatron_kl.ops.scores import Scores
from megatron_kl.settings import KLSettings


class _SharedKeywords(TypedDict):
    """Those that both ops take."""

    ref_logprobs: Tensor | None
    old_logprobs: Tensor | None
    ref_top_ids: Tensor | None
    ref_top_logprobs: Tensor | None
    estimator: str
    jsd_beta: float
    rest: str
    ids: Tensor | None
    top_k: int | None
    keep_ids: Tensor | None
    keep_offsets: Tensor | None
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


def _swapped_sets(request: Request) -> tuple[Tensor | None, Tensor | None]:
    """The keep sets' ids and offsets, from the order of [b, s] to that of [s, b], with no host sync.

    Offsets that don't fit still don't afterwards, so the op reports them.
    """
    ids = request.keep_ids
    offsets = request.keep_offsets
    shape = request.labels.shape
    if ids is None or offsets is None or min(shape) <= 1:
        return ids, offsets
    if ids.dim() != 1 or offsets.shape != (shape.numel() + 1,) or offsets.is_floating_point():
        return ids, offsets
    sizes = _swapped(offsets.diff().view(shape)).flatten()
    starts = _swapped(offsets[:-1].view(shape)).flatten()
    new_offsets = torch.cat([offsets[:1], sizes]).cumsum(0)
    places = torch.arange(len(ids), device=ids.device)
    tokens = torch.searchsorted(new_offsets[1:-1], places, right=True)
    sources = places + (starts - new_offsets[:-1])[tokens]
    return ids[sources.clamp(0, len(ids) - 1)], new_offsets


class _StandInGradient(torch.autograd.Function):
    """DDP's overlapped reduction insists on a gradient from autograd, though ours is already in main_grad.

    It gets a sparse tensor with no entries, which takes no memory, and whose addition to main_grad is no work.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight = weight.detach()  # for its shape, dtype and device alone, so not through hooks that offload
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor:
        return torch.zeros_like(ctx.weight, layout=torch.sparse_coo)


class Scorer:
    """For the last pipeline stage. `vocab_size` is the true size."""

    def __init__(self, chunks: Chunks, settings: KLSettings, *, vocab_size: int) -> None:
        self._chunks = chunks
        self._settings = settings
        self._vocab_size = vocab_size

    def score(self, given: HeadInput, request: Request) -> Scores:
        """The results are [b, s] or [b, s, K], as the request's tensors are."""
        if isinstance(given, Tensor):
            scores = self._score_logits(given.to(request.labels.device, non_blocking=True), request)
        elif isinstance(request.teacher, Tensor) or self._would_lose_gradient(given):
            assert given.own_logits is not None
            scores = self._score_logits(given.own_logits(), request)
        else:
            scores = self._score_hidden(given, request)
        return Scores(
            logprobs=_swapped(scores.logprobs),
            entropy=_swapped(scores.entropy),
            kl=_swapped(scores.kl),
            mask=scores.mask.T,  # a view, since a copy would be one more launch
            id_logprobs=_swapped(scores.id_logprobs),
            top_ids=_swapped(scores.top_ids),
            top_logprobs=_swapped(scores.top_logprobs),
        )

    def _would_lose_gradient(self, given: Operands) -> bool:
        """Once an MTP head has added to main_grad by itself, DDP ignores what autograd brings for that weight."""
        config = self._chunks.config
        shares_weight = config.mtp_num_layers and config.gradient_accumulation_fusion and torch.is_grad_enabled()
        return bool(shares_weight) and given.weight.requires_grad and _main_grad(given.weight) is None

    def _keywords(self, request: Request, *, scale: float, is_split: bool) -> _SharedKeywords:
        """`scale` is the factor that the logits still lack."""
        temperature = request.temperature / scale
        keep_ids, keep_offsets = _swapped_sets(request)
        return _SharedKeywords(
            ref_logprobs=_swapped(request.ref_logprobs),
            old_logprobs=_swapped(request.old_logprobs),
            ref_top_ids=_swapped(request.ref_top_ids),
            ref_top_logprobs=_swapped(request.ref_top_logprobs),
            estimator=request.estimator,
            jsd_beta=request.jsd_beta,
            rest=request.rest,
            ids=_swapped(request.ids),
            top_k=request.top_k,
            keep_ids=keep_ids,
            keep_offsets=keep_offsets,
            entropy=request.entropy,
            mask=_swapped(request.mask),
            temperature=_swapped(temperature) if isinstance(temperature, Tensor) else temperature,
            vocab_size=self._vocab_size,
            tp_group=self._chunks.tp if is_split and groups.size(self._chunks.tp) > 1 else None,
            backend=self._settings.kl_backend,
        )

    def _score_logits(self, logits: Tensor, request: Request) -> Scores:
        is_split = logits.shape[-1] < self._chunks.models[-1].vocab_size  # and not gathered by the model
        tp_size = groups.size(self._chunks.tp)
        ref_logits = None
        if isinstance(request.teacher, Operands):
            hidden = self._teachers_hidden(request.teacher, logits.device, sequence_parallel=False)
            ref_logits = request.teacher.product(hidden)
        elif request.teacher is not None:
            ref_logits = request.teacher.to(logits.device, non_blocking=True)
        is_gathered = tp_size > 1 and not is_split
        if ref_logits is not None and is_gathered and ref_logits.shape[-1] * tp_size == logits.shape[-1]:
            # This model has gathered its own logits, and the teacher hasn't.
            ref_logits = groups.all_gather(ref_logits.movedim(-1, 0), self._chunks.tp).movedim(0, -1).contiguous()
        return score_logits(
            logits,
            _swapped(request.labels),
            ref_logits=ref_logits,
            **self._keywords(request, scale=1.0, is_split=is_split),
        )

    def _score_hidden(self, given: Operands, request: Request) -> Scores:
        teacher = request.teacher
        assert not isinstance(teacher, Tensor)
        if teacher is not None:
            hidden = self._teachers_hidden(teacher, given.weight.device, sequence_parallel=given.sequence_parallel)
            teacher = _at_scale(dataclasses.replace(teacher, hidden=hidden), given.scale)
        weight = given.weight
        main_grad = _main_grad(weight)
        if main_grad is not None and self._chunks.ddp_option("overlap_grad_reduce"):
            weight = _StandInGradient.apply(weight)
        return score_hidden(
            # A model may keep its residual stream in fp32, and a teacher's hidden states are kept on the host.
            given.hidden.to(weight.device, weight.dtype, non_blocking=True),
            weight,
            _swapped(request.labels),
            softcap=given.softcap,
            ref_hidden=None if teacher is None else teacher.hidden,
            ref_weight=None if teacher is None else teacher.weight,
            ref_softcap=None if teacher is None else teacher.softcap,
            sequence_parallel=given.sequence_parallel,
            recompute=self._settings.kl_recompute_logits,
            fp32_logits=self._settings.kl_fp32_logits or given.fp32_logits,
            weight_grad=main_grad,
            num_scored=request.num_scored,
            num_with_set=request.num_with_set,
            **self._keywords(request, scale=given.scale, is_split=True),
        )

    def _teachers_hidden(self, teacher: Operands, device: torch.device, *, sequence_parallel: bool) -> Tensor:
        """On `device`, and split along the sequence or whole, as asked."""
        hidden = teacher.hidden.to(device, non_blocking=True)
        group = self._chunks.tp
        if teacher.sequence_parallel and not sequence_parallel:
            return groups.all_gather(hidden, group)
        if sequence_parallel and not teacher.sequence_parallel:
            return hidden.chunk(groups.size(group))[groups.rank(group)]
        return hidden


def _main_grad(weight: Tensor) -> Tensor | None:
    """DDP's buffer, if the op can add the weight's gradient straight to it."""
    main_grad = getattr(weight, "main_grad", None)
    usable = main_grad is not None and main_grad.dtype == torch.float32 and weight.requires_grad
    is_hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks  # they must see the gradient
    return main_grad if usable and not is_hooked else None


def _at_scale(operands: Operands, scale: float) -> Operands:
    """The same logits with another scale, because the op has one temperature for both models."""
    ratio = operands.scale / scale
    if math.isclose(ratio, 1):
        return operands
    softcap = None if operands.softcap is None else operands.softcap * ratio
    return dataclasses.replace(operands, hidden=operands.hidden * ratio, scale=scale, softcap=softcap)
