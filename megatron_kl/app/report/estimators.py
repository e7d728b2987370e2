"""Compare the sampled estimators of the KL with the exact figure, over a score file's tokens."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_kl.app.drift.token_mean import TokenMean
from megatron_kl.ops.estimators import kl_estimate

_SAMPLED = {"k1": "d", "k2": "d\N{SUPERSCRIPT TWO} / 2", "k3": "exp(\N{MINUS SIGN}d) \N{MINUS SIGN} 1 + d"}


class Estimate(NamedTuple):
    """`deviation` is that of one token's value, and `negative` the share of tokens below 0."""

    name: str
    formula: str
    mean: float
    standard_error: float | None
    deviation: float
    negative: float


class Comparison:
    """A Comparison keeps running means of each estimator's values, of their squares and of their signs."""

    def __init__(self) -> None:
        self._means: dict[str, TokenMean] = collections.defaultdict(TokenMean)
        self._squares: dict[str, TokenMean] = collections.defaultdict(TokenMean)
        self._negatives: dict[str, TokenMean] = collections.defaultdict(TokenMean)

    def add(self, *, exact: Sequence[float], policy: Sequence[float], reference: Sequence[float]) -> None:
        kl, logprobs, ref_logprobs = torch.tensor([exact, policy, reference], dtype=torch.float64)
        estimates = {"exact": kl} | {name: kl_estimate(logprobs, ref_logprobs, name) for name in _SAMPLED}
        for name, estimate in estimates.items():
            values = estimate.numpy()
            self._means[name].add(values)
            self._squares[name].add(values * values)
            self._negatives[name].add(values < 0)

    def estimates(self) -> list[Estimate]:
        """The exact one comes first."""
        return [
            Estimate(
                name=name,
                formula=_SAMPLED.get(name, "over the whole vocabulary"),
                mean=values.mean,
                standard_error=values.standard_error,
                deviation=math.sqrt(max(self._squares[name].mean - values.mean**2, 0)),
                negative=self._negatives[name].mean,
            )
            for name, values in self._means.items()
        ]
