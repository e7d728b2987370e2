"""Draw the share of an optimizer step's data that the reference scores."""

import math
import random
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple


class Share(NamedTuple):
    """The KL of these units, times `weight`, has the expectation of the KL of all units."""

    indices: Sequence[int]
    weight: float


def check_fraction(fraction: object) -> None:
    if isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 < float(fraction) <= 1:
        raise ValueError(f"kl_fraction must be a number above 0 and at most 1, got {fraction!r}")


def draw_share(count: int, fraction: float, *, seed: int, step: int, minibatch: int, multiple: int = 1) -> Share:
    """Draw m of `count` units without replacement, so that each has the probability m / count, and weight them by
    its inverse.

    m is `fraction * count`, rounded up to a `multiple`. It is never 0: an optimizer step without the KL, made up for by
    a heavier one later, loses the difference to gradient clipping.
    """
    wanted = math.ceil(round(fraction * count, 9) / multiple) * multiple
    size = min(max(wanted, multiple), count)
    if size == count:
        return Share(indices=range(count), weight=1.0)
    # Only `random()` is promised to give the same numbers in every version of Python.
    stream = random.Random(f"kl_fraction {seed} {step} {minibatch}")
    shuffled = sorted(range(count), key=lambda _: stream.random())
    return Share(indices=sorted(shuffled[:size]), weight=count / size)
