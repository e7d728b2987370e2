"""Logprobs, entropy and KL from hidden states and one shard of the language-model head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kl._support import check_integer
from megatron_kl.ops import groups, shard
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.head import Head, backpropagate, head_grads, head_stats
from megatron_kl.ops.kernels.contract import Targets, take
from megatron_kl.ops.scores import Scores, check_operand, flat, make_scores, make_targets

# Each chunk reads and writes the weight's fp32 gradient once; this many rows hide that behind the GEMM.
_GPU_CHUNK, _CPU_CHUNK = 2048, 256


class _Plan(NamedTuple):
    group: groups.Group
    sequence_parallel: bool
    keep: bool
    dtype: torch.dtype
    chunk_size: int
    accumulator: Tensor | None

    def whole(self, hidden: Tensor) -> Tensor:
        return groups.all_gather(hidden, self.group) if self.sequence_parallel else hidden


class _ScoreHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ref_hidden: Tensor | None,
        ref_weight: Tensor | None,
        rows: Tensor | None,
        ref_logprobs: Tensor | None,
        old_logprobs: Tensor | None,
        targets: Targets,
        plan: _Plan,
    ) -> tuple[Tensor, ...]:
        operands = (
            plan.whole(hidden),
            weight,
            None if ref_hidden is None else plan.whole(ref_hidden),
            ref_weight,
            rows,
        )
        stats, kept = head_stats(targets, plan.keep, *operands, plan.dtype, plan.chunk_size)
        logprobs, entropy, kl, _, saved = shard.gather_and_merge(targets, stats, ref_logprobs, old_logprobs, plan.group)
        ctx.save_for_backward(kept, saved, *targets[:3], *operands)
        ctx.settings, ctx.plan, ctx.has_logits = targets[3:], plan, plan.keep
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return logprobs, entropy, kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        kept, saved, labels, mask, temperatures, hidden, weight, ref_hidden, ref_weight, rows = ctx.saved_tensors
        plan, wanted = ctx.plan, ctx.needs_input_grad[:2]
        targets = Targets(labels, mask, temperatures, *ctx.settings)
        head = Head(hidden, weight, ref_hidden, ref_weight, rows, plan.dtype, plan.chunk_size)
        if torch.compiler.is_compiling():
            grad_hidden, grad_weight = head_grads(targets, *wanted, kept if plan.keep else None, saved, *grads, *head)
        else:
            # The logits turn into their gradient, so a second backward pass has to compute them again.
            kept, ctx.has_logits = kept.data if ctx.has_logits else None, False
            grad_hidden, grad_weight = backpropagate(
                targets, head, kept, (saved, *grads), wanted, overwrite=True, accumulator=plan.accumulator
            )
        if wanted[0]:
            grad_hidden = (groups.reduce_scatter if plan.sequence_parallel else groups.all_reduce)(
                grad_hidden, plan.group
            )
        return grad_hidden if wanted[0] else None, grad_weight if wanted[1] else None, *[None] * 7


def _check_head(prefix: str, hidden: Tensor, weight: Tensor, labels: Tensor, shards: int) -> None:
    check_operand(f"{prefix}hidden", hidden, labels)
    check_operand(f"{prefix}weight", weight, labels)
    if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"{prefix}weight has shape {tuple(weight.shape)}, but must be [V/tp, {hidden.shape[-1]}]")
    if weight.dtype != hidden.dtype:
        raise ValueError(f"{prefix}hidden has dtype {hidden.dtype}, but {prefix}weight has dtype {weight.dtype}")
    leading = tuple(hidden.shape[:-1])
    expected = (leading[0] * shards, *leading[1:]) if leading else ()
    if tuple(labels.shape) != expected:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but {prefix}hidden {tuple(hidden.shape)} needs {expected}"
        )


@groups.warns_if_omitted("tp_group")
def score_hidden(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ref_logprobs: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    estimator: str = "k3",
    entropy: bool = False,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    tp_group: groups.Group = None,
    backend: str = "auto",
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    sequence_parallel: bool = False,
    recompute: bool = False,
    drop_masked: bool = True,
    fp32_logits: bool = False,
    chunk_size: int | None = None,
    weight_grad: Tensor | None = None,
) -> Scores:
    """`score_logits(hidden @ weight.T, labels)`, without paying for masked rows.

    Gradient flows to `hidden`, summed over `tp_group`, and to `weight`, summed over rows in fp32. Forward has one
    all-gather of statistics. Arguments that aren't listed here are `score_logits`'s. For logits that are scaled
    by c, divide the temperature by c.

    Args:
        hidden: [..., H], or [s/tp, b, H] with `sequence_parallel`.
        weight: This rank's shard [V/tp, H] of the head, in `hidden`'s dtype.
        labels: [...], or [s, b] with `sequence_parallel`.
        ref_hidden: The reference's hidden states, laid out like `hidden`, for estimator="full".
        ref_weight: The reference's shard of the head. Its logits are only ever held a chunk at a time.
        sequence_parallel: Whether `hidden` is split over `tp_group` along its first dimension.
        recompute: Hold one chunk of logits and compute them again in backward: 4 GEMMs in place of 3.
            A pass without gradients always holds one chunk.
        drop_masked: Leave masked rows out of the GEMMs, at the price of one host sync.
        fp32_logits: Keep the GEMM's fp32 result, rather than round it to the weight's dtype.
        chunk_size: Rows in a chunk: by default 2048 on a GPU and 256 on a CPU.
        weight_grad: An fp32 tensor like `weight`. Backward adds the weight's gradient to it, and hands autograd none.
    """
    shards = groups.size(tp_group) if sequence_parallel else 1
    _check_head("", hidden, weight, labels, shards)
    if (ref_hidden is None) != (ref_weight is None):
        raise ValueError("ref_hidden and ref_weight go together")
    if ref_hidden is not None and ref_weight is not None:
        _check_head("ref_", ref_hidden, ref_weight, labels, shards)
        if len(ref_weight) != len(weight):
            raise ValueError(f"ref_weight has {len(ref_weight)} vocabulary rows, but weight has {len(weight)}")
        ref_hidden, ref_weight = ref_hidden.detach().reshape(-1, ref_hidden.shape[-1]), ref_weight.detach()
    check_like("weight_grad", weight_grad, "weight", weight)
    if weight_grad is not None and (weight_grad.dtype != torch.float32 or torch.compiler.is_compiling()):
        raise ValueError("weight_grad must have dtype float32, and can't be used under torch.compile")
    targets = make_targets(
        labels,
        weight.shape[0],
        ref_logprobs=ref_logprobs,
        old_logprobs=old_logprobs,
        exact=ref_hidden is not None,
        exact_names="ref_hidden and ref_weight",
        estimator=estimator,
        entropy=entropy,
        mask=mask,
        temperature=temperature,
        vocab_size=vocab_size,
        tp_group=tp_group,
        backend=backend,
    )
    if chunk_size is None:
        chunk_size = _CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK
    keep = not recompute and torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    dtype = torch.float32 if fp32_logits else weight.dtype
    plan = _Plan(tp_group, sequence_parallel, keep, dtype, check_integer("chunk_size", chunk_size), weight_grad)

    live, ref, old, rows = targets.live(), flat(ref_logprobs), flat(old_logprobs), None
    if drop_masked:
        rows = live.nonzero()[:, 0]
        targets, ref, old = targets.take(rows), take(ref, rows), take(old, rows)
    hidden = hidden.reshape(-1, hidden.shape[-1])
    results = _ScoreHidden.apply(hidden, weight, ref_hidden, ref_weight, rows, ref, old, targets, plan)
    if rows is not None:
        results = [result.new_zeros(live.shape).index_copy(0, rows, result) for result in results]
    return make_scores(targets, labels.shape, results[0], results[1], results[2], live)
