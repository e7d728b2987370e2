"""What goes into a head: the model's output, and what the caller wants to know of it."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class HeadInput:
    """Hidden states [s, b, h] with the head's weight [V/tp, h], or else the logits' shard [s, b, V/tp]."""

    values: Tensor
    weight: Tensor | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `score_logits` that differ from call to call. Tensors are [b, s], as Megatron's labels are."""

    labels: Tensor
    temperature: float | Tensor
    mask: Tensor | None = None
    entropy: bool = False
    estimator: str = "k3"  # it has no effect without `ref_logprobs` or a `teacher`
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    teacher: HeadInput | None = None  # what reached the reference's head, for a dense divergence
