"""Keep a reference policy that borrows the policy's own tensors: frozen, lagged, reset or averaged."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import check_format
from megatron_kl.distributed import groups
from megatron_kl.distributed.shared_errors import SharedErrors
from megatron_kl.rl import host_memory
from megatron_kl.rl.schedules import ReferenceSchedule
from megatron_kl.rl.snapshots import Replicated, Snapshot, SplitWeights

logger = logging.getLogger(__name__)
_FORMAT_VERSION = 1
_RESTORE_TIMEOUT = 2.0
_LOST = (
    "The policy's weights couldn't be restored, because only some ranks met an exception in the reference's pass. "
    "The model still holds the reference's, so go on from a checkpoint."
)


class RollingReference:
    """A RollingReference keeps a schedule's snapshots on the host, and swaps them into the model once a step.

        with reference.swapped():      # before the step's first optimizer update
            ...                        # forward passes on the reference's weights
        ...                            # optimizer steps
        reference.advance()

    The policy's own copy, taken for the swap, becomes the newest snapshot. So a lag of L costs L + 1 copies of
    the model over all ranks together. All of it is allocated, or refused, here.

    Args:
        weights: A module that is equal on all of `group`; or tensors by name, each with its own group.
        schedule: How the reference moves. By default it stays at step 0.
        group: Every rank of the job.
        folder: Keep the snapshots in memory-mapped files there, rather than in pinned memory.
        keep_initial: Also keep step 0, for `show_initial`.
        external: The reference isn't one of the policy's steps: the caller fills `snapshots()["0"]`.
    """

    _lent_backup: Snapshot | None = None  # external references take turns, so they can share the policy's copy

    @groups.required_with_several_ranks("group")
    def __init__(
        self,
        weights: torch.nn.Module | Mapping[str, Replicated],
        schedule: ReferenceSchedule | None = None,
        *,
        group: groups.Group = None,
        folder: str | os.PathLike[str] | None = None,
        keep_initial: bool = False,
        external: bool = False,
    ) -> None:
        if isinstance(weights, torch.nn.Module):
            state = weights.state_dict(keep_vars=True)
            unique = {id(t): (name, t) for name, t in state.items() if isinstance(t, torch.Tensor)}
            weights = {name: Replicated(tensor, group) for name, tensor in unique.values()}
        self.schedule = schedule or ReferenceSchedule()
        self.step = 0
        if external and self.schedule.chosen():
            raise ValueError("an external reference can't follow a schedule")
        self._weights = SplitWeights(weights)
        self._keep_initial = keep_initial
        self._external = external
        self._group = group
        self._folder = None if folder is None else Path(folder).expanduser()
        communicates = any(groups.gather_objects(self._weights.communicates, group))
        self._errors = SharedErrors(group if communicates else None)

        # Slots are labelled with the step that they hold. An external reference is step -1.
        self._slots, self._backup, self._average = self._allocate(self._folder, group)
        self._labels: list[int | None] = [-1 if external and i == 0 else None for i in range(len(self._slots))]
        self._last_change = self._change_before = -1  # the latest step whose optimizer moved the policy
        self._swapped = self._averaged = False
        self._spare: Snapshot | None = None
        self._policy = self._backup  # where the policy waits while the reference is in the model
        self._displaced = False  # whether the model holds anything but the policy

    def _allocate(self, folder: Path | None, group: groups.Group) -> tuple[list[Snapshot], Snapshot, Snapshot | None]:
        weights = self._weights
        averaged = self.schedule.ema_decay is not None
        count = self.schedule.depth + self._keep_initial
        saved = count * weights.snapshot_bytes()  # all but the policy's own copy
        if averaged:
            saved += weights.snapshot_bytes(widen=True)
        needs_backup = self._lent_backup is None
        total, per_node = host_memory.check_room(saved + needs_backup * weights.snapshot_bytes(), folder, group)
        saved_in_all = sum(groups.gather_objects(saved, group))
        copies = count + needs_backup + averaged
        self.cost = (
            f"The reference keeps {copies} copies of the weights in {folder or 'host memory'}: "
            f"{host_memory.format_bytes(total)} in all, at most {host_memory.format_bytes(per_node)} on a node. "
            f"They add {host_memory.format_bytes(saved_in_all)} to each checkpoint."
        )
        if groups.rank(group) == 0:
            logger.warning(self.cost)  # at a level that shows without any set-up of logging
        with groups.failing_together(group):
            backup = weights.allocate(folder) if self._lent_backup is None else self._lent_backup
            slots = [weights.allocate(folder) for _ in range(count)]
            average = weights.allocate(folder, widen=True) if averaged else None
        return slots, backup, average

    @property
    def source_step(self) -> int | None:
        """Return the step whose weights are the reference now. An EMA and an external reference have none."""
        return None if self._external else self.schedule.source(self.step)

    @property
    def equals_policy(self) -> bool:
        """Return whether the policy hasn't moved since the reference was taken from it."""
        return not self._external and self._last_change < (self.source_step or 0)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Hold the reference's weights in the model. The policy comes back bit for bit.

        It does so after an exception too, if all other ranks leave the block within two seconds.
        """
        self._check_not_lost()
        if self._swapped:
            raise RuntimeError("the reference was already swapped in during this step: advance to the next one first")
        share = self._unfolded_share()
        if self._average is not None and share is not None:
            self._weights.fold_into(self._average, share=share)
            self._averaged = True
        idle = [] if self._step_is_snapshot() else self._idle_device_memory()
        with self._weights.borrow(idle) as on_device, self._policy_kept_in(on_device or self._backup):
            yield
        self._swapped = True

    def _step_is_snapshot(self) -> bool:
        """Say whether `_find` or `advance` will take this step's weights from `_backup`."""
        return self.step == self.source_step or self.step in self._needed_next()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Act as `swapped`, for an evaluation: at any time and any number of times, and no state changes.

        After the step's own swap, the policy may need one more copy, which is allocated at the first such call.
        """
        self._check_not_lost()
        backup_is_taken = self._swapped and self._step_is_snapshot()
        with self._policy_kept_in(self._spare_copy() if backup_is_taken else self._backup):
            yield

    def _idle_device_memory(self) -> list[Tensor]:
        """Return flat buffers that nothing reads during a swap. While they are zero, the policy waits there."""
        return []

    def _spare_copy(self) -> Snapshot:
        if self._spare is None:
            host_memory.check_room(self._weights.snapshot_bytes(), self._folder, self._group)
            with groups.failing_together(self._group):
                self._spare = self._weights.allocate(self._folder)
        return self._spare

    @contextlib.contextmanager
    def _policy_kept_in(self, copy: Snapshot) -> Iterator[None]:
        self._weights.capture(copy)
        self._policy = copy
        try:
            self._show(self._current(), share=self._unfolded_share())
            yield
        except BaseException as error:
            if not self._restore(timeout=_RESTORE_TIMEOUT):
                error.add_note(_LOST)
            raise
        if not self._restore():
            raise RuntimeError(_LOST)
        self._policy = self._backup  # so that nothing holds on to borrowed memory

    def _restore(self, *, timeout: float | None = None) -> bool:
        if self._displaced and not self._errors.all_arrive(timeout=timeout):
            return False
        self._show(self._policy)
        return True

    def _check_not_lost(self) -> None:
        if self._displaced:
            raise RuntimeError(_LOST)

    def show_initial(self) -> None:
        """Inside `swapped`, hold step 0's weights instead."""
        self._show(self._find(0))

    def _current(self) -> Snapshot:
        if self._average is not None:
            return self._average
        return self._find(-1 if self._external else self.source_step)

    def _find(self, step: int | None) -> Snapshot:
        return self._backup if step == self.step else self._slots[self._labels.index(step)]

    def _show(self, snapshot: Snapshot, *, share: float | None = None) -> None:
        if snapshot is not self._policy or self._displaced:
            self._displaced = True
            self._weights.install(snapshot, share=share)
            self._displaced = snapshot is not self._policy

    def _unfolded_share(self) -> float | None:
        """Return the policy's share in this step's EMA, if there is one and it isn't folded in yet."""
        if self.schedule.ema_decay is None or self._averaged:
            return None
        if self.step == 0:
            return 1.0
        return 1 - self.schedule.ema_decay if self._last_change == self.step - 1 else 0.0

    def advance(self, updated: bool = True) -> None:
        """End the step. `updated` is False if all its optimizer steps were skipped, which leaves an EMA alone."""
        if not self._swapped:
            raise RuntimeError("each step has to swap the reference in once, because that is what takes its snapshot")
        needed = self._needed_next()
        self._labels = [label if label in needed else None for label in self._labels]
        if self.step in needed:
            free = self._labels.index(None)
            self._slots[free], self._backup = self._backup, self._slots[free]
            self._labels[free] = self.step
        self._change_before = self._last_change
        if updated:
            self._last_change = self.step
        self.step += 1
        self._swapped = self._averaged = False

    def _needed_next(self) -> set[int]:
        """Return the steps whose snapshots outlast this one."""
        needed = {-1} if self._external else self.schedule.needed(self.step + 1)
        return needed | {0} if self._keep_initial else needed

    def mark_skipped(self) -> None:
        """For a loop that has to advance early: the step that it ended didn't update the policy after all."""
        self._last_change = self._change_before

    def restart_step(self) -> None:
        """Allow another swap in this step. The optimizer must not have run since the first."""
        self._swapped = False

    def snapshots(self) -> dict[str, Snapshot]:
        """Return this rank's part of a checkpoint, as live tensors. Its keys are the same at every step."""
        kept = {str(index): slot for index, slot in enumerate(self._slots)}
        return kept if self._average is None else {**kept, "ema": self._average}

    def _settings(self) -> dict[str, Any]:
        flags = {"keep_initial": self._keep_initial, "external": self._external}
        return {**self.schedule.chosen(), **{name: True for name, value in flags.items() if value}}

    def state_dict(self, *, snapshots: bool = True) -> dict[str, Any]:
        """Return the state between two steps. With `snapshots`, it has this rank's tensors, and loads only here."""
        self._check_not_lost()
        if self._swapped:
            raise RuntimeError("the reference can only be saved between two steps: advance to the next one first")
        return {
            "format_version": _FORMAT_VERSION,
            "settings": self._settings(),
            "step": self.step,
            "labels": list(self._labels),
            "last_change": self._last_change,
            "averaged": self._averaged,  # a step that was started and given up has folded already
            **({"snapshots": self.snapshots()} if snapshots else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which must come from the same schedule."""
        check_format("reference state", state, _FORMAT_VERSION)
        if state["settings"] != self._settings():
            raise ValueError(
                f"the reference was saved with {state['settings'] or 'no schedule'}, but now has "
                f"{self._settings() or 'no schedule'}. The snapshots for that don't exist: keep the saved settings."
            )
        for key, snapshot in self.snapshots().items():
            if state["snapshots"][key].keys() != snapshot.keys():
                raise ValueError("the saved snapshots belong to another model, rank or number of ranks")
            for name, tensor in snapshot.items():
                tensor.copy_(state["snapshots"][key][name])
        self.step = state["step"]
        self._labels = list(state["labels"])
        self._last_change = state["last_change"]
        self._averaged = state.get("averaged", False)
        self._swapped = self._displaced = False
