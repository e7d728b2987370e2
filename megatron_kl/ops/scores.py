"""What `score_logits` and `score_hidden` share: their result, and the checks of their per-token arguments."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl._support import check_integer, check_temperature, first_that_applies
from megatron_kl.distributed import groups
from megatron_kl.ops.divergences import (
    DEFAULT_BETA,
    RESTS,
    REVERSE_KL,
    at_beta,
    canonical_estimator,
    check_options,
    has_beta,
    is_dense,
)
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.kernels.registry import check_backend_name

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A cap, its inverse and x / c all have to be normal numbers in fp32.
_LEAST_CAP = 1e-18
_MOST_CAP = 1e18
_COARSE_TAIL = (
    "ref_top_logprobs are in half precision, so their rounding hides any tail below about 1e-3. "
    "Keep them in fp32, or pass rest='renormalize'."
)
_DETACHED = (
    "The reference requires a gradient, but none flows to it: only the policy is trained. For KL(reference || policy), "
    "pass estimator='forward' and don't swap the arguments. Otherwise, detach the reference."
)


@dataclasses.dataclass(frozen=True)
class Scores:
    """Per-token results, in the labels' shape: fp32, 0 where masked, and equal on all tensor-parallel ranks.

    What wasn't asked for is None. The last three have one more dimension, and `top_ids` is int64.
    """

    logprobs: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    mask: Tensor
    id_logprobs: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None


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
    """For a dense reference that isn't as wide as the policy, which `problem` says. That may be mere padding."""
    if groups.size(group) > 1:
        raise ValueError(f"{problem}. Under tensor parallelism their shards must line up.")
    if vocab_size is None:
        raise ValueError(f"{problem}. If only their padding differs, pass the true vocab_size.")
    if width < check_integer("vocab_size", vocab_size):
        raise ValueError(f"{problem}, and vocab_size is {vocab_size}. Do they have the same tokenizer?")


def _has_coarse_tail(ref_top_logprobs: Tensor | None, *, rest: str) -> bool:
    return rest == "tail" and ref_top_logprobs is not None and ref_top_logprobs.element_size() < 4


def check_tail(ref_top_logprobs: Tensor | None, *, estimator: str, jsd_beta: float, rest: str) -> None:
    """The reverse KL alone has no bound where rounding takes the reference's tail away."""
    if _has_coarse_tail(ref_top_logprobs, rest=rest) and at_beta(estimator, jsd_beta) == REVERSE_KL:
        raise ValueError(_COARSE_TAIL)


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().reshape(-1).contiguous()


