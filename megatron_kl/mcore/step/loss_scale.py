"""Undo the divisions of Megatron's schedule and DDP, so that a globally normalised loss arrives as it is."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks


@dataclasses.dataclass(frozen=True)
class LossScale:
    """Megatron does this to a micro-batch's loss on its way into the reduced gradient:

    loss_func returns       calculate_per_token_loss    the gradient is scaled by
    (sum, tokens, report)   off                         1 / (max(tokens, 1) * micro-batches * DP * CP)
    (sum, tokens, report)   on                          1 / all ranks' tokens
    (loss, report)          off                         1 / (micro-batches * DP)
    (loss, report)          on                          CP / micro-batches
    """

    chunks: Chunks
    num_microbatches: int
    total_tokens: int

    def factor(self, num_tokens: Tensor | int | None) -> Tensor | float:
        """Return the inverse of that, given the token count that `loss_func` returns, if any."""
        replicas = groups.size(self.chunks.data_parallel)
        cp_size = groups.size(self.chunks.cp)
        if self.chunks.config.calculate_per_token_loss:
            return self.num_microbatches / cp_size if num_tokens is None else max(self.total_tokens, 1)
        if num_tokens is None:
            return self.num_microbatches * replicas / cp_size
        divisor = num_tokens.clamp(min=1) if isinstance(num_tokens, Tensor) else max(num_tokens, 1)
        return divisor * float(self.num_microbatches * replicas)

    def final_gradient(self) -> Tensor:
        """Return the gradient that a globally normalised loss gets, once it is returned with its count of tokens."""
        config = self.chunks.config
        unit = max(self.total_tokens, 1) if config.calculate_per_token_loss else groups.size(self.chunks.data_parallel)
        gradient = torch.full((), unit, dtype=torch.float32, device=self.chunks.device)
        return gradient if config.grad_scale_func is None else config.grad_scale_func(gradient).reshape(())

    def needs_token_count(self) -> bool:
        """Say whether `(loss, report)` would leave an auxiliary loss's gradient too large, by the number of tokens.

        With calculate_per_token_loss, routers and MTP heads sum over their tokens and count on a later division.
        """
        config = self.chunks.config
        if not config.calculate_per_token_loss:
            return False
        coefficients = config.moe_aux_loss_coeff
        balances = any(coefficients) if isinstance(coefficients, list) else bool(coefficients)
        return bool(config.mtp_num_layers or (config.num_moe_experts and (balances or config.moe_z_loss_coeff)))

    def as_sum(self, loss: Tensor) -> Tensor:
        """Return what gives, in `(sum, tokens, report)`, the gradient that `loss` gives in `(loss, report)`."""
        if self.chunks.config.finalize_model_grads_func is None:
            raise ValueError(
                "with calculate_per_token_loss, the model's auxiliary loss has to be divided by the number of tokens. "
                "Set the config's finalize_model_grads_func, or return (sum, num_tokens, report) from loss_func."
            )
        return loss * (self.factor(1) / self.factor(None))
