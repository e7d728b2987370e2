"""The contract's steps on the chosen back end, as operators that torch.compile treats as opaque."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from megatron_kl._support import require
from megatron_kl.ops import groups
from megatron_kl.ops.kernels import torch_backend
from megatron_kl.ops.kernels.contract import FULL_STATS, SAMPLED_STATS, SAVED, Backend, Merged, Targets

F = TypeVar("F", bound=Callable[..., Any])

_TARGETS = (
    "Tensor labels, Tensor? mask, Tensor? temperatures, float temperature, SymInt start, SymInt vocab_size, "
    "str? estimator, bool entropy, str backend"
)
UPSTREAM = "Tensor saved, Tensor? grad_logprobs, Tensor? grad_entropy, Tensor? grad_kl"


def operator(arguments: str, returns: str, fake: Callable[..., Any]) -> Callable[[F], F]:
    """Register `function(targets, ...)` as torch.ops.megatron_kl.<its name>, with `targets` spelt out.

    Eager calls go straight to the function: the dispatcher would cost as much as a small kernel.
    """

    def decorate(function: F) -> F:
        def packed(callee: Callable[..., Any]) -> Callable[..., Any]:
            fields = len(Targets._fields)
            return lambda *args: callee(Targets(*args[:fields]), *args[fields:])

        schema = f"({_TARGETS}, {arguments}) -> {returns}"
        name = f"megatron_kl::{function.__name__}"
        op = torch.library.custom_op(name, packed(function), mutates_args=(), schema=schema)
        op.register_fake(packed(fake))

        @functools.wraps(function)
        def call(targets: Targets, *args: Any) -> Any:
            return op(*targets, *args) if torch.compiler.is_compiling() else function(targets, *args)

        return cast(F, call)

    return decorate


def backend_for(targets: Targets) -> Backend:
    return backend_named(targets.backend, targets.labels.device)


def backend_named(name: str, device: torch.device) -> Backend:
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return torch_backend
    require("triton", "triton")
    from megatron_kl.ops.kernels import triton_backend

    if device.type != "cuda" and not triton_backend.INTERPRETED:
        raise RuntimeError(
            f"backend='triton' needs CUDA tensors, got {device.type} ones. Use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported."
        )
    return triton_backend


def check_values(targets: Targets) -> None:
    """Refuse labels outside the vocabulary and temperatures that aren't positive, with no host sync on a GPU."""
    if not targets.labels.is_cpu and backend_for(targets) is not torch_backend:
        return  # the merge kernel asserts both
    checks = [
        (
            targets.labels,
            (targets.labels >= 0) & (targets.labels.long() < targets.vocab_size),
            f"a label is outside the vocabulary of {targets.vocab_size} tokens (mask it, or set it to -100)",
        )
    ]
    if (temperatures := targets.temperatures) is not None:
        checks.append(
            (temperatures, (temperatures > 0) & temperatures.isfinite(), "a temperature is not finite and > 0")
        )
    for values, good, message in checks:
        bad = targets.live() & ~good
        if not bad.is_cpu:
            torch._assert_async(~bad.any(), message)
        elif bad.any():
            raise ValueError(f"{message}: got {values[bad][0].item()}")


def empty_stats(targets: Targets, exact: bool) -> Tensor:
    return targets.labels.new_empty(
        FULL_STATS if exact else SAMPLED_STATS, targets.labels.shape[0], dtype=torch.float32
    )


@operator("Tensor logits, Tensor? ref_logits", "Tensor", lambda targets, _, ref: empty_stats(targets, ref is not None))
def shard_stats(targets: Targets, logits: Tensor, ref_logits: Tensor | None) -> Tensor:
    check_values(targets)
    return backend_for(targets).shard_stats(targets, logits, ref_logits)


def _fake_merge(targets: Targets, stats: Tensor, *_: object) -> Merged:
    rows = stats.shape[2]
    logprobs, entropy, kl = (stats.new_empty(rows) for _ in range(3))
    return logprobs, entropy, kl, stats.new_empty(rows, dtype=torch.bool), stats.new_empty(SAVED, rows)


@operator("Tensor stats, Tensor? ref_logprobs, Tensor? old", "(Tensor, Tensor, Tensor, Tensor, Tensor)", _fake_merge)
def merge_stats(targets: Targets, stats: Tensor, ref_logprobs: Tensor | None, old: Tensor | None) -> Merged:
    return backend_for(targets).merge(targets, stats, ref_logprobs, old)


def gather_and_merge(
    targets: Targets, stats: Tensor, ref_logprobs: Tensor | None, old: Tensor | None, group: groups.Group
) -> Merged:
    """The forward pass's one collective, and the merge of what it brings."""
    return merge_stats(targets, groups.all_gather(stats[None], group), ref_logprobs, old)


@operator(f"Tensor logits, Tensor? ref_logits, {UPSTREAM}", "Tensor", lambda _, logits, *rest: torch.empty_like(logits))
def shard_grad(targets: Targets, logits: Tensor, ref_logits: Tensor | None, saved: Tensor, *grads: Any) -> Tensor:
    out = torch.empty_like(logits)
    backend_for(targets).shard_grad(targets, out, logits, ref_logits, saved, *grads)
    return out
