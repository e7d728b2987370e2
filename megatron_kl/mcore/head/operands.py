"""What reaches a head from the model: the operands of its GEMM, or else its logits."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operands:
    """Operands stand for the logits scale * cap(hidden @ weight.T), where cap(x) = softcap * tanh(x / softcap)."""

    hidden: Tensor  # [s, b, h], or [s/tp, b, h] with sequence parallelism
    weight: Tensor  # [V/tp, h]
    weight_parts: tuple[Tensor, ...] = ()  # the model's own tensors, where `weight` is a copy of them side by side
    scale: float = 1.0
    softcap: float | None = None
    sequence_parallel: bool = False
    fp32_logits: bool = False  # whether the GEMM's fp32 result is kept, and not rounded to the weight's dtype
    recompute: bool = False  # whether backward computes the logits again, whatever `kl_recompute_logits` says
    own_logits: Callable[[], Tensor] | None = None  # has the model compute them after all, with their gradient

    def product(self, whole_hidden: Tensor) -> Tensor:
        """Return the logits [s, b, V/tp] in fp32, from the whole sequence's hidden states. It makes no collective."""
        logits = torch.nn.functional.linear(whole_hidden.to(self.weight.dtype), self.weight).float()
        if self.softcap is None:
            return logits.mul_(self.scale)
        capped = logits.div_(self.softcap).tanh_()
        if capped.requires_grad:  # tanh needs its result for backward
            capped = capped.clone()
        return capped.mul_(self.softcap * self.scale)


# What reaches a head: its operands where it is fused, and otherwise the logits [s, b, V/tp].
HeadInput = Operands | Tensor


def unrounded(head_input: HeadInput) -> HeadInput:
    """Use this for logprobs that are compared with a dense divergence's, whose fused head doesn't round its logits."""
    return dataclasses.replace(head_input, fp32_logits=True) if isinstance(head_input, Operands) else head_input


def activations(head_input: HeadInput) -> Tensor:
    return head_input.hidden if isinstance(head_input, Operands) else head_input


def with_activations(head_input: HeadInput, values: Tensor) -> HeadInput:
    return dataclasses.replace(head_input, hidden=values) if isinstance(head_input, Operands) else values
