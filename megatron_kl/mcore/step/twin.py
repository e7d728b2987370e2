"""A `ref_model` of the policy's own architecture, which can therefore have the policy's noise."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules.dropout import _DropoutNd

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.modes import in_modes
from megatron_kl.mcore.model.streams import GENERATORS

_RATES = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")


def is_twin(reference: Chunks, policy: Chunks) -> bool:
    """This is a collective of the whole job."""
    return all(groups.gather_objects(_outline(reference) == _outline(policy), policy.world))


def _outline(chunks: Chunks) -> list[object]:
    """Return what decides which numbers a forward pass draws."""
    parameters = [(p.shape, p.dtype) for policy in chunks.policies for p in policy.parameters()]
    return [chunks.config.sequence_parallel, *map(type, chunks.modules()), *parameters]


@contextlib.contextmanager
def with_noise_of(policy: Chunks, *, twin: Chunks) -> Iterator[None]:
    """The twin has the policy's modes, rates and generators, since a reference is often built without dropout."""
    pairs = list(zip(twin.modules(), policy.modules(), strict=True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(in_modes({its: ours.training for its, ours in pairs}))
        stack.enter_context(patched(twin.config, **{name: getattr(policy.config, name) for name in _RATES}))
        for its, ours in pairs:
            if noise := _noise_settings(ours):
                stack.enter_context(patched(its, **noise))
        yield


def _noise_settings(module: Module) -> dict[str, Any]:
    rates = ("p",) if isinstance(module, _DropoutNd) else _RATES
    return {name: value for name, value in vars(module).items() if name in rates or isinstance(value, GENERATORS)}
