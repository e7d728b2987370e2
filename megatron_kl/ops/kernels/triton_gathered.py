"""The gathered ids' contract on Triton: one launch for each of its steps."""

from typing import Any

import torch
import triton
from torch import Tensor

from megatron_kl.ops.kernels import triton_backend
from megatron_kl.ops.kernels import triton_gathered_kernels as kernels
from megatron_kl.ops.kernels.contract import Upstream
from megatron_kl.ops.kernels.gathered_contract import (
    Arranged,
    Backward,
    BucketGrads,
    BucketScores,
    Head,
    empty_arranged,
    empty_bucket_grads,
    empty_bucket_scores,
    empty_set_stats,
    empty_values,
    gathered_of,
)
from megatron_kl.ops.kernels.triton_backend import _matrices, _per_token, _shares
from megatron_kl.ops.request import Request

_MOST_SEEN_WORDS = 1 << 25  # 128 MB, which hold a bit for each id of 7,000 tokens in a vocabulary of 150,000
_ARRANGE_TILE = {"BLOCK": 128, "num_warps": 1}
_ENTRY_TILE = {"BLOCK": 512, "num_warps": 4}
_HEAD_TILE = {"BLOCK": 8, "UNITS": 256, "num_warps": 4}
_BUCKET_TILE = {"BLOCK": 32, "num_warps": 1}


