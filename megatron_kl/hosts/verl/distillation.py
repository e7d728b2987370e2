"""Compute verl's top-k distillation loss and its metrics from the student's logprobs at the teacher's ids."""

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor

from megatron_kl.hosts.common.patch_points import PatchPoint

LOSS_MODE = "forward_kl_topk"
ANOTHER_LOSS = f"a top-k loss other than verl's {LOSS_MODE}"
_LOSSES = "verl.trainer.distillation.losses"
_MEGATRON_LOSSES = "verl.trainer.distillation.megatron.losses"


def stock_loss_config(loss_function: Any) -> Any:
    """Return the config of verl's own top-k loss, or None for any other loss, which may read the logits."""
    loss_function = inspect.unwrap(loss_function)
    losses = importlib.import_module(_LOSSES)
    megatron_losses = importlib.import_module(_MEGATRON_LOSSES)
    if not isinstance(loss_function, functools.partial) or loss_function.func is not losses.distillation_ppo_loss:
        return None
    steps = (losses.distillation_ppo_loss, losses.compute_topk_loss, megatron_losses.compute_forward_kl_topk)
    is_replaced = any(getattr(step, "__module__", None) not in (_LOSSES, _MEGATRON_LOSSES) for step in steps)
    config = loss_function.keywords["distillation_config"].distillation_loss
    return config if config.loss_mode == LOSS_MODE and not is_replaced else None


def top_k_outputs(
    logprobs: Tensor, *, student_ids: Tensor, teacher_ids: Tensor, teacher_logprobs: Tensor, floor: float | None
) -> dict[str, Tensor]:
    """Return what verl's Megatron loss returns for each token, under its names.

    With the student's p and the teacher's q at the teacher's ids, both raised to at least e^floor:

        distillation_losses       sum of q * (log q - log p)
        student_mass              sum of p
        teacher_mass              sum of q
        overlap_count             how many of the teacher's ids are among the student's
        overlap_token_advantage   mean of -q * (log q - log p) over those, or 0 if there is none

    Args:
        logprobs: log p, [..., K]. Gradient flows from the losses to those that are above the floor.
        student_ids: The student's own top K, [..., K].
        teacher_ids: [..., K]. As in verl, a -1 counts in the teacher's mass and nowhere else.
        teacher_logprobs: log q, [..., K].
        floor: verl's `log_prob_min_clamp`.
    """
    if floor is not None:
        logprobs = torch.where(logprobs <= floor, floor, logprobs)
        teacher_logprobs = teacher_logprobs.clamp(min=floor)
    teacher_logprobs = teacher_logprobs.detach().float()
    teacher_probs = teacher_logprobs.exp()
    is_token = teacher_ids >= 0
    has_weight = is_token & (teacher_probs != 0)
    terms = teacher_probs * torch.where(has_weight, teacher_logprobs - logprobs, 0)
    is_shared = _is_among(teacher_ids, student_ids) & is_token
    count = is_shared.sum(-1)
    return {
        "distillation_losses": terms.sum(-1),
        "student_mass": (logprobs.detach().exp() * is_token).sum(-1),
        "teacher_mass": teacher_probs.sum(-1),
        "overlap_count": count,
        "overlap_token_advantage": -(terms.detach() * is_shared).sum(-1) / count.clamp(min=1),
    }


def _is_among(ids: Tensor, others: Tensor) -> Tensor:
    """Return which `ids` are among their row's `others`, without a [..., K, K] comparison."""
    ordered = others.sort(-1).values.contiguous()
    places = torch.searchsorted(ordered, ids.to(ordered.dtype).contiguous())
    return ordered.gather(-1, places.clamp(max=ordered.shape[-1] - 1)) == ids


PATCH_POINTS = [
    PatchPoint(_LOSSES, "distillation_ppo_loss", parameters=("distillation_config", "student_logits")),
    PatchPoint(_LOSSES, "compute_topk_loss", parameters=("student_logits",)),
    PatchPoint(
        _MEGATRON_LOSSES,
        "compute_forward_kl_topk",
        parameters=("student_logits", "teacher_topk_log_probs", "teacher_topk_ids"),
    ),
]
