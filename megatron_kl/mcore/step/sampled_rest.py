"""Find a top-k reference whose sampled rest would be biased, from how it lists each label. No host sync is needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl._limits import MAX_DISAGREEMENT
from megatron_kl.ops.kernels.gathered_contract import gathered_of
from megatron_kl.ops.request import Request

_APPENDED = (
    "ref_top_ids lists every label, and has one id more wherever the label is the least likely. So the engine has "
    "appended the sampled token to its top k, as vLLM does, and kl_rest sampled would be biased. Pass only the top k."
)
_DISAGREE = (
    "ref_logprobs differs from ref_top_logprobs at a label that is among ref_top_ids. Both must be one teacher's, at "
    "one temperature, and shifted as the labels are."
)


class _Listing(NamedTuple):
    """Each is [T]. The logprobs are infinite where there is none."""

    num_ids: Tensor  # without repeats
    of_label: Tensor
    least: Tensor


def faults_of_top_k(requests: Sequence[Request], *, ref_logprobs: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """Return each error, and one boolean that says whether it applies.

    The `requests` are arranged. `ref_logprobs` and `mask` are flat, and hold all of their tokens.
    """
    listing = _Listing(*map(torch.cat, zip(*map(_listing, requests), strict=True)))
    is_listed = listing.of_label > -math.inf
    disagrees = mask & is_listed & ((listing.of_label - ref_logprobs).abs() > MAX_DISAGREEMENT)

    fewer = (listing.num_ids * mask).max() - listing.num_ids
    is_appended = (fewer == 0) & (listing.of_label == listing.least)
    is_shorter = mask & (fewer == 1)
    all_fit = (~mask | (is_listed & (is_appended | is_shorter))).all()
    return {_DISAGREE: disagrees.any(), _APPENDED: all_fit & is_shorter.any()}


def _listing(request: Request) -> _Listing:
    assert request.ref_top_logprobs is not None
    ids = gathered_of(request).picks[:, : request.top_width()]
    logprobs = request.ref_top_logprobs.detach().reshape(ids.shape).float()
    is_given = ids >= 0
    is_label = is_given & (ids == request.labels.reshape(-1, 1))
    return _Listing(
        num_ids=is_given.sum(1),
        of_label=torch.where(is_label, logprobs, -math.inf).amax(1),
        least=torch.where(is_given, logprobs, math.inf).amin(1),
    )
