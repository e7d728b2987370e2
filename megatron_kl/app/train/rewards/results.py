"""Read what a reward function returns, as one number to train on and others to log."""

import collections
import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_kl._support import warn_once


@dataclasses.dataclass(frozen=True)
class RewardResult:
    reward: float
    metrics: dict[str, float]


def _finite(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return None


def numbers_among(entries: Mapping[Any, Any]) -> dict[str, float]:
    return {str(name): number for name, value in entries.items() if (number := _finite(value)) is not None}


def read_result(result: Any, key: str | None) -> RewardResult:
    """Read a number, or a dictionary whose reward is under `key`, "score" or "reward"."""
    if not isinstance(result, Mapping):
        if key is not None:
            raise ValueError(f"returned {result!r:.60}, and --reward-key {key} needs a dictionary")
        if (reward := _finite(result)) is None:
            raise ValueError(f"returned {result!r:.60}, not a finite number")
        return RewardResult(reward, {})
    name = key or ("score" if "score" in result else "reward")
    if name not in result:
        raise ValueError(
            f"returned a dictionary with no entry {key or 'score or reward'}. Choose one of "
            f"{', '.join(map(str, result))} with --reward-key."
        )
    metrics = numbers_among(result)
    if name not in metrics:
        raise ValueError(f"returned {result[name]!r:.60} as its {name}, not a finite number")
    return RewardResult(metrics.pop(name), metrics)


def fill_unscored(rewards: Sequence[float | None], groups: Sequence[str]) -> list[float]:
    """None becomes the mean of its group's other rewards, so it has no advantage and leaves their baseline alone.

    A group that has no reward at all gets the batch's mean.
    """
    scored = collections.defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            scored[group].append(reward)
    if None in rewards:
        warn_once("The reward returned None for some samples, which get no advantage. See the metric reward/unscored.")
    overall = statistics.mean([reward for reward in rewards if reward is not None] or [0.0])
    means = {group: statistics.mean(values) for group, values in scored.items()}
    pairs = zip(rewards, groups, strict=True)
    return [means.get(group, overall) if reward is None else reward for reward, group in pairs]
