"""The language-model head on one shard: library GEMMs around the contract's kernels, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import operators, records
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.kernels.contract import Targets, Upstream
from megatron_kl.ops.kernels.registry import kernels_for


class Projection(NamedTuple):
    """The logits hidden @ weight.T, and the reference's, before they are computed."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V/tp, H]
    ref_hidden: Tensor | None
    ref_weight: Tensor | None
    rows: Tensor | None  # the rows of `hidden` that the targets describe; None for all
    dtype: torch.dtype  # of the logits
    chunk_size: int


class HeadStats(NamedTuple):
    stats: Tensor
    kept: Tensor  # the logits, or no rows of them


class HeadGrads(NamedTuple):
    """A gradient that isn't wanted is empty, because an operator can't return None."""

    hidden: Tensor
    weight: Tensor


class _Chunk(NamedTuple):
    span: slice
    targets: Targets
    hidden: Tensor
    logits: Tensor  # [1, rows, V/tp], as is the reference's
    ref_logits: Tensor | None


def _select(hidden: Tensor, *, rows: Tensor | None, span: slice, targets: Targets) -> Tensor:
    if rows is not None:
        return hidden.index_select(0, rows[span])
    # A masked row may hold NaN, which a zero gradient would carry into the weight's.
    return torch.where(targets.live()[:, None], hidden[span], 0)


def _chunks(targets: Targets, head: Projection, *, kept: Tensor | None, computed: bool) -> Iterator[_Chunk]:
    """Yield the logits chunk by chunk: in `kept` (already `computed`, or not yet), or else in one reused buffer."""
    count = len(targets.labels)
    width = len(head.weight)
    # With nothing to hold besides the kept logits, one GEMM over all rows is the fastest.
    whole = kept is not None and head.ref_hidden is None and head.dtype == head.weight.dtype
    size = max(1, count if whole else min(count, head.chunk_size))
    buffer = head.weight.new_empty(size if kept is None else 0, width, dtype=head.dtype)
    if head.ref_weight is not None:
        ref_dtype = torch.promote_types(head.ref_weight.dtype, head.dtype)
        ref_buffer = head.ref_weight.new_empty(size, width, dtype=ref_dtype)
    for begin in range(0, count, size):
        span = slice(begin, min(begin + size, count))
        part = records.take(targets, span)
        hidden = _select(head.hidden, rows=head.rows, span=span, targets=part)
        logits = buffer[: len(hidden)] if kept is None else kept[span]
        if kept is None or not computed:
            matmul_into(logits, hidden, head.weight.T)
        ref_logits = None
        if head.ref_hidden is not None and head.ref_weight is not None:
            ref_hidden = _select(head.ref_hidden, rows=head.rows, span=span, targets=part)
            ref_logits = matmul_into(ref_buffer[: len(hidden)], ref_hidden, head.ref_weight.T)[None]
        yield _Chunk(span=span, targets=part, hidden=hidden, logits=logits[None], ref_logits=ref_logits)


def _empty_stats(*, targets: Targets, head: Projection, keep: bool) -> HeadStats:
    rows = targets.labels.shape[0] if keep else 0
    kept = head.weight.new_empty(rows, head.weight.shape[0], dtype=head.dtype)
    return HeadStats(stats=targets.empty_stats(), kept=kept)


@records.operator(fake=_empty_stats)
def head_stats(*, targets: Targets, head: Projection, keep: bool) -> HeadStats:
    """The shard's statistics, and its logits if `keep`."""
    operators.check_on_host(targets)
    kernels = kernels_for(targets)
    result = _empty_stats(targets=targets, head=head, keep=keep)
    for chunk in _chunks(targets, head, kept=result.kept if keep else None, computed=False):
        result.stats[:, chunk.span] = kernels.shard_stats(
            chunk.targets, logits=chunk.logits, ref_logits=chunk.ref_logits
        )
    return result


def backpropagate(
    *,
    targets: Targets,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    for_hidden: bool,
    for_weight: bool,
    overwrite: bool = False,
    accumulator: Tensor | None = None,
) -> HeadGrads:
    """This shard's part of the hidden states' gradient, and the weight's gradient.

    `overwrite` gives up the kept logits as working memory. With an `accumulator`, the weight's gradient is added
    to it and not returned.
    """
    kernels = kernels_for(targets)
    reusable = (overwrite or kept is None) and head.dtype == head.weight.dtype
    grad_hidden = head.hidden.new_zeros(head.hidden.shape if for_hidden else 0)
    grad_weight = accumulator
    for chunk in _chunks(targets, head, kept=kept, computed=True):
        out = chunk.logits if reusable else torch.empty_like(chunk.logits, dtype=head.weight.dtype)
        kernels.shard_grad(
            chunk.targets,
            out=out,
            logits=chunk.logits,
            ref_logits=chunk.ref_logits,
            saved=saved[:, chunk.span],
            upstream=records.take(upstream, chunk.span),
        )
        if for_hidden:
            rows = chunk.span if head.rows is None else head.rows[chunk.span]
            grad_hidden[rows] = matmul_into(torch.empty_like(chunk.hidden), out[0], head.weight)
        if for_weight and grad_weight is not None:
            matmul_into(grad_weight, out[0].T, chunk.hidden, accumulate=True)
        elif for_weight:
            # A single GEMM sums in fp32 by itself.
            dtype = head.weight.dtype if len(chunk.hidden) == len(targets.labels) else torch.float32
            grad_weight = matmul_into(head.weight.new_empty(head.weight.shape, dtype=dtype), out[0].T, chunk.hidden)
    if not for_weight or accumulator is not None:
        grad_weight = head.weight.new_empty(0)
    elif grad_weight is None:  # there were no rows
        grad_weight = head.weight.new_zeros(head.weight.shape)
    return HeadGrads(hidden=grad_hidden, weight=grad_weight.to(head.weight))


def _empty_grads(*, head: Projection, for_hidden: bool, for_weight: bool, **_: Any) -> HeadGrads:
    return HeadGrads(
        hidden=head.hidden.new_empty(head.hidden.shape if for_hidden else 0),
        weight=head.weight.new_empty(head.weight.shape if for_weight else 0),
    )


@records.operator(fake=_empty_grads)
def head_grads(
    *,
    targets: Targets,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    for_hidden: bool,
    for_weight: bool,
) -> HeadGrads:
    """`backpropagate` without side effects, for torch.compile."""
    return backpropagate(
        targets=targets,
        head=head,
        kept=kept,
        saved=saved,
        upstream=upstream,
        for_hidden=for_hidden,
        for_weight=for_weight,
    )
