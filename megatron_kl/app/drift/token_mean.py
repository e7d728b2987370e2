"""Take a mean over tokens, with a standard error that allows for a sequence's tokens being correlated."""

import math

import torch
from torch import Tensor


class TokenMean:
    """The mean is sum(x) / sum(n) over sequences with sum x and n tokens. Its variance is that of x - mean * n."""

    def __init__(self) -> None:
        self._count = 0
        self._sums = torch.zeros(2).double()
        self._products = torch.zeros(2, 2).double()

    def add(self, values: Tensor) -> None:
        """Add one sequence's values, in float64."""
        pair = values.new_tensor([values.sum(), len(values)])
        self._count += 1
        self._sums += pair
        self._products += pair.outer(pair)

    @property
    def mean(self) -> float:
        return (self._sums[0] / self._sums[1]).item()

    @property
    def standard_error(self) -> float | None:
        if self._count < 2:
            return None
        direction = self._sums.new_tensor([1, -self.mean])
        spread = max((direction @ self._products @ direction).item(), 0)
        return math.sqrt(spread * self._count / (self._count - 1)) / self._sums[1].item()
