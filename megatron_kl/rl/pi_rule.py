"""This is the arithmetic of PI control, which docs/controllers.md explains. Every KL here is a ratio to its target."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Self

_SMALL_LEVEL = 0.05  # a KL that starts from 0 has any slope in log space, so changes below this count for little
_MOST_EXCESS = 4.0
_BATCHES_AHEAD = 3

_SWING = 0.03  # the product of two changes in a row, in opposite directions
_EASING = 0.8
_RECOVERY = 1.01
_LEAST_GAIN = 0.1

_FAST_APPROACH = 30  # batches
_MOST_SLOWNESS = 9.0
_LEAST_TREND = 7  # batches
_CLIMB = 1.75  # recent / mean is 1.78 for a KL that grows in proportion to the steps
_DOUBT = 9  # it takes several standard errors, because the trend is tested at every batch
_MOST_DROP = 100.0

_FUTILE_RISE = 30.0
_MOST_RISE = 1e4
PAUSE = 500  # batches for which the coefficient stays down once it has backed off


@dataclasses.dataclass
class PIRule:
    """A PIRule holds all that PI control remembers, as plain numbers."""

    base: float  # the coefficient, before the look ahead
    floor: float  # the least coefficient of the first approach
    level: float | None = None  # the smoothed KL
    change: float = 0.0  # of the level's logarithm, in the last batch
    gain: float = 1.0

    arrived: bool = False
    approach_batches: int = 0  # that the KL has spent far from its target before it arrived
    least_stall: float = 1e-6  # below this, a KL that stands still isn't put down to the coefficient

    # The trend since the KL last crossed its target. Its windows grow with its length, so it suits any speed.
    trend_batches: int = 0
    mean: float = 0.0
    recent: float = 0.0
    noise: float = 0.0

    fallback: float | None = None  # the least coefficient at which the KL has met its target
    patience: float = 150  # batches; long, until the KL has shown that it can come down
    futile_batches: int = 0
    paused_batches: int = 0

    def answer(self, kl: float, *, kp: float, ki: float, bounded: Callable[[float], float]) -> float:
        """Note a batch's KL, and return the coefficient for the next."""
        if not self.arrived and not _is_near(self.level or 0):
            self.approach_batches += 1
        before = kl if self.level is None else self.level
        level = before + (kl - before) / (3 + (self._slowness - 1) / 4)
        change = math.log((level + _SMALL_LEVEL) / (before + _SMALL_LEVEL))
        crossed = (level > 1) != (before > 1)
        if crossed or change * self.change < -_SWING:
            self.gain = max(self.gain * _EASING, _LEAST_GAIN)
        else:
            self.gain = min(self.gain * _RECOVERY, 1.0)
        self.level = level
        self.change = change
        self._follow_trend(kl, level=level, crossed=crossed)

        proportional = kp * self.gain * self._slowness * change
        # Linear in the KL, so that it is the arithmetic mean of a noisy input that comes to the target.
        integral = ki * (0.5 + 2 * self.gain) * min(level - 1, _MOST_EXCESS)
        self.base = bounded(self.base * _exp(proportional + integral))
        if level > 1:
            self._back_off_if_futile()
        elif not self.arrived and not self.is_on_its_way:
            self._answer_stall(level)
        least = 0.0 if self.arrived or level > 1 else self.floor
        self.base = bounded(max(self.base, least))
        if self.paused_batches:
            return self.base
        return max(self.base * _exp(_BATCHES_AHEAD * proportional), least)

    @property
    def is_on_its_way(self) -> bool:
        """Return whether the KL is moving towards its target."""
        if self.recent > 1:
            return self.recent < 0.98 * self.mean
        if self.trend_batches < _LEAST_TREND:
            return True
        return self.recent + _DOUBT * self.noise / math.sqrt(self.trend_batches) >= _CLIMB * self.mean

    @property
    def _slowness(self) -> float:
        """A policy that takes long to reach its target needs, and bears, a harder answer to each change."""
        return min(1 + self.approach_batches / _FAST_APPROACH, _MOST_SLOWNESS)

    def _restart_trend(self, *, fallback: float) -> None:
        self.fallback = fallback
        self.trend_batches = 0
        self.futile_batches = 0
        self.paused_batches = 0

    def _follow_trend(self, kl: float, *, level: float, crossed: bool) -> None:
        swings_near_target = self.gain < 0.7 and _is_near(level)  # the floor can keep such swings from crossing it
        self.arrived = self.arrived or crossed or swings_near_target
        if crossed or (level > 1 and self.fallback is None):
            self._restart_trend(fallback=min(self.base, self.fallback or math.inf))
        if crossed and level <= 1:
            self.patience = 20 * self._slowness
        self.trend_batches += 1
        self.mean += (kl - self.mean) / self.trend_batches
        weight = 8 / (self.trend_batches + 7)
        self.recent += (kl - self.recent) * weight
        self.noise += (abs(kl - level) - self.noise) * weight

    def _answer_stall(self, level: float) -> None:
        """Only a KL that has stopped climbing shows that the coefficient is too high."""
        if _is_near(level):
            self.arrived = True
        elif self.recent > self.least_stall:
            drop = min(1 / level, _MOST_DROP)
            self.floor = max(self.base, self.floor) / drop
            self.base = self.floor
            self.mean = 0.0  # so that the KL has time to answer
            # A drop of 10 times or more isn't repeated unless it raises the KL, which may be mere rounding.
            self.least_stall = min(self.recent * drop**0.25, 0.1)

    def _back_off_if_futile(self) -> None:
        """Once the KL is most of the loss, a higher coefficient only drowns the rest."""
        assert self.fallback is not None
        if self.paused_batches:
            self.paused_batches -= 1
            self.base = self.fallback
            self.trend_batches = 0  # the next try is judged by itself
        elif self.base > _FUTILE_RISE * self.fallback:
            self.base = min(self.base, _MOST_RISE * self.fallback)
            self.futile_batches += 1
            if self.recent < self.mean / 2:
                self._restart_trend(fallback=self.base)  # the rise has worked so far
            elif self.futile_batches >= self.patience and self.recent > 2 and not self.is_on_its_way:
                self.futile_batches = 0
                self.paused_batches = PAUSE
                self.base = self.fallback

    @classmethod
    def restored(cls, saved: Mapping[str, float | None]) -> Self:
        """Restore a rule from `dataclasses.asdict` of one."""
        names = {field.name for field in dataclasses.fields(cls)}
        for name in sorted(names | set(saved)):
            value = saved.get(name, "nothing")
            is_number = isinstance(value, int | float) and math.isfinite(value) and (value >= 0 or name == "change")
            if name not in names or not (is_number or (value is None and name in ("level", "fallback"))):
                raise ValueError(f"the saved controller state is damaged: its rule has {name} = {value}")
        return cls(**saved)  # type: ignore[arg-type]


def _is_near(level: float) -> bool:
    return 0.5 < level < 2


def _exp(exponent: float) -> float:
    return math.exp(min(exponent, 700))  # Python raises an error where it would overflow
