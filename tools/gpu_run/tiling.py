"""Each Triton kernel's time for each tiling."""

import itertools
import statistics
from collections.abc import Callable

import torch

from megatron_kl._support import patched
from megatron_kl.app.bench.meters import milliseconds
from megatron_kl.ops.kernels import triton_backend as backend
from megatron_kl.ops.kernels.contract import Upstream
from megatron_kl.ops.request import Request


def _median_ms(kernel: Callable[[], object], rounds: int) -> float:
    kernel()  # compiles it
    return statistics.median(milliseconds(kernel) for _ in range(rounds))


def _sweep_shape(*, rows: int, width: int, rounds: int) -> None:
    logits = torch.randn(1, rows, width, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(logits)
    ones = logits.new_ones(rows, dtype=torch.float32)
    request = Request(labels=ones.long(), vocab_size=width, ref_logprobs=-ones, estimator="k3", entropy=True)
    upstream = Upstream(logprobs=ones, entropy=ones, kl=ones)

    def forward() -> torch.Tensor:
        return backend.shard_stats(request, logits=logits, ref_logits=None)

    saved = backend.merge(request, stats=forward()[None]).saved

    def backward() -> None:
        backend.shard_grad(request, out=out, logits=logits, ref_logits=None, saved=saved, upstream=upstream)

    for warps, thread_bytes in itertools.product((4, 8, 16), (32, 64, 128)):
        tiling = backend.Tiling(warps=warps, thread_bytes=thread_bytes)
        with patched(backend, STATS_TILING=tiling, GRAD_TILING=tiling):
            times = f"{_median_ms(forward, rounds):.3f} | {_median_ms(backward, rounds):.3f}"
        print(f"| {rows} x {width} | {warps} | {thread_bytes} | {times} |")


def sweep(*, rehearse: bool) -> None:
    print("| Rows x columns | Warps | Bytes per thread | Forward ms | Backward ms |\n|-|-|-|-|-|")
    if rehearse:
        _sweep_shape(rows=2, width=64, rounds=1)
    else:
        _sweep_shape(rows=8192, width=131072, rounds=8)
        _sweep_shape(rows=4096, width=18992, rounds=8)
