"""The contract on Triton: one launch for each of its steps."""

import contextlib
import dataclasses
import math
from typing import Any

import torch
import triton
from torch import Tensor

from megatron_kl.ops.kernels import per_token
from megatron_kl.ops.kernels import triton_kernels as kernels
from megatron_kl.ops.kernels.contract import Merged, Upstream, empty_merged, empty_mixture, empty_stats
from megatron_kl.ops.request import Request

INTERPRETED = not isinstance(kernels.stats_kernel, triton.JITFunction)
_MERGE_ROWS = 128
# The merge kernel has these formulas. Any other divergence is merged in plain torch, with more launches.
_FUSED = (None, "k1", "k2", "k3", "low_var_kl", "abs", "full", "forward", "jsd")
_MOST_OMITTING = 32  # logits of a thread in a step, where each has a bit that says whether it is omitted


@dataclasses.dataclass
class Tiling:
    """A program's warps and a thread's bytes in a step are fixed, because autotuning would rerun in-place writes."""

    warps: int = 4
    thread_bytes: int = 64

    def block(self, logits: Tensor, *, with_reference: bool) -> int:
        """Columns in a step: at least 8 for each thread, and no more than a narrow shard has."""
        inputs = 2 if with_reference else 1
        per_thread = self.thread_bytes // (logits.element_size() * inputs)
        return max(256 * self.warps, min(32 * self.warps * per_thread, triton.next_power_of_2(logits.shape[2])))


STATS_TILING = Tiling()
GRAD_TILING = Tiling()


def _launch(kernel: Any, *, programs: int, **arguments: Any) -> None:
    if programs:
        # Triton launches on the current device, wherever the tensors are.
        labels = arguments["labels"]
        with torch.cuda.device(labels.device) if labels.is_cuda else contextlib.nullcontext():
            kernel[(programs,)](enable_fp_fusion=True, **arguments)


def _matrices(**tensors: Tensor) -> dict[str, Any]:
    """Return each tensor with its strides. The rows' are in units of ALIGN: 8, 4, 2 or 1, whichever divides all."""
    strides = {}
    for name, tensor in tensors.items():
        strides[f"{name}_outer"] = tensor.stride(0) if tensor.shape[0] > 1 else 0
        strides[f"{name}_inner"] = tensor.stride(1) if tensor.shape[1] > 1 else 0
    align = math.gcd(8, *strides.values())
    return {
        **tensors,
        **{name: stride // align for name, stride in strides.items()},
        **{f"{name.upper()}_STRIDE": tensor.stride(2) for name, tensor in tensors.items()},
        "ALIGN": align,
    }


def _per_token(request: Request) -> dict[str, Any]:
    return {
        "labels": request.labels,
        "mask": request.mask,
        "temperatures": request.temperatures,
        "inverse": 1 / request.temperature,
    }


def _shard(request: Request, logits: Tensor, ref_logits: Tensor | None) -> dict[str, Any]:
    _, inner, width = logits.shape
    return {
        "inner": inner,
        "start": request.start,
        "softcap": request.softcap,
        "ref_softcap": request.ref_softcap,
        "WIDTH": width,
        "R_WIDTH": width if ref_logits is None else ref_logits.shape[2],
        "VALID": request.columns(width),
    }


def shard_stats(request: Request, *, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    stats = empty_stats(request)
    lanes = 32 * STATS_TILING.warps
    vector = 16 // logits.element_size()
    block = STATS_TILING.block(logits, with_reference=ref_logits is not None)
    if request.omitted is not None:
        block = min(block, lanes * _MOST_OMITTING)
    _launch(
        kernels.stats_kernel,
        programs=len(request.labels),
        stats=stats,
        rows=len(request.labels),
        **_matrices(x=logits, r=logits if ref_logits is None else ref_logits),
        **_per_token(request),
        **_shard(request, logits, ref_logits),
        omitted=request.omitted,
        omitted_width=None if request.omitted is None else request.omitted.shape[1],
        NAMES=" ".join(request.statistics()),
        ENTROPY=request.entropy,
        TERM=request.term() or "",
        LANES=lanes,
        VECTOR=vector,
        UNROLL=block // (lanes * vector),
        num_warps=STATS_TILING.warps,
    )
    return stats


def merge(request: Request, *, stats: Tensor) -> Merged:
    base = request.estimator and request.estimator.removesuffix("+")
    if base not in _FUSED:
        return per_token.merge(request, stats=stats)
    shards, count, rows = stats.shape
    merged = empty_merged(request, stats)
    _launch(
        kernels.merge_kernel,
        programs=triton.cdiv(rows, _MERGE_ROWS),
        **{f"{name}_out": tensor for name, tensor in merged._asdict().items()},
        stats=stats,
        **_per_token(request),
        ref_logprobs=request.ref_logprobs,
        old_logprobs=request.old_logprobs,
        rows=rows,
        vocab_size=request.vocab_size,
        NAMES=" ".join(request.statistics()),
        COUNT=count,
        SHARDS=shards,
        PADDED_SHARDS=triton.next_power_of_2(shards),
        ENTROPY=request.entropy,
        BASE=base or "",
        TERM=request.term() or "",
        PLUS=base != request.estimator,
        BLOCK=_MERGE_ROWS,
        debug=True,  # without it, Triton drops the kernel's assertions
    )
    return merged


def _shares(request: Request) -> dict[str, float | None]:
    if request.term() != "mixture":
        return {"ref_share": None, "policy_share": None}
    return {"ref_share": request.jsd_beta, "policy_share": 1 - request.jsd_beta}


def shard_mixture(request: Request, *, logits: Tensor, ref_logits: Tensor, saved: Tensor) -> Tensor:
    sums = empty_mixture(request)
    _launch(
        kernels.mixture_kernel,
        programs=len(request.labels),
        sums=sums,
        rows=len(request.labels),
        **_matrices(x=logits, r=ref_logits),
        **_per_token(request),
        **_shard(request, logits, ref_logits),
        **_shares(request),
        saved=saved,
        saved_stride=saved.stride(0),
        BLOCK=STATS_TILING.block(logits, with_reference=True),
        num_warps=STATS_TILING.warps,
    )
    return sums


def shard_grad(
    request: Request, *, out: Tensor, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, upstream: Upstream
) -> None:
    block = GRAD_TILING.block(logits, with_reference=ref_logits is not None)
    grads: dict[str, Any] = {}
    for name, grad in upstream._asdict().items():
        grads[f"grad_{name}"] = grad
        grads[f"{name}_stride"] = 0 if grad is None else grad.stride(0)  # the gradient of a sum is one expanded number
    _launch(
        kernels.grad_kernel,
        programs=len(request.labels) * triton.cdiv(logits.shape[2], block),
        **_matrices(out=out, x=logits, r=logits if ref_logits is None else ref_logits),
        **_per_token(request),
        **_shard(request, logits, ref_logits),
        **_shares(request),
        saved=saved,
        saved_stride=saved.stride(0),
        **grads,
        TERM=request.term() or "",
        BLOCK=block,
        num_warps=GRAD_TILING.warps,
    )
