"""Undo the divisions of Megatron's schedule and DDP, so that a globally normalised loss arrives as it is."""

import dataclasses

from torch import Tensor

from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups


@dataclasses.dataclass(frozen=True)
class LossScale:
    """What Megatron does to a micro-batch's loss on its way into the reduced gradient:

    loss_func returns       calculate_per_token_loss    the gradient is scaled by
    (sum, tokens, report)   off                         1 / (max(tokens, 1) * micro-batches * DP * CP)
    (sum, tokens, report)   on                          1 / all ranks' tokens
    (loss, report)          off                         1 / (micro-batches * DP)
    (loss, report)          on                          CP / micro-batches
    """

    chunks: Chunks
    num_microbatches: int
    total_tokens: int

    def factor(self, num_tokens: Tensor | None) -> Tensor | float:
        """The inverse of that, given the token count that `loss_func` returns, if any."""
        replicas = groups.size(self.chunks.dp_cp)
        cp_size = groups.size(self.chunks.cp)
        if self.chunks.config.calculate_per_token_loss:
            return self.num_microbatches / cp_size if num_tokens is None else max(self.total_tokens, 1)
        if num_tokens is None:
            return self.num_microbatches * replicas / cp_size
        return num_tokens.clamp(min=1).float() * (self.num_microbatches * replicas)
