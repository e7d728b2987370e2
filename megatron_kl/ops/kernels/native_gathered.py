"""The gathered ids' contract on CPUs: it runs in native_gathered.c, on torch's threads."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from megatron_kl._limits import MAX_PROBABILITY_SUM
from megatron_kl.ops import buckets
from megatron_kl.ops.divergences import RESTS
from megatron_kl.ops.kernels import native_build
from megatron_kl.ops.kernels.contract import SAVED, Upstream, by_name
from megatron_kl.ops.kernels.gathered_contract import (
    BUCKET_DIVERGENCES,
    SET_STATISTICS,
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
from megatron_kl.ops.kernels.native_backend import _Coefficients, _fields, _matrix, _Statistics, _Struct
from megatron_kl.ops.kernels.per_token import gradient_coefficients
from megatron_kl.ops.request import Request


class _Tokens(_Struct):
    _fields_ = (
        *_fields(ctypes.c_int64, "rows", "inner", "per_token", "top", "start", "columns", "vocab_size", "threads"),
        *_fields(ctypes.c_void_p, "live", "labels", "inverse_temperature", "ref_logprobs"),
        *_fields(ctypes.c_void_p, "picks", "in_set", "spans", "set_ids"),
        *_fields(ctypes.c_double, "softcap", "ref_softcap", "beta"),
    )


class _Given(_Struct):
    _fields_ = (
        *_fields(ctypes.c_void_p, "picks", "keep_ids", "keep_offsets", "marks", "culprits"),
        *_fields(ctypes.c_int64, "count", "id_size"),
        *_fields(ctypes.c_double, "most_mass"),
    )


class _Head(_Struct):
    _fields_ = (*_fields(ctypes.c_void_p, "rows"), *_fields(ctypes.c_int64, "hidden_size"))


class _Buckets(_Struct):
    _fields_ = (
        *_fields(ctypes.c_void_p, "picked", "maximum", "log_total", "entropy"),
        *_fields(ctypes.c_int64, "divergence", "rest"),
        *_fields(ctypes.c_double, "floor", "lost_tail", "rounding"),
    )


class _BucketScores(_Struct):
    _fields_ = _fields(ctypes.c_void_p, *BucketScores._fields)


class _BucketGrads(_Struct):
    _fields_ = _fields(ctypes.c_void_p, *BucketGrads._fields)


class _Upstream(_Struct):
    _fields_ = _fields(ctypes.c_void_p, *Upstream._fields)


def _call(name: str, *arguments: Any) -> None:
    """Call a C function. A tensor, which must be contiguous, and a struct are passed by their address."""

    def address(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return ctypes.c_void_p(argument.data_ptr())
        return ctypes.byref(argument) if isinstance(argument, _Struct) else argument

    getattr(native_build.library(), name)(*map(address, arguments))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _tokens(request: Request, *, width: int = 0, inner: int = 1) -> _Tokens:
    gathered = gathered_of(request)
    return _Tokens(
        rows=len(request.labels),
        inner=inner,
        per_token=gathered.picks.shape[1],
        top=request.top_width(),
        start=request.start,
        columns=request.columns(width),
        vocab_size=request.vocab_size,
        threads=torch.get_num_threads(),
        live=request.live(),
        labels=request.labels.long().contiguous(),
        inverse_temperature=request.inverse_temperature(),
        ref_logprobs=None if request.ref_top_logprobs is None else request.ref_top_logprobs.double().contiguous(),
        **{name: tensor.contiguous() for name, tensor in gathered._asdict().items()},
        softcap=request.softcap or 0,
        ref_softcap=request.ref_softcap or 0,
        beta=request.jsd_beta,
    )


def arrange(request: Request, *, given: Tensor) -> Arranged:
    result = empty_arranged(request=request, given=given)
    tokens = _tokens(request._replace(gathered=result.gathered))
    inputs = _Given(
        picks=given,
        keep_ids=_contiguous(request.keep_ids),
        keep_offsets=None if request.keep_offsets is None else request.keep_offsets.long().contiguous(),
        marks=given.new_zeros(tokens.threads, request.vocab_size, dtype=torch.int32),
        culprits=result.culprits,
        count=len(result.gathered.set_ids),
        id_size=0 if request.keep_ids is None else request.keep_ids.element_size(),
        most_mass=MAX_PROBABILITY_SUM,
    )
    _call("arrange_ids", tokens, inputs)
    return result


def read(request: Request, *, logits: Tensor) -> Tensor:
    values = empty_values(request)
    _call("read_entries", _tokens(request, width=logits.shape[2], inner=logits.shape[1]), _matrix(logits), values)
    return values


def write(request: Request, *, out: Tensor, values: Tensor) -> None:
    _call("write_entries", _tokens(request, width=out.shape[2], inner=out.shape[1]), _matrix(out), values)


def _head(request: Request, head: Head) -> tuple[Any, ...]:
    rows = _Head(rows=head.rows.contiguous(), hidden_size=head.weight.shape[1])
    return _tokens(request, width=len(head.weight)), rows, _matrix(head.hidden[None]), _matrix(head.weight[None])


def project(request: Request, *, head: Head) -> Tensor:
    values = empty_values(request)
    _call("project_entries", *_head(request, head), values)
    return values


def backpropagate(
    request: Request, *, head: Head, grads: Tensor, grad_hidden: Tensor | None, grad_weight: Tensor | None
) -> None:
    if grad_hidden is not None:
        _call("write_grad_hidden", *_head(request, head), grads, _matrix(grad_hidden[None]))
    if grad_weight is not None:
        ends = head.rows.new_zeros(len(head.weight) + 1)
        terms = head.rows.new_empty(len(grads), 2)
        _call("add_grad_weight", *_head(request, head), grads, _matrix(grad_weight[None]), ends, terms)


def set_stats(request: Request, *, values: Tensor, width: int) -> Tensor:
    stats = empty_set_stats(request)
    _call("set_stats", _tokens(request, width=width), values, _Statistics(**by_name(SET_STATISTICS, stats)))
    return stats


def _coefficients(request: Request, *, saved: Tensor | None, upstream: Upstream) -> _Coefficients | None:
    if saved is None:
        return None
    return _Coefficients(**gradient_coefficients(request, saved=saved, upstream=upstream)._asdict())


def entry_grads(
    request: Request, *, values: Tensor, ref_values: Tensor | None, width: int, backward: Backward
) -> Tensor:
    """The gradients take the place of `values`."""
    whole = request.for_whole_rows()
    _call(
        "entry_grads",
        _tokens(request, width=width),
        values,
        ref_values,
        whole.live(),
        _coefficients(whole, saved=backward.saved, upstream=backward.upstream),
        _coefficients(request.for_keep_sets(), saved=backward.set_saved, upstream=backward.set_upstream),
        _contiguous(backward.grad_picked),
    )
    return values


def _buckets(request: Request, *, picked: Tensor, saved: Tensor) -> _Buckets:
    others = by_name(SAVED, saved)
    return _Buckets(
        picked=picked.contiguous(),
        maximum=others["maximum"],
        log_total=others["log_total"],
        entropy=others["entropy"],
        divergence=BUCKET_DIVERGENCES.index(request.estimator),
        rest=RESTS.index(request.rest),
        floor=buckets.FLOOR,
        lost_tail=buckets.LOST_TAIL,
        rounding=buckets.ROUNDING,
    )


def bucket_scores(request: Request, *, picked: Tensor, saved: Tensor) -> BucketScores:
    scores = empty_bucket_scores(picked)
    inputs = _buckets(request, picked=picked, saved=saved)
    _call("bucket_scores", _tokens(request), inputs, _BucketScores(**scores._asdict()))
    return scores


def bucket_grads(request: Request, *, picked: Tensor, saved: Tensor, upstream: Upstream) -> BucketGrads:
    grads = empty_bucket_grads(picked)
    inputs = _buckets(request, picked=picked, saved=saved)
    seeds = _Upstream(**{name: _contiguous(grad) for name, grad in upstream._asdict().items()})
    _call("bucket_grads", _tokens(request), inputs, seeds, _BucketGrads(**grads._asdict()))
    return grads
