"""The sampled estimators of the KL beside the exact figure, over a score file's tokens."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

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


def _estimate(name: str, sequences: list[tuple[float, ...]]) -> Estimate:
    """A sequence's tokens are correlated, so the standard error is taken over sequences, as in `score`'s summary."""
    tokens, sums, squares, negatives = np.array(sequences).T
    count = len(sequences)
    mean = sums.sum() / tokens.sum()
    spread = np.square(sums - mean * tokens).sum()
    return Estimate(
        name=name,
        formula=_SAMPLED.get(name, "over the whole vocabulary"),
        mean=mean,
        standard_error=math.sqrt(spread * count / (count - 1)) / tokens.sum() if count > 1 else None,
        deviation=math.sqrt(max(squares.sum() / tokens.sum() - mean**2, 0)),
        negative=negatives.sum() / tokens.sum(),
    )


class Comparison:
    """Keeps four numbers for each sequence and estimator."""

    def __init__(self) -> None:
        self._sequences: dict[str, list[tuple[float, ...]]] = collections.defaultdict(list)

    def add(self, *, exact: Sequence[float], policy: Sequence[float], reference: Sequence[float]) -> None:
        """One sequence's scored tokens."""
        kl, logprobs, ref_logprobs = torch.tensor([exact, policy, reference], dtype=torch.float64)
        estimates = {"exact": kl} | {name: kl_estimate(logprobs, ref_logprobs, name) for name in _SAMPLED}
        for name, values in estimates.items():
            sums = torch.stack([values, values.square(), values < 0]).sum(dim=1)
            self._sequences[name].append((len(values), *sums.tolist()))

    def estimates(self) -> list[Estimate]:
        """The exact one comes first."""
        return [_estimate(name, sequences) for name, sequences in self._sequences.items()]