def make_targets(
    labels: Tensor,
    width: int,
    *,
    ref_logprobs: Tensor | None,
    old_logprobs: Tensor | None,
    has_dense_reference: bool,
    ref_top_logprobs: Tensor | None,
    policy_wants_gradient: bool,
    reference_wants_gradient: bool,
    dense_arguments: str,
    estimator: str,
    jsd_beta: float,
    rest: str,
    top_k: int | None,
    entropy: bool,
    mask: Tensor | None,
    temperature: float | Tensor,
    softcap: float | None,
    ref_softcap: float | None,
    vocab_size: int | None,
    tp_group: groups.Group,
    backend: str,
) -> Targets:
    """Check the arguments against a shard of `width` columns, from shapes and dtypes alone."""
    check_backend_name("backend", backend)
    if labels.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"labels must have dtype int64 or int32, got {labels.dtype}")
    check_like("mask", mask, "labels", labels, floating=False)
    check_like("ref_logprobs", ref_logprobs, "labels", labels)
    check_like("old_logprobs", old_logprobs, "labels", labels)
    columns = width * groups.size(tp_group)
    if vocab_size is not None and check_integer("vocab_size", vocab_size) > columns:
        raise ValueError(
            f"vocab_size is {vocab_size}, but {groups.size(tp_group)} shard(s) of {width} columns hold only {columns}. "
            "Is tp_group missing?"
        )

    temperatures = None
    if isinstance(temperature, Tensor):
        if temperature.requires_grad:
            raise ValueError("no gradient flows to temperature: detach it")
        sizes = zip(temperature.shape, labels.shape, strict=False)
        if temperature.dim() in (0, labels.dim()) and all(size in (1, wanted) for size, wanted in sizes):
            temperature = temperature.expand(labels.shape)  # one for all, or one for each sequence
        check_like("temperature", temperature, "labels", labels)
        temperatures = _flat(temperature)
        temperature = 1.0
    else:
        check_temperature("temperature", temperature)

    for name, cap in {"softcap": softcap, "ref_softcap": ref_softcap}.items():
        if cap is not None and not (isinstance(cap, int | float) and _LEAST_CAP <= cap <= _MOST_CAP):
            raise ValueError(f"{name} must be None, or a number from {_LEAST_CAP:g} to {_MOST_CAP:g}, got {cap!r}")
    if ref_softcap is not None and not has_dense_reference:
        raise ValueError(f"ref_softcap caps the reference's logits, so it needs {dense_arguments}")

    check_options(estimator, jsd_beta=jsd_beta, rest=rest)
    dense = is_dense(estimator)
    has_top_k_reference = ref_top_logprobs is not None
    if has_dense_reference and has_top_k_reference:
        raise ValueError(f"there is one reference: pass {dense_arguments} or ref_top_ids, and not both")
    if not dense and (has_dense_reference or has_top_k_reference):
        raise ValueError(
            f"estimator={estimator!r} is sampled, so it goes with ref_logprobs. estimator={REVERSE_KL!r} goes with "
            f"{dense_arguments}, or with ref_top_ids and ref_top_logprobs, and so do 'forward' and 'jsd'."
        )
    if dense and (ref_logprobs is not None or not (has_dense_reference or has_top_k_reference)):
        raise ValueError(
            f"estimator={canonical_estimator(estimator)!r} goes with {dense_arguments}, or with ref_top_ids and "
            "ref_top_logprobs, and a sampled estimator with ref_logprobs"
        )
    vocab_size = columns if vocab_size is None else int(vocab_size)
    if top_k is not None and check_integer("top_k", top_k) > vocab_size:
        raise ValueError(f"top_k is {top_k}, but the vocabulary has only {vocab_size} tokens")
    if old_logprobs is not None and ref_logprobs is None:
        raise ValueError("old_logprobs weights a sampled estimator, so it needs ref_logprobs")

    if reference_wants_gradient and not policy_wants_gradient:
        raise ValueError(_DETACHED)
    check_tail(ref_top_logprobs, estimator=estimator, jsd_beta=jsd_beta, rest=rest)

    notices = {
        _DETACHED: reference_wants_gradient,
        _COARSE_TAIL: _has_coarse_tail(ref_top_logprobs, rest=rest),
        "jsd_beta has no effect without estimator='jsd'.": jsd_beta != DEFAULT_BETA and not has_beta(estimator),
        "rest has no effect without ref_top_ids.": rest != RESTS[0] and not has_top_k_reference,
    }
    return Targets(
        labels=labels.reshape(-1).contiguous(),
        vocab_size=vocab_size,
        start=groups.rank(tp_group) * width,
        mask=_flat(mask),
        temperatures=temperatures,
        temperature=float(temperature),
        softcap=None if softcap is None else float(softcap),
        ref_softcap=None if ref_softcap is None else float(ref_softcap),
        ref_logprobs=_flat(ref_logprobs),
        old_logprobs=_flat(old_logprobs),
        estimator=at_beta(estimator, jsd_beta) if dense or ref_logprobs is not None else None,
        entropy=bool(entropy),
        backend=backend,
        jsd_beta=float(jsd_beta),
        top_k=0 if top_k is None else int(top_k),
        notice=first_that_applies(notices),
    )
