"""What multiplies each token's KL: its domain's coefficient, and its `kl_weights`."""

import torch
from torch import Tensor

from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.microbatch import MicroBatch


def coefficients(state: KLState) -> tuple[float, Tensor | None]:
    """Return the one coefficient and None, or with domains 1 and a table of theirs. Its last entry is 0, for id -1."""
    if not state.domains:
        return state.controller.value, None
    return 1.0, torch.tensor([*state.coefs(), 0.0], device="cpu").to(state.chunks.device, non_blocking=True)


def weighted(values: Tensor, micro: MicroBatch, *, by_domain: Tensor | None) -> Tensor:
    """Return `values` [b, s] times each token's `kl_weights`, and times its entry in the table `by_domain`."""
    if micro.request.kl_weights is not None:
        values = values * micro.request.kl_weights
    if by_domain is not None and micro.domain_ids is not None:
        values = values * by_domain[micro.domain_ids]
    return values
