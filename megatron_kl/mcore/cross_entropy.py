"""Offer the kernel under the signature of Megatron's cross-entropy, for plain pre-training."""

from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.ops.score import score_logits


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: groups.Group = None,
    *,
    vocab_size: int | None = None,
    inplace: bool = False,
) -> Tensor:
    """Stand in for Megatron's function: the fp32 loss [...] of logits [..., V/tp] and targets [...].

    Here alone, `tp_group=None` means Megatron's tensor-parallel group, as it does in Megatron. A target of -100
    has loss 0. `vocab_size` and `inplace` are `score_logits`'s.
    """
    if label_smoothing:
        raise ValueError("label_smoothing isn't supported: use Megatron's own cross-entropy for that")
    if tp_group is None:
        tp_group = core("parallel_state").get_tensor_model_parallel_group()
    return -score_logits(
        vocab_parallel_logits, target, vocab_size=vocab_size, tp_group=tp_group, inplace=inplace
    ).logprobs