def arrange(request: Request, *, given: Tensor) -> Arranged:
    result = empty_arranged(request=request, given=given)
    result.gathered.in_set.zero_()
    rows = len(given)
    keep_ids = None if request.keep_ids is None else request.keep_ids.contiguous()
    keep_offsets = None if request.keep_offsets is None else request.keep_offsets.contiguous()
    words = triton.cdiv(request.vocab_size, 32)
    step = max(1, rows if keep_ids is None else _MOST_SEEN_WORDS // words)
    for first_row in range(0, rows, step):
        programs = min(step, rows - first_row)
        triton_backend._launch(
            kernels.arrange_kernel,
            programs=programs,
            **result.gathered._asdict(),
            culprits=result.culprits,
            seen=None if keep_ids is None else given.new_zeros(programs, words, dtype=torch.int32),
            words=words,
            given=given,
            ref_logprobs=request.ref_top_logprobs,
            keep_ids=keep_ids,
            keep_offsets=keep_offsets,
            labels=request.labels,
            mask=request.mask,
            first_row=first_row,
            rows=rows,
            count=len(result.gathered.set_ids),
            vocab_size=request.vocab_size,
            PICKS=given.shape[1],
            TOP=request.top_width(),
            **_ARRANGE_TILE,
        )
    return result


def _on_entries(kernel: Any, request: Request, *, width: int, parts: int = 1, **arguments: Any) -> None:
    """Launch a kernel that goes through each token's entries, with `parts` programs a token."""
    gathered = gathered_of(request)
    shared = {
        "labels": request.labels,
        "mask": request.mask,
        "picks": gathered.picks,
        "spans": gathered.spans,
        "set_ids": gathered.set_ids if request.has_keep_sets() else None,
        "rows": len(request.labels),
        "start": request.start,
        "columns": request.columns(width),
        "PICKS": gathered.picks.shape[1],
    }
    triton_backend._launch(kernel, programs=len(request.labels) * parts, **shared | arguments)


def _move(request: Request, *, logits: Tensor, values: Tensor, writes: bool) -> None:
    _, inner, width = logits.shape
    operands = {"values": values, "inner": inner, **_matrices(x=logits)}
    _on_entries(kernels.move_kernel, request, width=width, **operands, WRITES=writes, **_ENTRY_TILE)


def read(request: Request, *, logits: Tensor) -> Tensor:
    values = empty_values(request)
    _move(request, logits=logits, values=values, writes=False)
    return values


def write(request: Request, *, out: Tensor, values: Tensor) -> None:
    _move(request, logits=out, values=values, writes=True)


def _with_strides(**matrices: Tensor | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, matrix in matrices.items():
        arguments[name] = matrix
        arguments[f"{name}_row_stride"], arguments[f"{name}_stride"] = (0, 0) if matrix is None else matrix.stride()
    return arguments


def _head(head: Head) -> dict[str, Any]:
    width, hidden_size = head.weight.shape
    operands = _with_strides(hidden=head.hidden, weight=head.weight)
    return {"width": width, **operands, "hidden_rows": head.rows.contiguous(), "HIDDEN": hidden_size, **_HEAD_TILE}


def project(request: Request, *, head: Head) -> Tensor:
    values = empty_values(request)
    _on_entries(kernels.project_kernel, request, values=values, **_head(head))
    return values


def backpropagate(
    request: Request, *, head: Head, grads: Tensor, grad_hidden: Tensor | None, grad_weight: Tensor | None
) -> None:
    sums = None if grad_weight is None else grad_weight.float()
    _on_entries(
        kernels.backpropagate_kernel,
        request,
        parts=triton.cdiv(head.weight.shape[1], _HEAD_TILE["UNITS"]),
        **_with_strides(grad_hidden=grad_hidden, grad_weight=sums),
        grads=grads,
        **_head(head),
    )
    if sums is not None and grad_weight is not None and sums is not grad_weight:
        grad_weight.copy_(sums)


def set_stats(request: Request, *, values: Tensor, width: int) -> Tensor:
    stats = empty_set_stats(request)
    _on_entries(
        kernels.set_stats_kernel,
        request,
        width=width,
        stats=stats,
        values=values,
        in_set=gathered_of(request).in_set,
        **_per_token(request),
        softcap=request.softcap,
        **_ENTRY_TILE,
    )
    return stats


def _gradients(**grads: Tensor | None) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, grad in grads.items():
        arguments[f"grad_{name}"] = grad
        arguments[f"{name}_stride"] = 0 if grad is None else grad.stride(0)
    return arguments


def entry_grads(
    request: Request, *, values: Tensor, ref_values: Tensor | None, width: int, backward: Backward
) -> Tensor:
    grads = empty_values(request)
    whole = request.for_whole_rows()
    shares: dict[str, Any] = _shares(whole)
    _on_entries(
        kernels.entry_grads_kernel,
        request,
        width=width,
        grads=grads,
        values=values,
        ref_values=ref_values,
        in_set=gathered_of(request).in_set,
        **_per_token(request),
        softcap=request.softcap,
        ref_softcap=request.ref_softcap,
        **shares,
        without_set=request.without_set,
        saved=backward.saved,
        saved_stride=backward.saved.stride(0),
        **_gradients(**backward.upstream._asdict()),
        set_saved=backward.set_saved,
        set_saved_stride=0 if backward.set_saved is None else backward.set_saved.stride(0),
        **_gradients(set_logprobs=backward.set_upstream.logprobs, set_kl=backward.set_upstream.kl),
        grad_picked=None if backward.grad_picked is None else backward.grad_picked.contiguous(),
        TERM=whole.term() or "",
        OMITTED=request.top_width() + 1 if request.top_width() else 0,
        **_ENTRY_TILE,
    )
    return grads


def _on_buckets(request: Request, *, picked: Tensor, saved: Tensor, upstream: Upstream, **results: Tensor) -> None:
    outputs = dict.fromkeys([*BucketScores._fields, *(f"grad_{name}" for name in BucketGrads._fields)]) | results
    triton_backend._launch(
        kernels.buckets_kernel,
        programs=len(request.labels),
        **{f"{name}_out": tensor for name, tensor in outputs.items()},
        **_gradients(**upstream._asdict()),
        picked=picked.contiguous(),
        picks=gathered_of(request).picks,
        ref_logprobs=request.ref_top_logprobs,
        saved=saved,
        saved_stride=saved.stride(0),
        **_per_token(request),
        softcap=request.softcap,
        **_shares(request),
        vocab_size=request.vocab_size,
        DIVERGENCE=request.estimator,
        REST=request.rest,
        PICKS=picked.shape[1],
        TOP=request.top_width(),
        **_BUCKET_TILE,
    )


def bucket_scores(request: Request, *, picked: Tensor, saved: Tensor) -> BucketScores:
    scores = empty_bucket_scores(picked)
    upstream = Upstream(logprobs=None, entropy=None, kl=None)
    _on_buckets(request, picked=picked, saved=saved, upstream=upstream, **scores._asdict())
    return scores


def bucket_grads(request: Request, *, picked: Tensor, saved: Tensor, upstream: Upstream) -> BucketGrads:
    grads = empty_bucket_grads(picked)
    results = {f"grad_{name}": tensor for name, tensor in grads._asdict().items()}
    _on_buckets(request, picked=picked, saved=saved, upstream=upstream, **results)
    return grads
