"""Per-token estimators of KL(policy || reference) from the logprobs of sampled tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.ops.divergences import MAX_EXPONENT, Estimate, Sampled, divergence_of


def estimate(estimator: str, *, logprobs: Tensor, ref_logprobs: Tensor, old_logprobs: Tensor | None) -> Estimate:
    """Return a sampled estimator's value, and the derivative by `logprobs` that it prescribes. See `kl_estimate`."""
    divergence = divergence_of(estimator)
    if not isinstance(divergence, Sampled):
        raise ValueError(f"the KL estimator {estimator!r} needs logits, not logprobs: see score_logits")
    d = logprobs - ref_logprobs
    plain = divergence.formula(d)
    plus = estimator.endswith("+")
    if old_logprobs is None:
        return Estimate(value=plain.value, slope=d if plus else plain.slope)
    log_ratio = (logprobs - old_logprobs).clamp(max=MAX_EXPONENT)
    ratio = log_ratio.exp()
    bounded = ratio
    if plain.exponent is not None:
        # Giving way in the ratio, not in the exponent, keeps k3's sign and the direction of its gradient.
        bounded = torch.minimum(log_ratio, MAX_EXPONENT - plain.exponent).exp()
    return Estimate(value=bounded * plain.value, slope=ratio * d if plus else bounded * plain.slope)


class _Estimate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, ref: Tensor, old: Tensor | None, live: Tensor, estimator: str) -> Tensor:
        result = estimate(estimator, logprobs=logprobs, ref_logprobs=ref, old_logprobs=old)
        ctx.save_for_backward(result.slope, live)
        return torch.where(live, result.value, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, live = ctx.saved_tensors
        return torch.where(live, grad * slope, 0), None, None, None, None


def check_like(name: str, tensor: Tensor | None, other_name: str, other: Tensor, *, floating: bool = True) -> None:
    """Raise unless `tensor` is None or has `other`'s shape and device: broadcasting would hide a shift."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.shape != other.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {other_name} has shape {tuple(other.shape)}")
    if tensor.device != other.device:
        raise ValueError(f"{name} is on device {tensor.device}, but {other_name} is on {other.device}")
    if floating and not tensor.is_floating_point():
        raise ValueError(f"{name} must have a floating-point dtype, got {tensor.dtype}")


def kl_estimate(
    logprobs: Tensor,
    ref_logprobs: Tensor,
    estimator: str = "k3",
    *,
    mask: Tensor | None = None,
    old_logprobs: Tensor | None = None,
) -> Tensor:
    """Estimate KL(policy || reference) at each sampled token.

    With d = logprobs - ref_logprobs and u = min(-d, 20):

        name            value           derivative by logprobs
        k1, kl          d               1
        k2, mse         d^2 / 2         d
        k3              e^u - 1 - u     1 - e^u, also past the bound
        low_var_kl      min(k3, 10)     k3's; 0 where capped
        abs             |d|             sign(d)
        any, with "+"   the same        d, whose expectation is the gradient of the per-token KL

    Args:
        logprobs: The policy's logprobs, of any shape. Gradient flows to these alone.
        ref_logprobs: The reference's, of the same shape.
        estimator: A name from the table or from `register_estimator`, in any letter case.
        mask: Where it is 0, value and gradient are exactly 0, whatever the inputs hold.
        old_logprobs: The logprobs of the policy that sampled the tokens. Value and gradient are multiplied by
            the detached ratio e^min(logprobs - old_logprobs, 20). The ratio times e^u is bounded by e^20.

    Returns:
        The estimates, in fp32 (fp64 for fp64 input).
    """
    inputs = {"logprobs": logprobs, "ref_logprobs": ref_logprobs, "old_logprobs": old_logprobs}
    for name, tensor in inputs.items():
        check_like(name, tensor, "logprobs", logprobs)
    check_like("mask", mask, "logprobs", logprobs, floating=False)
    double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in inputs.values())
    dtype = torch.float64 if double else torch.float32
    live = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask != 0
    old = None if old_logprobs is None else old_logprobs.detach().to(dtype)
    return _Estimate.apply(logprobs.to(dtype), ref_logprobs.detach().to(dtype), old, live, estimator)
