"""What goes into a head: the model's output, and what the caller wants to know of it."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operands:
    """Logits that haven't been computed: scale * cap(hidden @ weight.T), where cap(x) = softcap * tanh(x / softcap)."""

    hidden: Tensor  # [s, b, h], or [s/tp, b, h] with sequence parallelism
    weight: Tensor  # [V/tp, h]
    weight_parts: tuple[Tensor, ...] = ()  # the model's own tensors, where `weight` is a copy of them side by side
    scale: float = 1.0
    softcap: float | None = None
    sequence_parallel: bool = False
    fp32_logits: bool = False  # whether the GEMM's fp32 result is kept, and not rounded to the weight's dtype
    own_logits: Callable[[], Tensor] | None = None  # has the model compute them after all, with their gradient

    def product(self, whole_hidden: Tensor) -> Tensor:
        """The logits [s, b, V/tp] in fp32, from the whole sequence's hidden states. It makes no collective."""
        logits = torch.nn.functional.linear(whole_hidden.to(self.weight.dtype), self.weight).float()
        if self.softcap is None:
            return logits.mul_(self.scale)
        capped = logits.div_(self.softcap).tanh_()
        if capped.requires_grad:  # tanh needs its result for backward
            capped = capped.clone()
        return capped.mul_(self.softcap * self.scale)


# What reaches a head: its operands where it is fused, and otherwise the logits [s, b, V/tp].
HeadInput = Operands | Tensor


def unrounded(given: HeadInput) -> HeadInput:
    """For logprobs that are compared with those of a dense divergence, whose fused head doesn't round its logits."""
    return dataclasses.replace(given, fp32_logits=True) if isinstance(given, Operands) else given


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `score_logits` that differ from call to call.

    Tensors are [b, s], as Megatron's labels are, or [b, s, K]. The b * s + 1 `keep_offsets` go row by row.
    """

    labels: Tensor
    temperature: float | Tensor
    mask: Tensor | None = None
    entropy: bool = False
    estimator: str = "k3"  # it has no effect without `ref_logprobs`, `ref_top_ids` or a `teacher`
    jsd_beta: float = 0.5
    rest: str = "tail"
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    teacher: HeadInput | None = None  # what reached the reference's head, for a dense divergence
    ref_top_ids: Tensor | None = None
    ref_top_logprobs: Tensor | None = None
    ids: Tensor | None = None
    top_k: int | None = None
    keep_ids: Tensor | None = None
    keep_offsets: Tensor | None = None
    num_scored: int | None = None  # with these counts, the fused head needs no host sync
    num_with_set: int | None = None
