"""Per-token estimators of KL(policy || reference) from the logprobs of sampled tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

MAX_EXPONENT = 20.0
LOW_VAR_CAP = 10.0
FULL = "full"

_ALIASES = {"kl": "k1", "mse": "k2", "mse_kl": "k2"}
_BASES = ("k1", "k2", "k3", "low_var_kl", "abs")


def canonical_estimator(name: str, *, allow_full: bool = False) -> str:
    """Resolve letter case and aliases: "MSE+" gives "k2+"."""
    lowered = name.lower() if isinstance(name, str) else ""
    if lowered == FULL and allow_full:
        return FULL
    base = lowered.removesuffix("+")
    if base not in _BASES and base not in _ALIASES:
        exact = "; or full" if allow_full else " (full needs logits: see score_logits)"
        raise ValueError(
            f"unknown KL estimator {name!r}. Valid: {', '.join([*_BASES, *_ALIASES])}, each with an optional '+'{exact}"
        )
    return _ALIASES.get(base, base) + lowered[len(base) :]


def value_and_slope(
    estimator: str, logprobs: Tensor, ref_logprobs: Tensor, old_logprobs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A canonical estimator's value, and the derivative by `logprobs` that it prescribes. See `kl_estimate`."""
    d = logprobs - ref_logprobs
    base = estimator.removesuffix("+")
    exponent = None
    if base == "k1":
        value, slope = d, torch.ones_like(d)
    elif base == "k2":
        value, slope = 0.5 * d * d, d
    elif base == "abs":
        value, slope = d.abs(), d.sign()
    else:
        exponent = (-d).clamp(max=MAX_EXPONENT)
        value, slope = _k3(exponent), -torch.expm1(exponent)
        if base == "low_var_kl":
            capped = value > LOW_VAR_CAP
            value = value.masked_fill(capped, LOW_VAR_CAP)
            slope, exponent = slope.masked_fill(capped, 0), exponent.masked_fill(capped, 0)

    plus = estimator.endswith("+")
    if old_logprobs is None:
        return value, d if plus else slope
    log_ratio = (logprobs - old_logprobs).clamp(max=MAX_EXPONENT)
    # Giving way in the ratio, not in the exponent, keeps k3's sign and the direction of its gradient.
    bounded = (log_ratio if exponent is None else torch.minimum(log_ratio, MAX_EXPONENT - exponent)).exp()
    return bounded * value, log_ratio.exp() * d if plus else bounded * slope


def _k3(u: Tensor) -> Tensor:
    """e^u - 1 - u. Near 0 even expm1(u) - u cancels, so the Taylor series takes over."""
    series = 0.5 * u * u * (1 + u / 3 * (1 + u / 4 * (1 + u / 5 * (1 + u / 6 * (1 + u / 7 * (1 + u / 8))))))
    return torch.where(u.abs() < 0.1, series, torch.expm1(u) - u)


class _Estimate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, ref: Tensor, old: Tensor | None, live: Tensor, estimator: str) -> Tensor:
        value, slope = value_and_slope(estimator, logprobs, ref, old)
        ctx.save_for_backward(slope, live)
        return torch.where(live, value, 0)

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
        estimator: A name from the table, in any letter case.
        mask: Where it is 0, value and gradient are exactly 0, whatever the inputs hold.
        old_logprobs: The logprobs of the policy that sampled the tokens. Value and gradient are multiplied by
            the detached ratio e^min(logprobs - old_logprobs, 20). The ratio times e^u is bounded by e^20.

    Returns:
        The estimates, in fp32 (fp64 for fp64 input).
    """
    estimator = canonical_estimator(estimator)
    inputs = {"logprobs": logprobs, "ref_logprobs": ref_logprobs, "old_logprobs": old_logprobs}
    for name, tensor in inputs.items():
        check_like(name, tensor, "logprobs", logprobs)
    check_like("mask", mask, "logprobs", logprobs, floating=False)
    double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in inputs.values())
    dtype = torch.float64 if double else torch.float32
    live = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask != 0
    old = None if old_logprobs is None else old_logprobs.detach().to(dtype)
    return _Estimate.apply(logprobs.to(dtype), ref_logprobs.detach().to(dtype), old, live, estimator)
