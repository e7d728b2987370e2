"""Logprobs, entropy and KL from one shard of the logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.ops import groups, shard
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.scores import Scores, check_operand, flat, make_scores, make_targets


def _row_split(*tensors: Tensor) -> tuple[int, int]:
    """The [A, B] as which the leading dimensions can be viewed: a slice such as logits[:, :-1] needs both."""
    leading = tensors[0].shape[:-1]
    split = 0
    for tensor in tensors:
        for dim in range(1, len(leading)):
            if leading[dim - 1] > 1 and tensor.stride(dim - 1) != tensor.stride(dim) * leading[dim]:
                split = max(split, dim)
    return math.prod(leading[:split]), math.prod(leading[split:])


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


class _ScoreLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        ref_logits: Tensor | None,
        ref_logprobs: Tensor | None,
        old_logprobs: Tensor | None,
        targets: Targets,
        group: groups.Group,
        inplace: bool,
    ) -> tuple[Tensor, ...]:
        stats = shard.shard_stats(targets, logits, ref_logits)
        logprobs, entropy, kl, live, saved = shard.gather_and_merge(targets, stats, ref_logprobs, old_logprobs, group)
        ctx.save_for_backward(logits, ref_logits, saved, *targets[:3])
        ctx.settings, ctx.inplace = targets[3:], inplace
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return logprobs, entropy, kl, live

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        logits, ref_logits, saved, *per_token = ctx.saved_tensors
        targets = Targets(*per_token, *ctx.settings)
        if ctx.inplace:
            grad = logits.detach()
            shard.backend_for(targets).shard_grad(targets, grad, grad, ref_logits, saved, *grads[:3])
            # A kernel writes behind autograd's back. This makes any other reader of the logits raise.
            torch.autograd.graph.increment_version(logits)
        else:
            grad = shard.shard_grad(targets, logits, ref_logits, saved, *grads[:3])
        return grad, None, None, None, None, None, None


@groups.warns_if_omitted("tp_group")
def score_logits(
    logits: Tensor,
    labels: Tensor,
    *,
    ref_logprobs: Tensor | None = None,
    ref_logits: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    estimator: str = "k3",
    entropy: bool = False,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    tp_group: groups.Group = None,
    inplace: bool = False,
    backend: str = "auto",
) -> Scores:
    """Score `labels` under p = softmax(logits / temperature), over a vocabulary that is split across `tp_group`.

    Forward reads the shard once and all-gathers a few floats per token. Backward reads it once, writes the
    gradient once, and has no collective. Gradient flows to `logits` alone, from any per-token upstream
    gradient that is equal on the tensor-parallel ranks. The host never waits for a GPU.

    Args:
        logits: This rank's shard [..., V/tp], in fp32, bf16 or fp16. All shards are equally wide.
        labels: Global token ids [...], already shifted. -100 masks a token.
        ref_logprobs: The reference's logprobs [...], for a sampled estimator.
        ref_logits: The reference's shard, for estimator="full": sum p (log p - log q).
        old_logprobs: The sampling policy's logprobs [...]. See `kl_estimate`.
        estimator: A name that `kl_estimate` takes, or "full".
        entropy: Whether to return -sum p log p.
        mask: Rows where it is 0 aren't read, and get 0 as value and gradient.
        temperature: A number, or a tensor per token. It applies to `ref_logits` too.
        vocab_size: The true size. Columns from there on are padding, and take no probability.
        tp_group: The ranks that share the vocabulary. None means that this rank has all of it.
        inplace: Let backward overwrite `logits` with their gradient.
        backend: "triton", "torch", or "auto" for Triton on a GPU.
    """
    check_operand("logits", logits, labels)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but logits of shape {tuple(logits.shape)} "
            f"need {tuple(logits.shape[:-1])}"
        )
    if ref_logits is not None:
        check_operand("ref_logits", ref_logits, labels)
        check_like("ref_logits", ref_logits, "logits", logits)
    targets = make_targets(
        labels,
        logits.shape[-1],
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        exact=ref_logits is not None,
        exact_names="ref_logits",
        estimator=estimator,
        entropy=entropy,
        mask=mask,
        temperature=temperature,
        vocab_size=vocab_size,
        tp_group=tp_group,
        backend=backend,
    )
    shape = (*(_row_split(logits) if ref_logits is None else _row_split(logits, ref_logits)), logits.shape[-1])
    ref_rows = None if ref_logits is None else ref_logits.detach().reshape(shape)
    # A compiler plans its own buffers.
    inplace = inplace and not torch.compiler.is_compiling() and not _overlaps_itself(logits)
    results = _ScoreLogits.apply(
        logits.reshape(shape), ref_rows, flat(ref_logprobs), flat(old_logprobs), targets, tp_group, inplace
    )
    return make_scores(targets, labels.shape, *results)
