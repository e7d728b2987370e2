"""Contenders for `bench`, in plain torch. Put your own kernel in their place.

megatron-kl bench --only examples/contender.py:logprobs --only examples/contender.py:logprobs_with_a_bug
megatron-kl bench --only examples/contender.py:reverse_kl --op hidden --hidden 576 --vocab 49152 --estimator full
"""

import torch
from torch import Tensor


def logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    """Map logits [T, V] and labels [T] to logprobs [T]. `bench` adds the sampled KL."""
    return -torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")


def logprobs_with_a_bug(logits: Tensor, labels: Tensor) -> Tensor:
    """The values are right, but the softmax's part of the gradient is 3% too small. `bench` marks it as wrong."""
    normalizer = logits.float().logsumexp(1)
    return logits.gather(1, labels[:, None]).squeeze(1) - normalizer.lerp(normalizer.detach(), 0.03)


def reverse_kl(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ref_hidden: Tensor, ref_weight: Tensor
) -> dict[str, Tensor]:
    """Map hidden states [T, H] and a head [V, H] of both models to the logprobs and KL(p || q), each [T]."""
    log_p = (hidden @ weight.T).float().log_softmax(1)
    log_q = (ref_hidden @ ref_weight.T).float().log_softmax(1)
    return {"logprobs": log_p.gather(1, labels[:, None]).squeeze(1), "kl": (log_p.exp() * (log_p - log_q)).sum(1)}
