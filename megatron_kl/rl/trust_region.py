"""Masks that leave out of the policy loss the tokens, or the sequences, that have moved too far from the old policy."""

import math

import torch
from torch import Tensor

from megatron_kl._support import check_choice, check_number
from megatron_kl.ops.divergences import MAX_EXPONENT
from megatron_kl.ops.estimators import check_like, kl_estimate
from megatron_kl.rl.policy_loss import check_broadcasts
from megatron_kl.rl.sequences import Sequences

_LEAST_COMPLEMENT = 1e-8  # stands in for 1 - p where a logprob was rounded to 0
_LARGEST = math.exp(MAX_EXPONENT)


def token_kl_mask(
    logprobs: Tensor, old_logprobs: Tensor, limit: float, *, estimator: str = "k3", advantages: Tensor | None = None
) -> Tensor:
    """Return which tokens to keep: those whose estimate D of KL(old policy || policy) isn't above `limit`.

    With p and m the policy's and the old policy's probabilities of the token, and r = log(p / m):

        k3        e^r - 1 - r
        k2        r^2 / 2
        k1        -r
        binary    m log(m / p) + (1 - m) log((1 - m) / (1 - p)), the KL between "this token" and "any other"

    Args:
        logprobs: The policy's logprobs, of any shape. A token with NaN is kept, so that the loss shows it.
        old_logprobs: Those of the policy that sampled the tokens, of the same shape.
        limit: The largest D that is kept.
        estimator: "binary", or any name that `kl_estimate` takes.
        advantages: With these, a token is dropped only if p has moved the way that its advantage pushes it. They have
            the shape of `logprobs`, or sizes of 1 in it.

    Returns:
        Booleans of the shape of `logprobs`. No gradient flows through them.
    """
    is_far = _divergence(logprobs, old_logprobs, estimator=estimator) > check_number("limit", limit)
    if advantages is None:
        return ~is_far
    check_broadcasts("advantages", advantages, logprobs)
    is_pushed_further = advantages.sign() * (logprobs - old_logprobs) > 0
    return ~(is_far & is_pushed_further)


def sequence_kl_mask(
    logprobs: Tensor,
    old_logprobs: Tensor,
    limit: float,
    *,
    mask: Tensor,
    sequences: Sequences | None,
    estimator: str = "k3",
    reduction: str = "mean",
) -> Tensor:
    """Return which tokens to keep: the scored ones of each sequence whose reduced D isn't above `limit`.

    D and the arguments that aren't listed here are `token_kl_mask`'s. Under context parallelism this is one all-reduce.

    Args:
        logprobs: The policy's logprobs [b, s], as this rank holds them.
        mask: The scored tokens [b, s]. The others may hold anything.
        sequences: `kl.current.sequences`. None says that each row is one whole sequence, neither packed nor split.
        reduction: "mean", "sum" or "max", over a sequence's scored tokens.

    Returns:
        Booleans [b, s]. No gradient flows through them.
    """
    limit = check_number("limit", limit)
    check_choice("reduction", reduction, ("mean", "sum", "max"))
    divergence = _divergence(logprobs, old_logprobs, estimator=estimator)
    if logprobs.dim() != 2:
        raise ValueError(f"logprobs must be [b, s], got shape {tuple(logprobs.shape)}")
    check_like("mask", mask, "logprobs", logprobs, floating=False)
    sequences = Sequences(logprobs) if sequences is None else sequences
    live = mask != 0

    # Each reduction becomes one sum and its bound. A pack is summed as a whole, so no term may be infinite.
    terms = divergence.double().nan_to_num().clamp(-_LARGEST, _LARGEST)
    if reduction == "mean":
        terms = terms - limit
    elif reduction == "max":
        terms = (terms > limit).double()
    bound = limit if reduction == "sum" else 0
    is_far = sequences.sum(torch.where(live, terms, 0)) > bound
    return live & ~sequences.spread(is_far)


def _divergence(logprobs: Tensor, old_logprobs: Tensor, *, estimator: str) -> Tensor:
    check_like("logprobs", logprobs, "logprobs", logprobs)
    check_like("old_logprobs", old_logprobs, "logprobs", logprobs)
    if estimator == "binary":
        return _binary_kl(logprobs.detach().double(), old_logprobs.detach().double())
    # The old policy drew the tokens, so it takes the first place.
    return kl_estimate(old_logprobs.detach(), logprobs, estimator)


def _binary_kl(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    others = (-logprobs.expm1()).clamp(min=_LEAST_COMPLEMENT)
    old_others = (-old_logprobs.expm1()).clamp(min=_LEAST_COMPLEMENT)
    return old_logprobs.exp() * (old_logprobs - logprobs) + old_others * (old_others / others).log()
