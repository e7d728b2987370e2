"""Logprobs, entropy and KL from one shard of the logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl.ops import groups, operators, records
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import Targets, Upstream
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.scores import Scores, check_operand, make_scores, make_targets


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


def _saved_through_hooks() -> bool:
    """Whether hooks such as `save_on_cpu` are active. Autograd then no longer notices an overwritten tensor."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("this only asks whether there are any"):
            return False
    except RuntimeError:
        return True


def _may_overwrite(logits: Tensor) -> bool:
    if torch.compiler.is_compiling():  # a compiler plans its own buffers
        return False
    return not _overlaps_itself(logits) and not _saved_through_hooks()


class _FromForward(NamedTuple):
    logits: Tensor
    ref_logits: Tensor | None
    saved: Tensor
    inplace: bool


class _ScoreLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, ref_logits: Tensor | None, targets: Targets, group: groups.Group, inplace: bool
    ) -> tuple[Tensor, ...]:
        stats = operators.shard_stats(targets=targets, logits=logits, ref_logits=ref_logits)
        merged = operators.gather_and_merge(targets=targets, stats=stats, group=group)
        results = _FromForward(logits=logits, ref_logits=ref_logits, saved=merged.saved, inplace=inplace)
        records.save(ctx, results=results, targets=targets.for_backward())
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return merged.logprobs, merged.entropy, merged.kl, merged.live

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results, targets = records.restore(ctx, results=_FromForward, targets=Targets)
        upstream = Upstream(*grads[:-1])  # the last is the mask's
        shared = {"ref_logits": results.ref_logits, "saved": results.saved, "upstream": upstream}
        if results.inplace:
            grad = results.logits.detach()
            kernels_for(targets).shard_grad(targets, out=grad, logits=grad, **shared)
            # A kernel writes behind autograd's back. This makes any other reader of the logits raise.
            torch.autograd.graph.increment_version(results.logits)
        else:
            grad = operators.shard_grad(targets=targets, logits=results.logits, **shared)
        return grad, None, None, None, None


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
    softcap: float | None = None,
    ref_softcap: float | None = None,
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
        softcap: c, to turn each logit x into c tanh(x / c) before the temperature. A logit of -inf becomes -c.
        ref_softcap: The same for `ref_logits`, which `softcap` doesn't touch.
        vocab_size: The true size. Columns from there on are padding, and take no probability.
        tp_group: The ranks that share the vocabulary. None means that this rank has all of it.
        inplace: Let backward overwrite `logits` with their gradient. It has no effect under torch.compile, or under
            saved-tensor hooks such as `save_on_cpu`, which switch off autograd's check of overwritten tensors.
        backend: "triton", "native" or "torch". "auto" takes Triton on a GPU and the native kernels on a CPU.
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
        has_dense_reference=ref_logits is not None,
        dense_arguments="ref_logits",
        estimator=estimator,
        entropy=entropy,
        mask=mask,
        temperature=temperature,
        softcap=softcap,
        ref_softcap=ref_softcap,
        vocab_size=vocab_size,
        tp_group=tp_group,
        backend=backend,
    )
    split = _row_split(logits) if ref_logits is None else _row_split(logits, ref_logits)
    shape = (*split, logits.shape[-1])
    ref_rows = None if ref_logits is None else ref_logits.detach().reshape(shape)
    inplace = inplace and _may_overwrite(logits)
    logprobs, entropies, kl, live = _ScoreLogits.apply(logits.reshape(shape), ref_rows, targets, tp_group, inplace)
    return make_scores(targets, labels.shape, logprobs=logprobs, entropy=entropies, kl=kl, live=live)
