"""The language-model head on one shard: library GEMMs around the contract's kernels, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import records, shards
from megatron_kl.ops.gemm import matmul_into
from megatron_kl.ops.kernels.contract import empty_mixture
from megatron_kl.ops.kernels.gathered_contract import Backward, Head
from megatron_kl.ops.kernels.registry import gathered_kernels_for, kernels_for
from megatron_kl.ops.request import Request


class Projection(NamedTuple):
    """A projection stands for the logits hidden @ weight.T, and the reference's, before they are computed."""

    hidden: Tensor  # [T, H]
    weight: Tensor  # [V/tp, H]
    ref_hidden: Tensor | None
    ref_weight: Tensor | None
    rows: Tensor | None  # the rows of `hidden` that go through the GEMMs, for the request's tokens; None for all
    dtype: torch.dtype  # of the logits
    chunk_size: int
    keeps_logits: bool  # for the backward pass, which otherwise computes them again
    set_rows: Tensor | None = None  # those of its remaining tokens, which take a dot product for each id of their sets


class HeadStats(NamedTuple):
    """These are the fields of `ShardResults`, and the logits that are kept."""

    stats: Tensor
    set_stats: Tensor
    picked: Tensor
    candidates: Tensor
    kept: Tensor  # without rows, if none are kept


class HeadGrads(NamedTuple):
    """A gradient that isn't wanted is empty, because an operator can't return None."""

    hidden: Tensor
    weight: Tensor


class _Chunk(NamedTuple):
    span: slice
    request: Request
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


def _gemm_rows(request: Request, head: Projection) -> int:
    return (request.labels if head.rows is None else head.rows).shape[0]


def _chunks(request: Request, head: Projection, *, kept: Tensor | None, computed: bool) -> Iterator[_Chunk]:
    """Yield the logits chunk by chunk: in `kept` (already `computed`, or not yet), or else in one reused buffer."""
    count = _gemm_rows(request, head)
    width = len(head.weight)
    size = max(1, _chunk_rows(count, head, keeps=kept is not None))
    buffer = head.weight.new_empty(size if kept is None else 0, width, dtype=head.dtype)
    if head.ref_weight is not None:
        ref_dtype = torch.promote_types(head.ref_weight.dtype, head.dtype)
        ref_buffer = head.ref_weight.new_empty(size, len(head.ref_weight), dtype=ref_dtype)
    for begin in range(0, count, size):
        span = slice(begin, min(begin + size, count))
        own = request.take(span)
        hidden = _select(head.hidden, rows=head.rows, span=span, request=own)
        logits = buffer[: len(hidden)] if kept is None else kept[span]
        if kept is None or not computed:
            matmul_into(logits, hidden, head.weight.T)
        ref_logits = None
        if head.ref_hidden is not None and head.ref_weight is not None:
            ref_hidden = _select(head.ref_hidden, rows=head.rows, span=span, request=own)
            ref_logits = matmul_into(ref_buffer[: len(hidden)], ref_hidden, head.ref_weight.T)[None]
        yield _Chunk(span=span, request=own, hidden=hidden, logits=logits[None], ref_logits=ref_logits)


class _SparsePart(NamedTuple):
    """These tokens take no GEMM. `values` are the logits of their keep sets."""

    span: slice
    request: Request
    head: Head
    values: Tensor


def _sparse_part(request: Request, head: Projection) -> _SparsePart:
    assert head.set_rows is not None
    span = slice(_gemm_rows(request, head), None)
    own = request.take(span)
    operands = Head(hidden=head.hidden, rows=head.set_rows, weight=head.weight)
    values = gathered_kernels_for(own).project(own, head=operands)
    return _SparsePart(span=span, request=own, head=operands, values=values.to(head.dtype).float())  # as a GEMM rounds


def _empty_stats(*, request: Request, head: Projection) -> HeadStats:
    rows = _gemm_rows(request, head) if head.keeps_logits else 0
    kept = head.weight.new_empty(rows, head.weight.shape[0], dtype=head.dtype)
    return HeadStats(*shards.empty_results(request=request), kept=kept)


@records.operator(fake=_empty_stats)
def head_stats(*, request: Request, head: Projection) -> HeadStats:
    """Return all that the shard has to send, and its logits if they are kept."""
    shards.check_on_host(request)
    result = _empty_stats(request=request, head=head)
    for chunk in _chunks(request, head, kept=result.kept if head.keeps_logits else None, computed=False):
        found = shards.read_shard(chunk.request, logits=chunk.logits, ref_logits=chunk.ref_logits)
        result.stats[:, chunk.span] = found.stats
        if found.set_stats.numel():
            result.set_stats[:, chunk.span] = found.set_stats
        if found.picked.numel():
            result.picked[chunk.span] = found.picked
        if request.top_k:
            result.candidates[chunk.span] = found.candidates
    if head.set_rows is not None:
        part = _sparse_part(request, head)
        kernels = gathered_kernels_for(request)
        result.set_stats[:, part.span] = kernels.set_stats(part.request, values=part.values, width=len(head.weight))
    return result


@records.operator(fake=lambda request, **_: empty_mixture(request))
def head_mixture(*, request: Request, head: Projection, kept: Tensor | None, saved: Tensor) -> Tensor:
    """Take the JSD's second round. Logits that weren't kept are computed again, to spare a collective a chunk."""
    kernels = kernels_for(request)
    sums = empty_mixture(request)
    for chunk in _chunks(request, head, kept=kept, computed=True):
        assert chunk.ref_logits is not None
        sums[:, chunk.span] = kernels.shard_mixture(
            chunk.request, logits=chunk.logits, ref_logits=chunk.ref_logits, saved=saved[:, chunk.span]
        )
    return sums


def backpropagate(
    *,
    request: Request,
    head: Projection,
    kept: Tensor | None,
    backward: Backward,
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
    for chunk in _chunks(request, head, kept=kept, computed=True):
        if buffer is None and not reusable:  # the first chunk is the largest
            buffer = torch.empty_like(chunk.logits, dtype=head.weight.dtype)
        out = chunk.logits if buffer is None else buffer[:, : len(chunk.hidden)]
        shards.write_gradient(
            chunk.request, out=out, logits=chunk.logits, ref_logits=chunk.ref_logits, backward=backward.take(chunk.span)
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
    adds_sets = head.set_rows is not None and len(head.set_rows) > 0
    if grad_weight is None:  # no row took a GEMM, or it isn't wanted
        dtype = torch.float32 if adds_sets and not head.weight.is_cpu else head.weight.dtype  # a GPU adds in place
        grad_weight = head.weight.new_zeros(head.weight.shape if needs_grad_weight else 0, dtype=dtype)
    if adds_sets:
        part = _sparse_part(request, head)
        kernels = gathered_kernels_for(request)
        grads = kernels.entry_grads(
            part.request, values=part.values, ref_values=None, width=len(head.weight), backward=backward.take(part.span)
        )
        kernels.backpropagate(
            part.request,
            head=part.head,
            grads=grads,
            grad_hidden=grad_hidden if needs_grad_hidden else None,
            grad_weight=grad_weight if needs_grad_weight else None,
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
    head: Projection,
    kept: Tensor | None,
    backward: Backward,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
) -> HeadGrads:
    """Run `backpropagate` without side effects, for torch.compile."""
    return backpropagate(
        request=request,
        head=head,
        kept=kept,
        backward=backward,
        needs_grad_hidden=needs_grad_hidden,
        needs_grad_weight=needs_grad_weight,
    )
