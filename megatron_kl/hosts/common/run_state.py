"""The coefficient and the rolling reference of a host that keeps its own loss."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_kl.hosts.common.seams import announce
from megatron_kl.mcore.model.chunks import Chunks, Model
from megatron_kl.mcore.model.deferred import DeferredHead
from megatron_kl.mcore.state import load_state, sharded_state
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.ops import groups
from megatron_kl.ops.divergences import is_dense
from megatron_kl.rl.controllers import make_controller
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import HostSettings


def check_for_rl_host(settings: HostSettings, host: str, *, allow_full: bool = False) -> None:
    make_schedule(settings)
    if settings.kl_ref_checkpoint is not None:
        raise ValueError(f"{host} loads a fixed reference itself: use its own option, not kl_ref_checkpoint")
    if is_dense(settings.kl_estimator or None) and not allow_full:
        raise ValueError(
            f"{host} passes only logprobs between its passes, so it can't have kl_estimator {settings.kl_estimator}"
        )


class RunState:
    """Without a schedule, the host's own reference stays in use."""

    def __init__(self, model: Model, settings: HostSettings, host_coef: float) -> None:
        self.chunks = Chunks(model)
        self.settings = dataclasses.replace(
            settings, kl_coef=host_coef if settings.kl_coef is None else settings.kl_coef
        )
        self.controller = make_controller(self.settings, self.chunks.world)
        self.rolling = ModelReference(self.chunks, settings) if make_schedule(settings).chosen() else None
        self.deferred = DeferredHead(self.chunks, settings, settings.kl_vocab_size)
        self.steps_done = 0
        self._reference: tuple[int | None, bool] | None = None  # its step, and whether it equals the policy
        reference = (
            f"the reference rolls by {self.rolling.schedule.chosen()}" if self.rolling else "the host's reference"
        )
        announce(f"active, with {type(self.controller).__name__} from {self.controller.value:g}, and {reference}.")

    @contextlib.contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Once for each rollout batch, while the model holds the policy."""
        assert self.rolling is not None
        with self.rolling.swapped():
            yield
        self._reference = self.rolling.source_step, self.rolling.equals_policy
        self.rolling.advance()  # at once, because a host may save between a batch's optimizer steps

    def observe(
        self, kl: Tensor, mask: Tensor, *, seq_tokens: Tensor | None = None, split_over_cp: bool = False
    ) -> None:
        if self.chunks.reports and (split_over_cp or groups.rank(self.chunks.cp) == 0):
            self.controller.observe(kl, mask, seq_tokens=seq_tokens)

    def finish(self, updated: bool = True) -> dict[str, float]:
        """End the rollout batch, on every rank. Returns those metrics that exist."""
        if self.rolling is not None and self._reference is None:
            raise ValueError("a rolling reference is set, but the host ran no reference pass here: switch its KL on")
        if self.rolling is not None and not updated:
            self.rolling.mark_skipped()
        (source, equal), self._reference = self._reference or (None, False), None
        self.controller.group, coef = dist.group.WORLD, self.controller.value  # some hosts rebuild their groups
        metrics = {
            "kl/mean": self.controller.step(update=updated and not equal),
            "kl/coef": coef,
            "kl/ref_step": source,
        }
        self.steps_done += 1
        return {name: value for name, value in metrics.items() if value is not None}

    def sharded_state_dict(self, prefix: str = "kl.", metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return sharded_state(self.steps_done, self.controller, self.rolling, prefix, metadata)

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        self.steps_done = load_state(loaded, self.controller, self.rolling)
