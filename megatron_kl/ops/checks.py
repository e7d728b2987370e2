"""Check the arguments of `score` from their shapes and dtypes alone, so that the host never waits for a device."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatron_kl._support import check_integer, check_temperature, first_that_applies
from megatron_kl.distributed import groups
from megatron_kl.ops.divergences import (
    DEFAULT_BETA,
    RESTS,
    REVERSE_KL,
    SAMPLED_REST,
    at_beta,
    canonical_estimator,
    check_options,
    has_beta,
    is_dense,
)
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.registry import check_backend_name
from megatron_kl.ops.request import Request

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A cap, its inverse and x / c all have to be normal numbers in fp32.
_LEAST_CAP = 1e-18
_MOST_CAP = 1e18
_COARSE_TAIL = (
    "ref_top_logprobs are in half precision, so their rounding hides any tail below about 1e-3. "
    "Keep them in fp32, or pass rest='renormalize'."
)
KEEP_SETS_HIDE_THE_REST = (
    "a sampled rest can't go with keep sets: the tokens outside a set are never sampled, so their part of the KL would "
    "be lost. Sample without top-p and top-k, or take the rest as 'tail'."
)
_DETACHED = (
    "The reference requires a gradient, but none flows to it: only the policy is trained. For KL(reference || policy), "
    "pass estimator='forward' and don't swap the arguments. Otherwise, detach the reference."
)


class SourceSummary(NamedTuple):
    """The checks need to know this much of the logits, however they are given."""

    width: int  # of this rank's shard
    policy: tuple[Tensor, ...]
    reference: tuple[Tensor, ...]  # empty without a dense reference
    reference_arguments: str  # how the caller gives a dense reference


def check_operand(name: str, tensor: Tensor, labels: Tensor) -> None:
    """Raise unless `tensor` can go into a kernel beside `labels`."""
    if not isinstance(tensor, Tensor) or not isinstance(labels, Tensor):
        raise ValueError(f"{name} and labels must be tensors, got {type(tensor).__name__} and {type(labels).__name__}")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} must have dtype float32, bfloat16 or float16, got {tensor.dtype}")
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}: its last dimension is missing or empty")
    if tensor.device != labels.device:
        raise ValueError(f"{name} is on device {tensor.device}, but labels is on {labels.device}")


def check_reference_width(width: int, *, problem: str, vocab_size: int | None, group: groups.Group) -> None:
    """Refuse a dense reference that isn't as wide as the policy, as `problem` says, unless only padding differs."""
    if groups.size(group) > 1:
        raise ValueError(f"{problem}. Under tensor parallelism their shards must line up.")
    if vocab_size is None:
        raise ValueError(f"{problem}. If only their padding differs, pass the true vocab_size.")
    if width < check_integer("vocab_size", vocab_size):
        raise ValueError(f"{problem}, and vocab_size is {vocab_size}. Do they have the same tokenizer?")


def _has_coarse_tail(ref_top_logprobs: Tensor | None, *, rest: str) -> bool:
    return rest == "tail" and ref_top_logprobs is not None and ref_top_logprobs.element_size() < 4


def check_tail(ref_top_logprobs: Tensor | None, *, estimator: str, jsd_beta: float, rest: str) -> None:
    """Refuse a tail in half precision for the reverse KL, which has no bound where rounding takes the tail away."""
    if _has_coarse_tail(ref_top_logprobs, rest=rest) and at_beta(estimator, jsd_beta) == REVERSE_KL:
        raise ValueError(_COARSE_TAIL)


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def check_inputs(request: Request) -> None:
    """Raise unless each per-token input fits the labels."""
    labels = request.labels
    _check_ids("labels", labels, labels)
    check_like("mask", request.mask, "labels", labels, floating=False)
    check_like("ref_logprobs", request.ref_logprobs, "labels", labels)
    check_like("old_logprobs", request.old_logprobs, "labels", labels)
    check_like("temperature", request.temperatures, "labels", labels)
    check_like("domain_ids", request.domain_ids, "labels", labels, floating=False)
    check_like("kl_weights", request.kl_weights, "labels", labels, floating=False)
    if request.temperatures is not None and request.temperatures.requires_grad:
        raise ValueError("no gradient flows to temperature: detach it")
    if (request.ref_top_ids is None) != (request.ref_top_logprobs is None):
        raise ValueError("ref_top_ids and ref_top_logprobs go together")
    if (request.keep_ids is None) != (request.keep_offsets is None):
        raise ValueError("keep_ids and keep_offsets go together")
    if request.ids is not None:
        _check_ids_of_each_token("ids", request.ids, labels)
    if request.ref_top_ids is not None:
        _check_ids_of_each_token("ref_top_ids", request.ref_top_ids, labels)
        check_like("ref_top_logprobs", request.ref_top_logprobs, "ref_top_ids", request.ref_top_ids)
        if request.ref_top_ids.shape[-1] == 0:
            raise ValueError("ref_top_ids has no ids: its last dimension is empty")
    if request.keep_ids is not None and request.keep_offsets is not None:
        _check_keep_sets(request.keep_ids, request.keep_offsets, labels)


def _check_ids(name: str, ids: Tensor, labels: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(ids).__name__}")
    if ids.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"{name} must have dtype int64 or int32, got {ids.dtype}")
    if ids.device != labels.device:
        raise ValueError(f"{name} is on device {ids.device}, but labels is on {labels.device}")


def _check_ids_of_each_token(name: str, ids: Tensor, labels: Tensor) -> None:
    _check_ids(name, ids, labels)
    if ids.dim() != labels.dim() + 1 or ids.shape[:-1] != labels.shape:
        raise ValueError(f"{name} has shape {tuple(ids.shape)}, but must be labels' {tuple(labels.shape)} and K")


