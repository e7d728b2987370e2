"""Measure what a batch of rollouts shows by itself, and give the warnings that follow from it."""

import collections
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_kl.data.rollouts import Rollout

_NEARLY_ALL = 0.9


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def response_metrics(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Return means over the responses. An entry of a reward's dictionary counts where it was given."""
    entries = [rollout.fields.get("reward_metrics") or {} for rollout in rollouts]
    names = sorted({name for entry in entries for name in entry})
    return {
        "reward": _mean([rollout.reward for rollout in rollouts]),
        **{f"reward/{name}": _mean([entry.get(name) for entry in entries]) for name in names},
        "response_length": _mean([len(rollout.response_ids) for rollout in rollouts]),
        "truncated": _mean([rollout.truncated for rollout in rollouts]),
    }


def signal_metrics(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    """Return the rewards' standard deviation over the batch, and the share of groups whose rewards are all equal."""
    groups = collections.defaultdict(list)
    for rollout in rollouts:
        if rollout.reward is not None:
            groups[rollout.group].append(rollout.reward)
    rewards = [reward for group in groups.values() for reward in group]
    return {
        "reward_std": statistics.pstdev(rewards) if rewards else None,
        "no_signal": _mean([min(group) == max(group) for group in groups.values()]),
    }


class MetricWarnings:
    """MetricWarnings gives each warning once in a run. `samples` says that the run makes its own responses."""

    def __init__(self, *, samples: bool = True) -> None:
        self._limit = ", --max-new-tokens" if samples else " of the sampler that wrote them"
        self._warned: set[str] = set()

    def check(self, metrics: Mapping[str, Any]) -> None:
        if (metrics["truncated"] or 0) >= _NEARLY_ALL:
            text = f"{metrics['truncated']:.0%} of the responses were cut off at the length limit{self._limit}."
            self._warn("truncated", metrics["step"], text)
        if metrics["no_signal"] == 1:
            text = "no group has any signal: the rewards within each are equal, so they teach nothing."
            self._warn("no_signal", metrics["step"], text)

    def _warn(self, metric: str, step: int, text: str) -> None:
        if metric not in self._warned:
            self._warned.add(metric)
            warnings.warn(f"step {step}: {text} From here on, see the metric {metric}.", stacklevel=1)
