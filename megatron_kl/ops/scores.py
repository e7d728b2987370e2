"""What `score_logits` and `score_hidden` share: their result, and the checks of their per-token arguments."""

import dataclasses

import torch
from torch import Tensor

from megatron_kl._support import check_integer
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import REVERSE_KL, canonical_estimator, is_dense
from megatron_kl.ops.estimators import check_like
from megatron_kl.ops.kernels.contract import Targets
from megatron_kl.ops.kernels.registry import check_backend_name

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A cap, its inverse and x / c all have to be normal numbers in fp32.
_LEAST_CAP = 1e-18
_MOST_CAP = 1e18


@dataclasses.dataclass(frozen=True)
class Scores:
    """Per-token results, in the labels' shape: fp32, 0 where masked, and equal on all tensor-parallel ranks."""

    logprobs: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    mask: Tensor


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


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().reshape(-1).contiguous()


def make_targets(
    labels: Tensor,
    width: int,
    *,
    ref_logprobs: Tensor | None,
    old_logprobs: Tensor | None,
    has_dense_reference: bool,
    dense_arguments: str,
    estimator: str,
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
    elif not 0 < temperature < float("inf"):
        raise ValueError(f"temperature must be a finite number > 0, got {temperature!r}")

    for name, cap in {"softcap": softcap, "ref_softcap": ref_softcap}.items():
        if cap is not None and not (isinstance(cap, int | float) and _LEAST_CAP <= cap <= _MOST_CAP):
            raise ValueError(f"{name} must be None, or a number from {_LEAST_CAP:g} to {_MOST_CAP:g}, got {cap!r}")
    if ref_softcap is not None and not has_dense_reference:
        raise ValueError(f"ref_softcap caps the reference's logits, so it needs {dense_arguments}")

    estimator = canonical_estimator(estimator)
    dense = is_dense(estimator)
    if dense != has_dense_reference or (dense and ref_logprobs is not None):
        raise ValueError(
            f"estimator={estimator if dense else REVERSE_KL!r} goes with {dense_arguments}, "
            "and a sampled estimator with ref_logprobs"
        )
    if old_logprobs is not None and ref_logprobs is None:
        raise ValueError("old_logprobs weights a sampled estimator, so it needs ref_logprobs")

    return Targets(
        labels=labels.reshape(-1).contiguous(),
        vocab_size=columns if vocab_size is None else int(vocab_size),
        start=groups.rank(tp_group) * width,
        mask=_flat(mask),
        temperatures=temperatures,
        temperature=float(temperature),
        softcap=None if softcap is None else float(softcap),
        ref_softcap=None if ref_softcap is None else float(ref_softcap),
        ref_logprobs=_flat(ref_logprobs),
        old_logprobs=_flat(old_logprobs),
        estimator=estimator if dense or ref_logprobs is not None else None,
        entropy=bool(entropy),
        backend=backend,
    )


def make_scores(
    targets: Targets, shape: torch.Size, *, logprobs: Tensor, entropy: Tensor, kl: Tensor, live: Tensor
) -> Scores:
    return Scores(
        logprobs=logprobs.view(shape),
        entropy=entropy.view(shape) if targets.entropy else None,
        kl=kl.view(shape) if targets.estimator else None,
        mask=live.view(shape),
    )
