"""The language-model head on one shard: library GEMMs around the contract's kernels, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records, shards
from megatron_kl.ops.gathered import positions as sparse
from megatron_kl.ops.gathered import sparse_head, top_k
from megatron_kl.ops.gathered.positions import NO_POSITIONS, Positions
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.kernels.contract import Upstream, empty_mixture
from megatron_kl.ops.kernels.registry import kernels_for
from megatron_kl.ops.request import Request


class Projection(NamedTuple):
    """A projection stands for the logits hidden @ weight.T, and the reference's, before they are computed."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V/tp, H]
    ref_hidden: Tensor | None
    ref_weight: Tensor | None
    rows: Tensor | None  # the rows of `hidden` that the request describes; None for all
    dtype: torch.dtype  # of the logits
    chunk_size: int
    keeps_logits: bool  # for the backward pass, which otherwise computes them again
    # Whether the positions are in the rows that the request leaves out, and so are each a dot product.
    # They then count the rows of `hidden`, and otherwise those of the request.
    gathers_apart: bool = False
    may_sync: bool = False  # whether the host may wait for the device, where that spares work


class HeadStats(NamedTuple):
    """These are the fields of `ShardResults`, and the logits that are kept."""

    stats: Tensor
    gathered_logits: Tensor
    candidates: Tensor
    kept: Tensor  # without rows, if none are kept


class HeadGrads(NamedTuple):
    """A gradient that isn't wanted is empty, because an operator can't return None."""

    hidden: Tensor
    weight: Tensor


class _Chunk(NamedTuple):
    span: slice
    request: Request
    part: sparse.Part
    hidden: Tensor
    logits: Tensor  # [1, rows, V/tp], as is the reference's
    ref_logits: Tensor | None


def _select(hidden: Tensor, *, rows: Tensor | None, span: slice, request: Request) -> Tensor:
    if rows is not None:
        return hidden.index_select(0, rows[span])
    # A masked row may hold NaN, which a zero gradient would carry into the weight's.
    return torch.where(request.live()[:, None], hidden[span], 0)


