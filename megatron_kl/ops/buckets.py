"""The divergences from a top-k reference, as a term for each bucket of tokens, in float64.

A bucket that isn't there has the logprob -inf on both sides.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops.softmax import weighted

FLOOR = -1e4  # of a logprob: its probability is 0, and no product with that is NaN
LOST_TAIL = 1e-8  # stands in for the tail of a reference whose logprobs, as they were rounded, leave none
ROUNDING = 1e-6  # of a sum of probabilities from fp32 logprobs


class Terms(NamedTuple):
    values: Tensor  # their sum is the divergence
    slopes: Tensor  # by the policy's logprob of the bucket


def reverse_kl(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Terms:
    probabilities = logprobs.exp()
    values = weighted(probabilities, logprobs - ref_logprobs)
    return Terms(values=values, slopes=values + probabilities)


def centered(terms: Terms, logprobs: Tensor, ref_logprobs: Tensor) -> Terms:
    """Add q - p to the reverse KL's terms, for a sampled rest. ops/gathered/sampled_tail.py says why."""
    probabilities = logprobs.exp()
    return Terms(values=terms.values + (ref_logprobs.exp() - probabilities), slopes=terms.values)


def forward_kl(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Terms:
    ref_probabilities = ref_logprobs.exp()
    return Terms(values=weighted(ref_probabilities, ref_logprobs - logprobs), slopes=-ref_probabilities)


def jsd(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Terms:
    logprobs = logprobs.clamp(min=FLOOR)
    ref_logprobs = ref_logprobs.clamp(min=FLOOR)
    mixture = torch.logaddexp(ref_logprobs + math.log(beta), logprobs + math.log1p(-beta))
    of_policy = (1 - beta) * logprobs.exp() * (logprobs - mixture)
    return Terms(values=of_policy + beta * ref_logprobs.exp() * (ref_logprobs - mixture), slopes=of_policy)


def reference_tail(ref_total: Tensor, *, policy_tail: Tensor, has_all: Tensor) -> Tensor:
    """Return log(1 - sum q) from log sum q. `has_all` marks the tokens whose top k are the whole vocabulary."""
    tail = -torch.expm1(ref_total)
    # Against a policy with no tail, mere rounding would make the forward KL infinite.
    is_empty = has_all | ((policy_tail == -math.inf) & (tail < ROUNDING))
    return torch.where(tail > 0, tail, LOST_TAIL).log().masked_fill(is_empty, -math.inf)
