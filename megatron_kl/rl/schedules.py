"""Decide which step's weights are the reference. A step counts the rollout batches finished, so the first is 0."""

import dataclasses

from megatron_kl._support import check_integer, check_number
from megatron_kl.settings import KLSettings


def reference_step(step: int, step_lag: int | None = None) -> int:
    """Return 0 without a lag, and max(0, step - step_lag) with a lag of at least 1."""
    step = check_integer("step", step, 0)
    return 0 if step_lag is None else max(0, step - check_integer("kl_penalty_step_lag", step_lag))


@dataclasses.dataclass(frozen=True)
class ReferenceSchedule:
    """A ReferenceSchedule is at most one way for the reference to move. With none, it stays at step 0.

    Attributes:
        step_lag: The weights of that many steps ago.
        fixed_step: The weights of that step, once it is reached; step 0's until then.
        reset_interval: The weights of the latest multiple of this.
        ema_decay: After each step that changed the policy, reference = decay * reference + (1 - decay) * policy.
    """

    step_lag: int | None = None
    fixed_step: int | None = None
    reset_interval: int | None = None
    ema_decay: float | None = None

    def __post_init__(self) -> None:
        reference_step(0, self.step_lag)
        if self.fixed_step is not None:
            check_integer("the reference's fixed step", self.fixed_step, 0)
        if self.reset_interval is not None:
            check_integer("the reference's reset interval", self.reset_interval)
        if self.ema_decay is not None and check_number("the reference's EMA decay", self.ema_decay) >= 1:
            raise ValueError(f"the reference's EMA decay must be below 1, got {self.ema_decay}")
        if len(self.chosen()) > 1:
            raise ValueError(f"the reference settings {' and '.join(self.chosen())} conflict: choose one")

    def chosen(self) -> dict[str, float]:
        """Return the field that is set, by its name. It is empty for a reference that stays at step 0."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def source(self, step: int) -> int | None:
        """Return the step whose weights are the reference at `step`. An EMA has none."""
        if self.ema_decay is not None:
            return None
        if self.fixed_step is not None:
            return self.fixed_step if step >= self.fixed_step else 0
        if self.reset_interval is not None:
            return step - step % self.reset_interval
        return reference_step(step, self.step_lag)

    def needed(self, step: int) -> set[int]:
        """Return the earlier steps whose weights `step` or a later one will ask for. At most `depth` of them."""
        if self.step_lag is not None:
            return set(range(max(0, step - self.step_lag), step))
        source = self.source(step)
        return set() if source is None or source == step else {source}

    @property
    def depth(self) -> int:
        """Return how many snapshots the schedule keeps between two steps."""
        return self.step_lag or int(self.ema_decay is None and self.reset_interval != 1)


def make_schedule(settings: KLSettings) -> ReferenceSchedule:
    return ReferenceSchedule(
        settings.kl_penalty_step_lag, settings.kl_ref_step, settings.kl_ref_reset_interval, settings.kl_ref_ema_decay
    )
