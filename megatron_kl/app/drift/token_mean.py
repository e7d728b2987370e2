"""Take a mean over tokens, with a standard error that allows for a sequence's tokens being correlated."""

import math

import numpy as np


class TokenMean:
    """The mean is sum(x) / sum(n) over sequences with sum x and n tokens. Its variance is that of x - mean * n."""

    def __init__(self) -> None:
        self._count = 0
        self._x = self._n = 0.0
        self._xx = self._xn = self._nn = 0.0

    def add(self, values: np.ndarray) -> None:
        """Add one sequence's values, in float64 or as booleans."""
        x = float(values.sum())
        n = len(values)
        self._count += 1
        self._x += x
        self._n += n
        self._xx += x * x
        self._xn += x * n
        self._nn += n * n

    @property
    def mean(self) -> float:
        return self._x / self._n

    @property
    def standard_error(self) -> float | None:
        if self._count < 2:
            return None
        spread = max(self._xx - self.mean * (2 * self._xn - self.mean * self._nn), 0)
        return math.sqrt(spread * self._count / (self._count - 1)) / self._n
