"""The language-model head on one shard: library GEMMs around the contract's kernels, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import shard
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.kernels.contract import Targets, take

_HEAD = (
    "Tensor hidden, Tensor weight, Tensor? ref_hidden, Tensor? ref_weight, Tensor? rows, ScalarType dtype, "
    "SymInt chunk_size"
)


class Head(NamedTuple):
    hidden: Tensor  # [T, H]
    weight: Tensor  # [V/tp, H]
    ref_hidden: Tensor | None
    ref_weight: Tensor | None
    rows: Tensor | None  # the rows of `hidden` that the targets describe; None for all
    dtype: torch.dtype  # of the logits
    chunk_size: int


class _Chunk(NamedTuple):
    span: slice
    targets: Targets
    hidden: Tensor
    logits: Tensor
    ref_logits: Tensor | None


def _select(hidden: Tensor, rows: Tensor | None, span: slice, targets: Targets) -> Tensor:
    if rows is not None:
        return hidden.index_select(0, rows[span])
    # A masked row may hold NaN, which a zero gradient would carry into the weight's.
    return torch.where(targets.live()[:, None], hidden[span], 0)


def _chunks(targets: Targets, head: Head, kept: Tensor | None, *, computed: bool) -> Iterator[_Chunk]:
    """Yield the logits chunk by chunk: in `kept` (already `computed`, or not yet), or else in one reused buffer."""
    count, width = len(targets.labels), len(head.weight)
    # With nothing to hold besides the kept logits, one GEMM over all rows is the fastest.
    whole = kept is not None and head.ref_hidden is None and head.dtype == head.weight.dtype
    size = max(1, count if whole else min(count, head.chunk_size))
    buffer = head.weight.new_empty(size if kept is None else 0, width, dtype=head.dtype)
    if head.ref_weight is not None:
        ref_dtype = torch.promote_types(head.ref_weight.dtype, head.dtype)
        ref_buffer = head.ref_weight.new_empty(size, width, dtype=ref_dtype)
    for begin in range(0, count, size):
        span = slice(begin, min(begin + size, count))
        part = targets.take(span)
        hidden = _select(head.hidden, head.rows, span, part)
        logits, ref_logits = buffer[: len(hidden)] if kept is None else kept[span], None
        if kept is None or not computed:
            matmul_into(logits, hidden, head.weight.T)
        if head.ref_hidden is not None and head.ref_weight is not None:
            ref_hidden = _select(head.ref_hidden, head.rows, span, part)
            ref_logits = matmul_into(ref_buffer[: len(hidden)], ref_hidden, head.ref_weight.T)[None]
        yield _Chunk(span, part, hidden, logits[None], ref_logits)


def _empty_results(targets: Targets, keep: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    head = Head(*fields)
    kept = head.weight.new_empty(targets.labels.shape[0] if keep else 0, head.weight.shape[0], dtype=head.dtype)
    return shard.empty_stats(targets, head.ref_hidden is not None), kept


@shard.operator(f"bool keep, {_HEAD}", "(Tensor, Tensor)", _empty_results)
def head_stats(targets: Targets, keep: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    """The shard's statistics, and its logits if `keep`."""
    shard.check_values(targets)
    backend = shard.backend_for(targets)
    stats, kept = _empty_results(targets, keep, *fields)
    for chunk in _chunks(targets, Head(*fields), kept if keep else None, computed=False):
        stats[:, chunk.span] = backend.shard_stats(chunk.targets, chunk.logits, chunk.ref_logits)
    return stats, kept


def backpropagate(
    targets: Targets,
    head: Head,
    kept: Tensor | None,
    upstream: tuple[Any, ...],
    wanted: tuple[bool, bool],
    *,
    overwrite: bool = False,
    accumulator: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """This shard's part of the hidden states' gradient, and the weight's gradient, each if `wanted`.

    `upstream` is what the merge saved, then the three per-token gradients. `overwrite` gives up the kept logits
    as working memory. With an `accumulator`, the weight's gradient is added to it and not returned.
    """
    backend, (saved, *grads) = shard.backend_for(targets), upstream
    grad_hidden = head.hidden.new_zeros(head.hidden.shape) if wanted[0] else None
    grad_weight = accumulator
    for chunk in _chunks(targets, head, kept, computed=True):
        reusable = (overwrite or kept is None) and head.dtype == head.weight.dtype
        out = chunk.logits if reusable else torch.empty_like(chunk.logits, dtype=head.weight.dtype)
        parts = (take(grad, chunk.span) for grad in grads)
        backend.shard_grad(chunk.targets, out, chunk.logits, chunk.ref_logits, saved[:, chunk.span], *parts)
        if grad_hidden is not None:
            rows = chunk.span if head.rows is None else head.rows[chunk.span]
            grad_hidden[rows] = matmul_into(torch.empty_like(chunk.hidden), out[0], head.weight)
        if wanted[1] and grad_weight is not None:
            matmul_into(grad_weight, out[0].T, chunk.hidden, accumulate=True)
        elif wanted[1]:
            # A single GEMM sums in fp32 by itself.
            dtype = head.weight.dtype if len(chunk.hidden) == len(targets.labels) else torch.float32
            grad_weight = matmul_into(head.weight.new_empty(head.weight.shape, dtype=dtype), out[0].T, chunk.hidden)
    if not wanted[1] or accumulator is not None:
        return grad_hidden, None
    return grad_hidden, head.weight.new_zeros(head.weight.shape) if grad_weight is None else grad_weight.to(head.weight)


def _fake_grads(targets: Targets, for_hidden: bool, for_weight: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    hidden, weight, *_ = rest[5:]
    return hidden.new_empty(hidden.shape if for_hidden else 0), weight.new_empty(weight.shape if for_weight else 0)


@shard.operator(
    f"bool for_hidden, bool for_weight, Tensor? kept, {shard.UPSTREAM}, {_HEAD}", "(Tensor, Tensor)", _fake_grads
)
def head_grads(targets: Targets, for_hidden: bool, for_weight: bool, kept: Tensor | None, *rest: Any) -> Any:
    """`backpropagate` without side effects, for torch.compile. A gradient that isn't wanted is empty."""
    head = Head(*rest[4:])
    grads = backpropagate(targets, head, kept, rest[:4], (for_hidden, for_weight))
    return tuple(head.weight.new_empty(0) if grad is None else grad for grad in grads)
