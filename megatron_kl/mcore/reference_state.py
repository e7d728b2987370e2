"""Follow one reference from rollout batch to rollout batch, and save it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from megatron_kl.mcore.swap import ModelReference
from megatron_kl.rl.schedules import ReferenceSchedule


class BatchReference(NamedTuple):
    """This describes the reference that a rollout batch was scored against."""

    step: int | None
    equals_policy: bool
    advanced: bool = False


class ReferenceState:
    """Several domains may share one.

    Args:
        rolling: The snapshots, if the reference is swapped into the policy's own tensors.
        schedule: Without `rolling`, which of the policy's steps the reference is. None if it isn't one of them.
    """

    def __init__(self, rolling: ModelReference | None = None, *, schedule: ReferenceSchedule | None = None) -> None:
        self.rolling = rolling
        self._schedule = schedule
        self._scored: BatchReference | None = None

    @contextlib.contextmanager
    def weights(self, *, advance: bool = False, has_own_view: bool = False) -> Iterator[None]:
        """Swap the rolling reference in. Call this once for each rollout batch, while the model holds the policy.

        Args:
            advance: Move the reference on at once, and not in `finish`. That is for hosts, which may save between a
                batch's optimizer steps.
            has_own_view: The reference reads other inputs, so it differs from the policy even with the same weights.
        """
        assert self.rolling is not None
        with self.rolling.swapped():
            yield
        equals_policy = self.rolling.equals_policy and not has_own_view
        self._scored = BatchReference(step=self.rolling.source_step, equals_policy=equals_policy, advanced=advance)
        if advance:
            self.rolling.advance()

    def scored(self, step: int) -> BatchReference:
        """Return what the open rollout batch, which is number `step`, was scored against."""
        if self.rolling is None:
            source = None if self._schedule is None else self._schedule.source(step)
            return BatchReference(step=source, equals_policy=False)
        if self._scored is None:
            raise ValueError("a rolling reference is set, but the host ran no reference pass here: switch its KL on")
        return self._scored

    def finish(self, *, updated: bool) -> None:
        """End the rollout batch. `updated` is False if no weight moved."""
        if self.rolling is None:
            return
        assert self._scored is not None
        if not self._scored.advanced:
            self.rolling.advance(updated)
        elif not updated:
            self.rolling.mark_skipped()
        self._scored = None

    def discard(self) -> None:
        """Forget a rollout batch that hasn't reached the optimizer."""
        self._scored = None
        if self.rolling is not None:
            self.rolling.restart_step()

    def state_dict(self) -> dict[str, Any] | None:
        """Return all but the snapshots."""
        return None if self.rolling is None else self.rolling.state_dict(snapshots=False)

    def sharded_snapshots(self, prefix: str, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
        return {} if self.rolling is None else self.rolling.sharded_snapshots(f"{prefix}reference.", metadata)

    def load_state_dict(self, state: Mapping[str, Any] | None, snapshots: Mapping[str, Any]) -> None:
        """A rank that owns no tensor gets no `snapshots` back."""
        self._scored = None
        if self.rolling is None:
            return
        if state is None:
            raise ValueError("the checkpoint holds no reference, because its run kept none")
        saved = {key: snapshots.get(key, {}) for key in self.rolling.snapshots()}
        self.rolling.load_state_dict({**state, "snapshots": saved})
