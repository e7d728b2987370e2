"""Turn what reached a head, and what reached the reference's, into a source of logits for the ops."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.head.operands import HeadInput, Operands
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops.hidden import Hidden
from megatron_kl.ops.logits import Logits
from megatron_kl.ops.request import Request
from megatron_kl.settings import KLSettings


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


def would_lose_gradient(operands: Operands, config: Any) -> bool:
    """Once an MTP head has added to main_grad by itself, DDP ignores what autograd brings for that weight."""
    shares_weight = config.mtp_num_layers and config.gradient_accumulation_fusion and torch.is_grad_enabled()
    return bool(shares_weight) and operands.weight.requires_grad and _main_grad(operands.weight) is None


def logits_source(logits: Tensor, teacher: HeadInput | None, *, tp_group: groups.Group, is_gathered: bool) -> Logits:
    """`logits` are [s, b, V/tp], or all V where the model has gathered them."""
    if teacher is None:
        return Logits(logits=logits.transpose(0, 1))
    if isinstance(teacher, Operands):
        ref_logits = teacher.product(_teachers_hidden(teacher, logits.device, tp_group, sequence_parallel=False))
    else:
        ref_logits = teacher.to(logits.device, non_blocking=True)
    if is_gathered and ref_logits.shape[-1] * groups.size(tp_group) == logits.shape[-1]:  # and the teacher hasn't
        ref_logits = groups.all_gather(ref_logits.movedim(-1, 0), tp_group).movedim(0, -1).contiguous()
    return Logits(logits=logits.transpose(0, 1), ref_logits=ref_logits.transpose(0, 1))


def hidden_source(
    operands: Operands, teacher: Operands | None, request: Request, *, chunks: Chunks, settings: KLSettings
) -> tuple[Hidden, Request]:
    """Return the source, and the request with the heads' scale and soft caps in it."""
    weight = operands.weight
    if teacher is not None:
        hidden = _teachers_hidden(teacher, weight.device, chunks.tp, sequence_parallel=operands.sequence_parallel)
        teacher = _at_scale(dataclasses.replace(teacher, hidden=hidden), operands.scale)
    main_grad = _main_grad(weight)
    if main_grad is not None and chunks.ddp_option("overlap_grad_reduce"):
        weight = _StandInGradient.apply(weight)
    source = Hidden(
        # A model may keep its residual stream in fp32, and a teacher's hidden states are kept on the host.
        hidden=operands.hidden.to(weight.device, weight.dtype, non_blocking=True),
        weight=weight,
        ref_hidden=None if teacher is None else teacher.hidden,
        ref_weight=None if teacher is None else teacher.weight,
        sequence_parallel=operands.sequence_parallel,
        recompute=settings.kl_recompute_logits or operands.recompute,
        fp32_logits=settings.kl_fp32_logits or operands.fp32_logits,
        weight_grad=main_grad,
        transposed=True,
    )
    return source, request._replace(
        temperature=request.temperature / operands.scale,
        temperatures=None if request.temperatures is None else request.temperatures / operands.scale,
        softcap=operands.softcap,
        ref_softcap=None if teacher is None else teacher.softcap,
    )


def _teachers_hidden(
    teacher: Operands, device: torch.device, group: groups.Group, *, sequence_parallel: bool
) -> Tensor:
    """Return them on `device`, and split along the sequence or whole, as asked."""
    hidden = teacher.hidden.to(device, non_blocking=True)
    if teacher.sequence_parallel and not sequence_parallel:
        return groups.all_gather(hidden, group)
    if sequence_parallel and not teacher.sequence_parallel:
        return hidden.chunk(groups.size(group))[groups.rank(group)]
    return hidden


def _main_grad(weight: Tensor) -> Tensor | None:
    """Return DDP's buffer, if the op can add the weight's gradient straight to it."""
    main_grad = getattr(weight, "main_grad", None)
    usable = main_grad is not None and main_grad.dtype == torch.float32 and weight.requires_grad
    is_hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks  # they must see the gradient
    return main_grad if usable and not is_hooked else None


def _at_scale(operands: Operands, scale: float) -> Operands:
    """Return the same logits with another scale, because the op has one temperature for both models."""
    ratio = operands.scale / scale
    if math.isclose(ratio, 1):
        return operands
    softcap = None if operands.softcap is None else operands.softcap * ratio
    return dataclasses.replace(operands, hidden=operands.hidden * ratio, scale=scale, softcap=softcap)
