"""The language-model head on one shard: library GEMMs around the contract's kernels, a chunk of rows at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kl.ops import operators, records
from megatron_kl.ops.gathered import entries as sparse
from megatron_kl.ops.gathered import sparse_head, top_k
from megatron_kl.ops.gathered.entries import NO_ENTRIES, Entries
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
    # Whether the entries are in the rows that the targets leave out, and so are each a dot product.
    # They then count the rows of `hidden`, and otherwise those of the targets.
    entries_apart: bool = False
    may_sync: bool = False  # whether the host may wait for the device, where that spares work


class HeadStats(NamedTuple):
    stats: Tensor
    kept: Tensor  # the logits, or no rows of them
    picked: Tensor  # the entries' logits
    candidates: Tensor  # for the top k


class HeadGrads(NamedTuple):
    """A gradient that isn't wanted is empty, because an operator can't return None."""

    hidden: Tensor
    weight: Tensor


class _Chunk(NamedTuple):
    span: slice
    targets: Targets
    part: sparse.Part
    hidden: Tensor
    logits: Tensor  # [1, rows, V/tp], as is the reference's
    ref_logits: Tensor | None


def _select(hidden: Tensor, *, rows: Tensor | None, span: slice, targets: Targets) -> Tensor:
    if rows is not None:
        return hidden.index_select(0, rows[span])
    # A masked row may hold NaN, which a zero gradient would carry into the weight's.
    return torch.where(targets.live()[:, None], hidden[span], 0)


def _chunk_rows(count: int, head: Projection, *, keeps: bool) -> int:
    """How many of the `count` rows go into one chunk."""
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
    targets: Targets, entries: Entries, head: Projection, *, kept: Tensor | None, computed: bool
) -> Iterator[_Chunk]:
    """Yield the logits chunk by chunk: in `kept` (already `computed`, or not yet), or else in one reused buffer."""
    count = len(targets.labels)
    width = len(head.weight)
    size = max(1, _chunk_rows(count, head, keeps=kept is not None))
    buffer = head.weight.new_empty(size if kept is None else 0, width, dtype=head.dtype)
    if head.ref_weight is not None:
        ref_dtype = torch.promote_types(head.ref_weight.dtype, head.dtype)
        ref_buffer = head.ref_weight.new_empty(size, len(head.ref_weight), dtype=ref_dtype)
    spans = [slice(begin, min(begin + size, count)) for begin in range(0, count, size)]
    parts = sparse.split(NO_ENTRIES if head.entries_apart else entries, spans, may_sync=head.may_sync)
    for span, part in zip(spans, parts, strict=True):
        own = records.take(targets, span)
        hidden = _select(head.hidden, rows=head.rows, span=span, targets=own)
        logits = buffer[: len(hidden)] if kept is None else kept[span]
        if kept is None or not computed:
            matmul_into(logits, hidden, head.weight.T)
        ref_logits = None
        if head.ref_hidden is not None and head.ref_weight is not None:
            ref_hidden = _select(head.ref_hidden, rows=head.rows, span=span, targets=own)
            ref_logits = matmul_into(ref_buffer[: len(hidden)], ref_hidden, head.ref_weight.T)[None]
        yield _Chunk(span=span, targets=own, part=part, hidden=hidden, logits=logits[None], ref_logits=ref_logits)


def _empty_stats(*, targets: Targets, entries: Entries, head: Projection, keep: bool) -> HeadStats:
    rows = targets.labels.shape[0] if keep else 0
    return HeadStats(
        stats=targets.empty_stats(),
        kept=head.weight.new_empty(rows, head.weight.shape[0], dtype=head.dtype),
        picked=head.weight.new_zeros(0 if entries.ids is None else entries.ids.shape, dtype=torch.float32),
        candidates=top_k.empty_candidates(targets),
    )


@records.operator(fake=_empty_stats)
def head_stats(*, targets: Targets, entries: Entries, head: Projection, keep: bool) -> HeadStats:
    """All that the shard has to send, and its logits if `keep`."""
    operators.check_on_host(targets)
    kernels = kernels_for(targets)
    result = _empty_stats(targets=targets, entries=entries, head=head, keep=keep)
    for chunk in _chunks(targets, entries, head, kept=result.kept if keep else None, computed=False):
        result.stats[:, chunk.span] = kernels.shard_stats(
            chunk.targets, logits=chunk.logits, ref_logits=chunk.ref_logits
        )
        if chunk.part.entries.ids is not None:
            result.picked[chunk.part.where] += sparse.read(chunk.targets, chunk.part.entries, logits=chunk.logits)
        if targets.top_k:
            result.candidates[chunk.span] = top_k.shard_candidates(chunk.targets, logits=chunk.logits)
    if head.entries_apart:
        picked = sparse_head.read(
            entries,
            hidden=head.hidden,
            weight=head.weight,
            start=targets.start,
            dtype=head.dtype,
            may_sync=head.may_sync,
        )
        return result._replace(picked=picked)
    return result


@records.operator(fake=lambda targets, **_: targets.empty_mixture())
def head_mixture(*, targets: Targets, head: Projection, kept: Tensor | None, saved: Tensor) -> Tensor:
    """The JSD's second round. It computes the logits that weren't kept again, to spare a collective for each chunk."""
    kernels = kernels_for(targets)
    sums = targets.empty_mixture()
    for chunk in _chunks(targets, NO_ENTRIES, head, kept=kept, computed=True):
        assert chunk.ref_logits is not None
        sums[:, chunk.span] = kernels.shard_mixture(
            chunk.targets, logits=chunk.logits, ref_logits=chunk.ref_logits, saved=saved[:, chunk.span]
        )
    return sums


def backpropagate(
    *,
    targets: Targets,
    entries: Entries,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    of_entries: Tensor | None,
    for_hidden: bool,
    for_weight: bool,
    overwrite: bool = False,
    accumulator: Tensor | None = None,
) -> HeadGrads:
    """This shard's part of the hidden states' gradient, and the weight's gradient.

    `overwrite` gives up the kept logits as working memory. With an `accumulator`, the weight's gradient is added
    to it and not returned.
    """
    reusable = (overwrite or kept is None) and head.dtype == head.weight.dtype
    grad_hidden = head.hidden.new_zeros(head.hidden.shape if for_hidden else 0)
    grad_weight = accumulator
    buffer = None
    for chunk in _chunks(targets, entries, head, kept=kept, computed=True):
        if buffer is None and not reusable:  # the first chunk is the largest
            buffer = torch.empty_like(chunk.logits, dtype=head.weight.dtype)
        out = chunk.logits if buffer is None else buffer[:, : len(chunk.hidden)]
        sparse.write_gradient(
            chunk.targets,
            chunk.part.entries,
            out=out,
            logits=chunk.logits,
            ref_logits=chunk.ref_logits,
            saved=saved[:, chunk.span],
            upstream=records.take(upstream, chunk.span),
            of_entries=None if of_entries is None else of_entries[chunk.part.where],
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
    if grad_weight is None:  # there were no rows, or it isn't wanted
        grad_weight = head.weight.new_zeros(head.weight.shape if for_weight else 0)
    if head.entries_apart and of_entries is not None:
        sparse_head.add_gradients(
            entries,
            of_entries,
            hidden=head.hidden,
            weight=head.weight,
            start=targets.start,
            to_hidden=grad_hidden if for_hidden else None,
            to_weight=grad_weight if for_weight else None,
            may_sync=head.may_sync,
        )
    if accumulator is not None:
        grad_weight = head.weight.new_empty(0)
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
    entries: Entries,
    head: Projection,
    kept: Tensor | None,
    saved: Tensor,
    upstream: Upstream,
    of_entries: Tensor | None,
    for_hidden: bool,
    for_weight: bool,
) -> HeadGrads:
    """`backpropagate` without side effects, for torch.compile."""
    return backpropagate(
        targets=targets,
        entries=entries,
        head=head,
        kept=kept,
        saved=saved,
        upstream=upstream,
        of_entries=of_entries,
        for_hidden=for_hidden,
        for_weight=for_weight,
    )
