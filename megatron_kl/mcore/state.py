"""Keep what lasts from one rollout batch to the next: the coefficient, the rolling reference and the step."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import check_format
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.swap import ModelReference
from megatron_kl.rl.controllers import FixedKLController, PIKLController, make_controller
from megatron_kl.rl.fraction import Share, draw_share
from megatron_kl.rl.schedules import make_schedule
from megatron_kl.settings import KLSettings

_FORMAT_VERSION = 1


class _BatchReference(NamedTuple):
    """This describes the reference that the open rollout batch was scored against."""

    step: int | None
    equals_policy: bool
    advanced: bool = False


class KLState:
    """`KLRegularizer` and every host keep one of these, and save it in their checkpoints.

    Args:
        rolling: The snapshots, if the reference is swapped into the policy's own tensors.
        external: Whether the reference is something other than one of the policy's own steps.
    """

    def __init__(self, chunks: Chunks, settings: KLSettings, *, rolling: ModelReference | None, external: bool) -> None:
        self.chunks = chunks
        self.settings = settings
        self.rolling = rolling
        self.controller = make_controller(settings, chunks.world)
        self.steps_done = 0
        self._external = external
        # Megatron gives each pipeline stage another seed, and all ranks have to draw the same share.
        self._seed = 0 if settings.kl_fraction == 1 else groups.gather_objects(torch.initial_seed(), chunks.world)[0]
        self._reference: _BatchReference | None = None

    @contextlib.contextmanager
    def reference_weights(self, *, advance: bool = False) -> Iterator[None]:
        """Swap the rolling reference in. Call this once for each rollout batch, while the model holds the policy.

        `advance` moves the reference on at once, and not in `finish`. That is for hosts, which may save between a
        batch's optimizer steps.
        """
        assert self.rolling is not None
        with self.rolling.swapped():
            yield
        self._reference = _BatchReference(
            step=self.rolling.source_step, equals_policy=self.rolling.equals_policy, advanced=advance
        )
        if advance:
            self.rolling.advance()

    def draw_share(self, count: int, *, minibatch: int, multiple: int = 1) -> Share:
        """Return which of an optimizer step's `count` units the reference scores in the open rollout batch."""
        fraction = self.settings.kl_fraction
        return draw_share(
            count, fraction, seed=self._seed, step=self.steps_done, minibatch=minibatch, multiple=multiple
        )

    def observe(
        self,
        kl: Tensor,
        mask: Tensor,
        *,
        seq_tokens: Tensor | None = None,
        log_ratio: Tensor | None = None,
        importance_ratio: Tensor | None = None,
        split_over_cp: bool = False,
    ) -> None:
        """Show the controller some tokens, as `KLController.observe` takes them.

        Of the ranks that hold the same ones, only one counts them. `importance_ratio` goes with `log_ratio`, so an
        exact KL takes neither.
        """
        counts = self.chunks.counts_tokens if split_over_cp else self.chunks.counts_sequences
        if counts:
            self.controller.observe(
                kl, mask, seq_tokens=seq_tokens, log_ratio=log_ratio, importance_ratio=importance_ratio
            )

    def finish(self, updated: bool = True, *, num_sequences: int | None = None) -> Mapping[str, float | None]:
        """End the rollout batch on every rank, and return its metrics. `updated` is False if no weight moved.

        With `kl_fraction`, the controller hasn't seen all of the batch's `num_sequences`, which Ziegler's rule counts.
        """
        reference = self._take_reference()
        coef = self.controller.value
        # While the reference is the policy, a KL of 0 says nothing about the coefficient.
        unseen = {} if self.settings.kl_fraction == 1 else {"num_sequences": num_sequences}
        mean = self.controller.step(update=updated and not reference.equals_policy, **unseen)
        if self.rolling is not None:
            if not reference.advanced:
                self.rolling.advance(updated)
            elif not updated:
                self.rolling.mark_skipped()
        self.steps_done += 1
        metrics = {"kl/coef": coef, "kl/mean": mean, "kl/ref_step": reference.step}
        if isinstance(self.controller, PIKLController):
            metrics["kl/controller_input"] = self.controller.last_input
        return metrics

    def _take_reference(self) -> _BatchReference:
        if self.rolling is None:
            step = None if self._external else make_schedule(self.settings).source(self.steps_done)
            return _BatchReference(step=step, equals_policy=False)
        if self._reference is None:
            raise ValueError("a rolling reference is set, but the host ran no reference pass here: switch its KL on")
        reference = self._reference
        self._reference = None
        return reference

    def discard(self) -> None:
        """Forget a rollout batch that hasn't reached the optimizer."""
        self.controller.clear()
        self._reference = None
        if self.rolling is not None:
            self.rolling.restart_step()

    def sharded_state_dict(self, prefix: str = "kl.", metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the entries for a Megatron distributed checkpoint."""
        prefix = prefix or "kl."  # without one, the snapshots' keys would be the policy's
        state = {
            "format_version": _FORMAT_VERSION,
            "step": self.steps_done,
            "controller": self.controller.state_dict(),
            "reference": None,
        }
        if self.settings.kl_fraction != 1:
            state["seed"] = self._seed
        snapshots = {}
        if self.rolling is not None:
            state["reference"] = self.rolling.state_dict(snapshots=False)
            snapshots = self.rolling.sharded_snapshots(f"{prefix}reference.", metadata)
        shared = core("dist_checkpointing.mapping").ShardedObject(
            key=f"{prefix}state", data=state, global_shape=(1,), global_offset=(0,), replica_id=dist.get_rank()
        )
        return {"state": shared, "snapshots": snapshots}

    def load_state_dict(self, loaded: Mapping[str, Any]) -> None:
        """A fixed coefficient is a setting and not state, so it stays as it was set."""
        state = loaded["state"]
        check_format("KL state", state, _FORMAT_VERSION)
        if self.rolling is not None:
            if state["reference"] is None:
                raise ValueError("the checkpoint holds no reference, because its run kept none")
            saved = loaded.get("snapshots", {})  # a rank that owns no tensor gets none back
            snapshots = {key: saved.get(key, {}) for key in self.rolling.snapshots()}
            self.rolling.load_state_dict({**state["reference"], "snapshots": snapshots})
        if not isinstance(self.controller, FixedKLController):
            self.controller.load_state_dict(state["controller"])
        self.steps_done = state["step"]
        self._seed = state.get("seed", self._seed)
        self._reference = None
