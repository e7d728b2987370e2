"""The contract on Triton: one launch for each of its three steps."""

import contextlib
import dataclasses
import math
from typing import Any

import torch
import triton
from torch import Tensor

from megatron_kl.ops.kernels import triton_kernels as kernels
from megatron_kl.ops.kernels.contract import FULL_STATS, SAMPLED_STATS, SAVED, Merged, Targets

INTERPRETED = not isinstance(kernels.stats_kernel, triton.JITFunction)
_MERGE_ROWS = 128


@dataclasses.dataclass
class Tiling:
    """A program's warps, and the bytes that a thread reads in a step. Fixed: autotuning would rerun in-place writes."""

    warps: int = 4
    thread_bytes: int = 64

    def block(self, logits: Tensor, inputs: int) -> int:
        """Columns in a step: at least 8 for each thread, and no more than a narrow shard has."""
        per_thread = self.thread_bytes // (logits.element_size() * inputs)
        return max(256 * self.warps, min(32 * self.warps * per_thread, triton.next_power_of_2(logits.shape[2])))


STATS_TILING, GRAD_TILING = Tiling(), Tiling()


def _launch(kernel: Any, programs: int, first: Tensor, *args: object, **options: object) -> None:
    if programs:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            kernel[(programs,)](first, *args, enable_fp_fusion=True, **options)


def _alignment(*tensors: Tensor) -> int:
    """The largest of 8, 4, 2 and 1 that divides every row's offset."""
    return math.gcd(8, *(t.stride(dim) for t in tensors for dim in (0, 1) if t.shape[dim] > 1))


def _rows(tensor: Tensor, align: int) -> tuple[Tensor, int, int]:
    outer, inner = (tensor.stride(dim) // align if tensor.shape[dim] > 1 else 0 for dim in (0, 1))
    return tensor, outer, inner


def _per_token(targets: Targets) -> tuple[Tensor, Tensor | None, Tensor | None, float]:
    return targets.labels, targets.mask, targets.temperatures, 1 / targets.temperature


def shard_stats(targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    rows, (_, inner, width) = len(targets.labels), logits.shape
    exact, ref = ref_logits is not None, logits if ref_logits is None else ref_logits
    stats = logits.new_empty(FULL_STATS if exact else SAMPLED_STATS, rows, dtype=torch.float32)
    align, lanes, vector = _alignment(logits, ref), 32 * STATS_TILING.warps, 16 // logits.element_size()
    unroll = STATS_TILING.block(logits, 1 + exact) // (lanes * vector)
    _launch(
        kernels.stats_kernel, rows, stats, *_rows(logits, align), *_rows(ref, align), *_per_token(targets),
        rows, inner, targets.start,
        X_STRIDE=logits.stride(2), R_STRIDE=ref.stride(2), ALIGN=align, WIDTH=width, VALID=targets.columns(width),
        ENTROPY=targets.entropy, EXACT=exact,
        LANES=lanes, VECTOR=vector, UNROLL=unroll, num_warps=STATS_TILING.warps,
    )  # fmt: skip
    return stats


def merge(targets: Targets, stats: Tensor, ref_logprobs: Tensor | None, old: Tensor | None) -> Merged:
    shards, _, rows = stats.shape
    logprobs, entropy, kl = (stats.new_empty(rows) for _ in range(3))
    live, saved = stats.new_empty(rows, dtype=torch.bool), stats.new_empty(SAVED, rows)
    estimator = targets.estimator or ""
    _launch(
        kernels.merge_kernel, triton.cdiv(rows, _MERGE_ROWS), logprobs, entropy, kl, live, saved, stats,
        *_per_token(targets), ref_logprobs, old, rows, targets.vocab_size,
        SHARDS=shards, PADDED_SHARDS=triton.next_power_of_2(shards), ENTROPY=targets.entropy,
        BASE=estimator.removesuffix("+"), PLUS=estimator.endswith("+"), BLOCK=_MERGE_ROWS,
        debug=True,  # without it, Triton drops the kernel's assertions
    )  # fmt: skip
    return logprobs, entropy, kl, live, saved


def shard_grad(
    targets: Targets,
    out: Tensor,
    logits: Tensor,
    ref_logits: Tensor | None,
    saved: Tensor,
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
    grad_kl: Tensor | None,
) -> None:
    _, inner, width = logits.shape
    ref = logits if ref_logits is None else ref_logits
    align, block = _alignment(out, logits, ref), GRAD_TILING.block(logits, 1 + (ref_logits is not None))
    # With their strides, because the gradient of a sum is one expanded number.
    upstream = [x for g in (grad_logprobs, grad_entropy, grad_kl) for x in (g, 0 if g is None else g.stride(0))]
    _launch(
        kernels.grad_kernel, len(targets.labels) * triton.cdiv(width, block),
        *_rows(out, align), *_rows(logits, align), *_rows(ref, align), *_per_token(targets),
        inner, targets.start, saved, saved.stride(0), *upstream,
        O_STRIDE=out.stride(2), X_STRIDE=logits.stride(2), R_STRIDE=ref.stride(2), ALIGN=align,
        WIDTH=width, VALID=targets.columns(width), EXACT=ref_logits is not None, BLOCK=block,
        num_warps=GRAD_TILING.warps,
    )  # fmt: skip
