"""Run a forward pass that the job wouldn't run without us, so that the job can't tell."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.nn import Module

from megatron_kl._support import patched
from megatron_kl.mcore import core

_LARGEST_COUNTER = 1 << 20  # elements; a larger buffer is a table or a weight, and not worth a copy
# These serve a backward pass, and plan by the passes that they see. Each has the value that switches it off.
_FOR_BACKWARD = {
    "fine_grained_activation_offloading": False,
    "cpu_offloading": False,
    "moe_paged_stash": False,
    "cuda_graph_impl": "none",
}


@contextlib.contextmanager
def state_restored(modules: Sequence[Module]) -> Iterator[None]:
    """Afterwards the modules' attributes, small buffers and queues of replayed routes are as they were.

    State isn't looked for by name, so this covers qk_clip's largest logits and a custom layer's counters alike.
    """
    namespaces = [vars(module) for module in modules] + [module._buffers for module in modules if module._buffers]
    saved = [(namespace, dict(namespace)) for namespace in namespaces]
    for replay in _router_replays(modules):
        copied = {name: list(value) if isinstance(value, list) else value for name, value in vars(replay).items()}
        saved.append((vars(replay), copied))
    counters = [buffer.data for module in modules for buffer in module._buffers.values() if _may_count(buffer)]
    counts = [counter.clone() for counter in counters]
    try:
        yield
    finally:
        for namespace, before in saved:
            namespace.clear()
            namespace.update(before)
        for counter, count in zip(counters, counts, strict=True):
            counter.copy_(count)


def _router_replays(modules: Sequence[Module]) -> list[Any]:
    return [replay for module in modules if (replay := vars(module).get("router_replay")) is not None]


def _may_count(buffer: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_COUNTER and buffer.is_contiguous()


@contextlib.contextmanager
def routing_freely(modules: Sequence[Module]) -> Iterator[None]:
    """Replayed routes are the policy's, so a reference chooses its own experts."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if vars(module).get("router_replay") is not None:
                stack.enter_context(patched(module, router_replay=None))
        yield


@contextlib.contextmanager
def forward_alone(modules: Sequence[Module], config: Any) -> Iterator[None]:
    """Run with no gradient, nothing that Megatron prepares for one, and no entry in its logs."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        switches = {name: off for name, off in _FOR_BACKWARD.items() if getattr(config, name, off) != off}
        if switches:
            stack.enter_context(patched(config, **switches))
            for module in modules:
                stack.enter_context(patched(module, **_without_offloading(module)))
        for unlogged in _unlogged(config):
            stack.enter_context(unlogged)
        yield


def _without_offloading(module: Module) -> dict[str, Any]:
    """Layers copy these settings from the config as they are built."""
    changes: dict[str, Any] = {
        name: False for name, value in vars(module).items() if name.startswith("offload_") and value is True
    }
    if "offload_context" in vars(module):
        changes["offload_context"] = contextlib.nullcontext()
    return changes


def _unlogged(config: Any) -> Iterator[contextlib.AbstractContextManager[Any]]:
    """Silence the logs that a pass without gradients would write to. megatron-core 0.16 has only the first."""
    if config.mtp_num_layers:
        yield patched(core("transformer.multi_token_prediction").MTPLossLoggingHelper, tracker={})
    if observation := sys.modules.get("megatron.core.tensor_observation"):
        yield observation.suspend_tensor_observations()
    tracing = sys.modules.get("megatron.core.transformer.moe.router_trace")
    if tracing and tracing.get_moe_router_tracer() is not None:
        yield patched(tracing.get_moe_router_tracer(), _stopped=True)