def _check_keep_sets(ids: Tensor, offsets: Tensor, labels: Tensor) -> None:
    _check_ids("keep_ids", ids, labels)
    _check_ids("keep_offsets", offsets, labels)
    if ids.dim() != 1:
        raise ValueError(f"keep_ids must be flat, got shape {tuple(ids.shape)}")
    if offsets.shape != (labels.numel() + 1,):
        raise ValueError(
            f"keep_offsets has shape {tuple(offsets.shape)}, "
            f"but {labels.numel()} labels need {labels.numel() + 1} offsets"
        )


def check_options_fit(
    request: Request, source: SourceSummary, *, vocab_size: int | None, group: groups.Group
) -> Request:
    """Check the options, and return the request with those that a kernel on this rank's shard takes."""
    check_backend_name("backend", request.backend)
    check_temperature("temperature", request.temperature)
    for name, cap in {"softcap": request.softcap, "ref_softcap": request.ref_softcap}.items():
        if cap is not None and not (isinstance(cap, int | float) and _LEAST_CAP <= cap <= _MOST_CAP):
            raise ValueError(f"{name} must be None, or a number from {_LEAST_CAP:g} to {_MOST_CAP:g}, got {cap!r}")
    columns = source.width * groups.size(group)
    vocab_size = columns if vocab_size is None else check_integer("vocab_size", vocab_size)
    if vocab_size > columns:
        raise ValueError(
            f"vocab_size is {vocab_size}, but {groups.size(group)} shard(s) of {source.width} columns hold only "
            f"{columns}. Is tp_group missing?"
        )
    top_k = None if request.top_k is None else check_integer("top_k", request.top_k)
    if top_k is not None and top_k > vocab_size:
        raise ValueError(f"top_k is {top_k}, but the vocabulary has only {vocab_size} tokens")
    estimator = _checked_estimator(request, source)

    reference_wants_gradient = wants_gradient(request.ref_logprobs, request.ref_top_logprobs, *source.reference)
    if reference_wants_gradient and not wants_gradient(*source.policy):
        raise ValueError(_DETACHED)
    has_other_beta = request.jsd_beta != DEFAULT_BETA
    notices = {
        _DETACHED: reference_wants_gradient,
        _COARSE_TAIL: _has_coarse_tail(request.ref_top_logprobs, rest=request.rest),
        "jsd_beta has no effect without estimator='jsd'.": has_other_beta and not has_beta(request.estimator),
        "rest has no effect without ref_top_ids.": request.rest != RESTS[0] and request.ref_top_ids is None,
    }
    return request._replace(
        temperature=float(request.temperature),
        softcap=None if request.softcap is None else float(request.softcap),
        ref_softcap=None if request.ref_softcap is None else float(request.ref_softcap),
        entropy=bool(request.entropy),
        estimator=estimator,
        jsd_beta=float(request.jsd_beta),
        top_k=top_k,
        vocab_size=vocab_size,
        start=groups.rank(group) * source.width,
        notice=first_that_applies(notices),
    )


def _checked_estimator(request: Request, source: SourceSummary) -> str | None:
    """Return its canonical name, or None without a reference. Raise unless it goes with the kind of reference."""
    estimator = cast(str, request.estimator)
    check_options(estimator, jsd_beta=request.jsd_beta, rest=request.rest)
    arguments = source.reference_arguments
    has_logits = len(source.reference) > 0
    has_top_k = request.ref_top_ids is not None
    has_logprobs = request.ref_logprobs is not None
    if request.ref_softcap is not None and not has_logits:
        raise ValueError(f"ref_softcap caps the reference's logits, so it needs {arguments}")
    if has_logits and has_top_k:
        raise ValueError(f"there is one reference: pass {arguments} or ref_top_ids, and not both")
    if request.rest == SAMPLED_REST:
        _check_sampled_rest(request)
        return REVERSE_KL
    dense = is_dense(estimator)
    if not dense and (has_logits or has_top_k):
        raise ValueError(
            f"estimator={estimator!r} is sampled, so it goes with ref_logprobs. estimator={REVERSE_KL!r} goes with "
            f"{arguments}, or with ref_top_ids and ref_top_logprobs, and so do 'forward' and 'jsd'."
        )
    if dense and (has_logprobs or not (has_logits or has_top_k)):
        raise ValueError(
            f"estimator={canonical_estimator(estimator)!r} goes with {arguments}, or with ref_top_ids and "
            "ref_top_logprobs, and a sampled estimator with ref_logprobs"
        )
    if request.old_logprobs is not None and not has_logprobs:
        raise ValueError("old_logprobs weights a sampled estimator, so it needs ref_logprobs")
    check_tail(request.ref_top_logprobs, estimator=estimator, jsd_beta=request.jsd_beta, rest=request.rest)
    return at_beta(estimator, request.jsd_beta) if dense or has_logprobs else None


def _check_sampled_rest(request: Request) -> None:
    if request.ref_top_ids is None:
        raise ValueError("rest='sampled' needs a top-k reference: ref_top_ids and ref_top_logprobs")
    if request.ref_logprobs is None:
        raise ValueError("rest='sampled' needs ref_logprobs, the reference's logprobs of the labels")
    if request.old_logprobs is None:
        raise ValueError(
            "rest='sampled' gives a KL only on labels that were sampled, so it needs old_logprobs, the logprobs with "
            "which they were drawn"
        )
    if request.keep_ids is not None:
        raise ValueError(KEEP_SETS_HIDE_THE_REST)
