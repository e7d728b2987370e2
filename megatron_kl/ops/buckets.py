"""Divergences from a top-k reference: plain autograd on a few buckets of tokens, [T, K] in float64.

A bucket that isn't there has the logprob -inf on both sides. Gradient flows to the policy's logprobs alone.
"""

import math

import torch
from torch import Tensor

_FLOOR = -1e4  # of a logprob: its probability is 0, and no product with that is NaN
LOST_TAIL = 1e-8  # stands in for the tail of a reference whose logprobs, as they were rounded, leave none
_ROUNDING = 1e-6  # of a sum of probabilities from fp32 logprobs


def log_sum(logprobs: Tensor) -> Tensor:
    """logsumexp over the last dimension, which is kept. A row of -inf gives -inf, and no gradient."""
    largest = logprobs.detach().amax(-1, keepdim=True)
    empty = largest == -math.inf
    shift = largest.masked_fill(empty, 0)
    total = (logprobs - shift).exp().sum(-1, keepdim=True)
    return (total.masked_fill(empty, 1).log() + shift).masked_fill(empty, -math.inf)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """sum e^first (first - second), where no probability means no contribution."""
    return (first.exp() * torch.where(first == -math.inf, 0, first - second)).sum(-1)


def reverse_kl(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Tensor:
    return _kl(logprobs, ref_logprobs)


def forward_kl(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Tensor:
    return _kl(ref_logprobs, logprobs)


def jsd(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Tensor:
    logprobs = logprobs.clamp(min=_FLOOR)
    ref_logprobs = ref_logprobs.clamp(min=_FLOOR)
    mixture = torch.logaddexp(ref_logprobs + math.log(beta), logprobs + math.log1p(-beta))
    return beta * _kl(ref_logprobs, mixture) + (1 - beta) * _kl(logprobs, mixture)


def entropy(logprobs: Tensor, *, within_last: Tensor) -> Tensor:
    """Of buckets that are single tokens, except for the last, whose tokens have the entropy `within_last` [T]."""
    logprobs = logprobs.clamp(min=_FLOOR)
    probabilities = logprobs.exp()
    return probabilities[:, -1] * within_last - (probabilities * logprobs).sum(-1)


def renormalized(logprobs: Tensor) -> Tensor:
    total = log_sum(logprobs)
    return logprobs - total.masked_fill(total == -math.inf, 0)


def reference_tail(ref_logprobs: Tensor, *, policy_tail: Tensor, has_all: Tensor) -> Tensor:
    """log(1 - sum q), [T, 1]. `has_all` marks the rows whose top k are the whole vocabulary."""
    tail = -torch.expm1(log_sum(ref_logprobs))
    # Against a policy with no tail, mere rounding would make the forward KL infinite.
    is_empty = has_all | ((policy_tail == -math.inf) & (tail < _ROUNDING))
    return torch.where(tail > 0, tail, LOST_TAIL).log().masked_fill(is_empty, -math.inf)
