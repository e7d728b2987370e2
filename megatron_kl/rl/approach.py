"""How PI control hurries to a target that is far away, and calms down once it is there."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

_MOST_ERROR = 2.0  # in log KL, as are all errors here
_MOST_SLOPE = 0.5  # a KL that starts from 0 has any slope
_SLOPE_SMOOTHING = 0.3
_BATCHES_AHEAD = 12.0
_MOST_BOOST = 3.0
_EASING = 0.8


@dataclasses.dataclass
class Approach:
    """The optimizer's momentum carries the KL past its target, unless the coefficient answers where the KL is heading.

    Looking ahead amplifies noise, and would shake a policy that answers at once. So `haste` is 1 only while the
    error is beyond its clip. It fades whenever the KL crosses the target or the coefficient can't keep up.
    """

    haste: float = 0.0
    slope: float = 0.0  # the error's smoothed change in a batch
    last_error: float | None = None

    def expected_error(self, error: float) -> float:
        """Note a batch's log(kl / target), and return clip(error + 12 haste slope, +-2)."""
        if abs(error) > _MOST_ERROR:
            self.haste = 1.0
        if self.last_error is not None:
            change = _clip(error - self.last_error, _MOST_SLOPE)
            self.slope += _SLOPE_SMOOTHING * (change - self.slope)
            if error * self.last_error < 0:
                self.ease_off()
        self.last_error = error
        return _clip(error + _BATCHES_AHEAD * self.haste * self.slope, _MOST_ERROR)

    @property
    def integral_boost(self) -> float:
        """The factor on the integral gain."""
        return 1 + (_MOST_BOOST - 1) * self.haste

    def ease_off(self) -> None:
        self.haste *= _EASING

    @classmethod
    def restored(cls, saved: Mapping[str, float | None]) -> Self:
        """From `dataclasses.asdict` of one. What is missing keeps its default."""
        known = {field.name for field in dataclasses.fields(cls)}
        numbers = {name: value for name, value in saved.items() if value is not None}
        for name, value in numbers.items():
            if name not in known or not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"the saved controller state is damaged: its approach has {name} = {value!r}")
        return cls(**numbers)


def _clip(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)
