"""Every RL adapter follows its host through a rollout batch with the records here, which need no host."""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.hosts.common.sample_plan import SamplePlan


class Phase(enum.Enum):
    """A Phase is what the host is doing with the rollout batch."""

    IDLE = enum.auto()
    OLD_LOGPROBS = enum.auto()
    REFERENCE = enum.auto()
    TRAINING = enum.auto()


class Logprobs(NamedTuple):
    """A host's loss has these logprobs of a micro-batch's tokens. Those that the host doesn't take are None."""

    current: Tensor | None  # the training pass's
    reference: Tensor
    old: Tensor | None = None
    sampler: Tensor | None = None


@dataclasses.dataclass(kw_only=True)
class RolloutBatch:
    """A host scores a rollout batch, and then takes optimizer steps on it, perhaps for several epochs.

    Attributes:
        num_samples: An epoch has this many. A host that has no epochs leaves it out.
        old_is_policy: It says whether the old logprobs are those of the weights that training starts from.
        scored: These scoring passes have ended, in this order.
        updated: It says whether any step has moved the weights.
        plan: It is made before the reference's pass, in a job that needs one.
    """

    num_samples: float = math.inf
    old_is_policy: bool = True
    phase: Phase = Phase.IDLE
    scored: list[Phase] = dataclasses.field(default_factory=list)
    steps: int = 0
    samples_trained: int = 0
    updated: bool = False
    plan: SamplePlan | None = None

    @contextlib.contextmanager
    def running(self, phase: Phase) -> Iterator[None]:
        with patched(self, phase=phase):
            yield
        if phase is not Phase.TRAINING:
            self.scored.append(phase)

    def count_step(self, *, updated: bool, num_samples: int = 0) -> None:
        self.steps += 1
        self.samples_trained += num_samples
        self.updated |= updated

    @property
    def in_first_epoch(self) -> bool:
        return self.samples_trained < self.num_samples

    def policy_logprobs(self, logprobs: Logprobs) -> Tensor | None:
        """Return the logprobs whose KL the controller gets: the starting weights' if any are, or else this pass's."""
        return logprobs.old if self.old_is_policy and logprobs.old is not None else logprobs.current
