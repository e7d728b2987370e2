"""Take a loss inside the head, where a loop has declared it in advance, and hold the loop to its word."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.distributed import groups
from megatron_kl.ops.fused_loss import score_with_loss
from megatron_kl.ops.hidden import Hidden
from megatron_kl.ops.request import Request, Scores

_TOLERANCE = 1e-4  # of the largest gradient of a score
_DIFFERS = (
    "the gradient of loss_func's result isn't that of the loss which was declared, by plain_loss or by declare_loss. "
    "Mend the declaration, or leave it out."
)


class DeclaredLoss(NamedTuple):
    """The backward pass will be that of grad_scale * sum(per_token(scores, *args)), as `loss_from_hidden` sums it."""

    per_token: Callable[..., Tensor]
    args: Sequence[Any]
    grad_scale: Tensor


def score_with_declared_loss(
    source: Hidden, request: Request, declared: DeclaredLoss, *, vocab_size: int, tp_group: groups.Group
) -> Scores:
    """Return scores with a gradient, as `score` does, though the head's backward GEMMs have already run.

    The backward pass asserts that the scores get the declared gradient, and then hands on what the head has found.
    """
    loss, scores = score_with_loss(
        source,
        request,
        declared.per_token,
        declared.args,
        vocab_size=vocab_size,
        tp_group=tp_group,
        grad_scale=declared.grad_scale,
    )
    values = {name: value for name in ("logprobs", "entropy", "kl") if (value := getattr(scores, name)) is not None}
    leaves = {name: value.detach().requires_grad_() for name, value in values.items()}
    losses = declared.per_token(dataclasses.replace(scores, **leaves), *declared.args)
    expected = torch.autograd.grad(
        losses, list(leaves.values()), declared.grad_scale.expand_as(losses), materialize_grads=True
    )
    tied = _AsDeclared.apply(loss, list(values.values()), torch.stack(expected), scores.mask, declared.grad_scale)
    return dataclasses.replace(scores, **dict(zip(values, tied, strict=True)))


class _AsDeclared(torch.autograd.Function):
    """This function ties the scores to the head's loss."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, values: list[Tensor], expected: Tensor, mask: Tensor, grad_scale: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(expected, mask, grad_scale)
        return tuple(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        expected, mask, grad_scale = ctx.saved_tensors
        gaps_and_sizes = torch.stack([torch.stack(grads) - expected, expected])
        gaps, sizes = torch.where(mask, gaps_and_sizes, 0).abs().amax((2, 3))
        # A declared gradient that isn't finite passes, so that the optimizer can skip its step.
        torch._assert_async((gaps <= _TOLERANCE * sizes).all() | ~sizes.isfinite().all(), _DIFFERS)
        return grad_scale, None, None, None, None
