"""The reverse KL from a top-k reference, whose other tokens are estimated from the sampled one.

With d = log p - log q, the KL is the sum of p d - p + q over the vocabulary, because p and q both sum to 1. The kernels
sum that over the reference's ids S. A label y outside S, which the sampler m drew, adds its own term over m_y:

    sum_S (p d - p + q)  +  [y not in S] (p_y / m_y) (d_y - 1 + e^-d_y)

The last part is k3+, with its ratio to the sampler. If S doesn't depend on y, the expected value and gradient are the
KL's. Without -p + q they would be too, but with it no term is negative, and there is no noise where p = q.
"""

import math

import torch
from torch import Tensor

from megatron_kl._limits import MISSING_LOGPROB
from megatron_kl.ops import records
from megatron_kl.ops.estimators import kl_estimate
from megatron_kl.ops.kernels.gathered_contract import gathered_of
from megatron_kl.ops.kernels.per_token import require
from megatron_kl.ops.request import Request


def sampled_tail(request: Request, logprobs: Tensor) -> Tensor:
    """Return the label's term [T], for a flat and arranged request. Gradient flows to the labels' `logprobs` [T]."""
    assert request.ref_logprobs is not None and request.old_logprobs is not None
    in_tail = labels_in_tail(request=request)
    old_logprobs = request.old_logprobs.float()
    return kl_estimate(logprobs, request.ref_logprobs.float(), "k3+", mask=in_tail, old_logprobs=old_logprobs)


@records.operator(fake=lambda request: torch.empty_like(request.labels, dtype=torch.bool))
def labels_in_tail(*, request: Request) -> Tensor:
    """Mark the scored labels that aren't among the reference's ids. Only those need their two logprobs."""
    in_tail = gathered_of(request).picks[:, request.top_width()] >= 0  # otherwise it was blanked as a repeat
    for name in ("ref_logprobs", "old_logprobs"):
        values = getattr(request, name).float()
        is_given = (values > MISSING_LOGPROB) & (values < math.inf)
        require(is_given | ~in_tail, values=values, message=f"{name} is missing at a label outside ref_top_ids")
    return in_tail