def _chunk_rows(count: int, head: Projection, *, keeps: bool) -> int:
    """Return how many of the `count` rows go into one chunk."""
    rows = min(count, head.chunk_size)
    if head.dtype == head.weight.dtype:
        # With nothing to hold besides the kept logits, one GEMM over all rows is the fastest.
        return count if keeps and head.ref_hidden is None else rows
    if keeps:
        return rows
    # In units of 2 bytes, a row takes 2 for each model's fp32 logits and 1 for their gradient. A chunk takes no more
    # than it would to keep all rows in half precision, beside one chunk of the reference's.
    return min(rows, count // 3 if head.ref_hidden is None else (count + rows) // 5)


def _chunks(
    request: Request, positions: Positions, head: Projection, *, kept: Tensor | None, computed: bool
) -> Iterator[_Chunk]:
    """Yield the logits chunk by chunk: in `kept` (already `computed`, or not yet), or else in one reused buffer."""
    count = len(request.labels)
    width = len(head.weight)
    size = max(1, _chunk_rows(count, head, keeps=kept is not None))
    buffer = head.weight.new_empty(size if kept is None else 0, width, dtype=head.dtype)
    if head.ref_weight is not None:
        ref_dtype = torch.promote_types(head.ref_weight.dtype, head.dtype)
        ref_buffer = head.ref_weight.new_empty(size, len(head.ref_weight), dtype=ref_dtype)
    spans = [slice(begin, min(begin + size, count)) for begin in range(0, count, size)]
    parts = sparse.split(NO_POSITIONS if head.gathers_apart else positions, spans, may_sync=head.may_sync)
    for span, part in zip(spans, parts, strict=True):
        own = records.take(request, span)
        hidden = _select(head.hidden, rows=head.rows, span=span, request=own)
        logits = buffer[: len(hidden)] if kept is None else kept[span]
        if kept is None or not computed:
            matmul_into(logits, hidden, head.weight.T)
        ref_logits = None
        if head.ref_hidden is not None and head.ref_weight is not None:
            ref_hidden = _select(head.ref_hidden, rows=head.rows, span=span, request=own)
            ref_logits = matmul_into(ref_buffer[: len(hidden)], ref_hidden, head.ref_weight.T)[None]
        yield _Chunk(span=span, request=own, part=part, hidden=hidden, logits=logits[None], ref_logits=ref_logits)


def _empty_stats(*, request: Request, positions: Positions, head: Projection) -> HeadStats:
    rows = request.labels.shape[0] if head.keeps_logits else 0
    kept = head.weight.new_empty(rows, head.weight.shape[0], dtype=head.dtype)
    return HeadStats(*shards.empty_results(request=request, positions=positions), kept=kept)


@records.operator(fake=_empty_stats)
def head_stats(*, request: Request, positions: Positions, head: Projection) -> HeadStats:
    """Return all that the shard has to send, and its logits if they are kept."""
    shards.check_on_host(request)
    kernels = kernels_for(request)
    result = _empty_stats(request=request, positions=positions, head=head)
    if positions.ids is not None:
        result.gathered_logits.zero_()
    for chunk in _chunks(request, positions, head, kept=result.kept if head.keeps_logits else None, computed=False):
        result.stats[:, chunk.span] = kernels.shard_stats(
            chunk.request, logits=chunk.logits, ref_logits=chunk.ref_logits
        )
        if chunk.part.positions.ids is not None:
            result.gathered_logits[chunk.part.where] += sparse.read(
                chunk.request, chunk.part.positions, logits=chunk.logits
            )
        if request.top_k:
            result.candidates[chunk.span] = top_k.shard_candidates(chunk.request, logits=chunk.logits)
    if head.gathers_apart:
        gathered_logits = sparse_head.read(
            positions,
            hidden=head.hidden,
            weight=head.weight,
            start=request.start,
            dtype=head.dtype,
            may_sync=head.may_sync,
        )
        return result._replace(gathered_logits=gathered_logits)
    return result


@records.operator(fake=lambda request, **_: empty_mixture(request))
def head_mixture(*, request: Request, head: Projection, kept: Tensor | None, saved: Tensor) -> Tensor:
    """Take the JSD's second round. Logits that weren't kept are computed again, to spare a collective a chunk."""
    kernels = kernels_for(request)
    sums = empty_mixture(request)
    for chunk in _chunks(request, NO_POSITIONS, head, kept=kept, computed=True):
        assert chunk.ref_logits is not None
        sums[:, chunk.span] = kernels.shard_mixture(
            chunk.request, logits=chunk.logits, ref_logits=chunk.ref_logits, saved=saved[:, chunk.span]
        )
    return sums


def backpropagate(
    *,
    request: Request,
    positions: Positions,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    grad_gathered: Tensor | None,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
    overwrite: bool = False,
    accumulator: Tensor | None = None,
) -> HeadGrads:
    """Return this shard's part of the hidden states' gradient, and the weight's gradient.

    `overwrite` gives up the kept logits as working memory. With an `accumulator`, the weight's gradient is added
    to it and not returned.
    """
    reusable = (overwrite or kept is None) and head.dtype == head.weight.dtype
    grad_hidden = head.hidden.new_zeros(head.hidden.shape if needs_grad_hidden else 0)
    grad_weight = accumulator
    buffer = None
    for chunk in _chunks(request, positions, head, kept=kept, computed=True):
        if buffer is None and not reusable:  # the first chunk is the largest
            buffer = torch.empty_like(chunk.logits, dtype=head.weight.dtype)
        out = chunk.logits if buffer is None else buffer[:, : len(chunk.hidden)]
        sparse.write_gradient(
            chunk.request,
            chunk.part.positions,
            out=out,
            logits=chunk.logits,
            ref_logits=chunk.ref_logits,
            saved=saved[:, chunk.span],
            upstream=records.take(upstream, chunk.span),
            grad_gathered=None if grad_gathered is None else grad_gathered[chunk.part.where],
        )
        if needs_grad_hidden:
            rows = chunk.span if head.rows is None else head.rows[chunk.span]
            grad_hidden[rows] = matmul_into(torch.empty_like(chunk.hidden), out[0], head.weight)
        if needs_grad_weight and grad_weight is not None:
            matmul_into(grad_weight, out[0].T, chunk.hidden, accumulate=True)
        elif needs_grad_weight:
            # A single GEMM sums in fp32 by itself.
            dtype = head.weight.dtype if len(chunk.hidden) == len(request.labels) else torch.float32
            grad_weight = matmul_into(head.weight.new_empty(head.weight.shape, dtype=dtype), out[0].T, chunk.hidden)
    if grad_weight is None:  # there were no rows, or it isn't wanted
        grad_weight = head.weight.new_zeros(head.weight.shape if needs_grad_weight else 0)
    if head.gathers_apart and grad_gathered is not None:
        sparse_head.add_gradients(
            positions,
            grad_gathered,
            hidden=head.hidden,
            weight=head.weight,
            start=request.start,
            grad_hidden=grad_hidden if needs_grad_hidden else None,
            grad_weight=grad_weight if needs_grad_weight else None,
            may_sync=head.may_sync,
        )
    if accumulator is not None:
        grad_weight = head.weight.new_empty(0)
    return HeadGrads(hidden=grad_hidden, weight=grad_weight.to(head.weight))


def _empty_grads(*, head: Projection, needs_grad_hidden: bool, needs_grad_weight: bool, **_: Any) -> HeadGrads:
    return HeadGrads(
        hidden=head.hidden.new_empty(head.hidden.shape if needs_grad_hidden else 0),
        weight=head.weight.new_empty(head.weight.shape if needs_grad_weight else 0),
    )


@records.operator(fake=_empty_grads)
def head_grads(
    *,
    request: Request,
    positions: Positions,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    grad_gathered: Tensor | None,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
) -> HeadGrads:
    """Run `backpropagate` without side effects, for torch.compile."""
    return backpropagate(
        request=request,
        positions=positions,
        head=head,
        kept=kept,
        saved=saved,
        upstream=upstream,
        grad_gathered=grad_gathered,
        needs_grad_hidden=needs_grad_hidden,
        needs_grad_weight=needs_grad_weight,
    )
