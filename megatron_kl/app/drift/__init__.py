"""Sum up how far a model has moved, in the figures that `score` prints and `report` shows."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from megatron_kl.app.drift.token_mean import TokenMean
from megatron_kl.app.drift.token_quantiles import Figure, TokenQuantiles

_QUANTILES = {"kl_median": 0.5, "kl_p90": 0.9, "kl_p95": 0.95, "kl_p99": 0.99, "kl_p99.9": 0.999, "kl_max": 1.0}
LABELS = {
    "kl_mean": "KL, mean",
    "kl_median": "KL, median",
    "kl_p90": "KL, 90th percentile",
    "kl_p95": "KL, 95th percentile",
    "kl_p99": "KL, 99th percentile",
    "kl_p99.9": "KL, 99.9th percentile",
    "kl_max": "KL, maximum",
    "top1_agreement": "Top-1 agreement",
    "perplexity": "Perplexity",
    "ref_perplexity": "Reference's perplexity",
    "perplexity_ratio": "Ratio of perplexities",
}


def _mean(mean: TokenMean) -> Figure:
    return Figure(mean.mean, mean.standard_error)


def _exponential(mean: TokenMean) -> Figure:
    """exp(m) has the standard error exp(m) e, to first order. It may be infinite."""
    value = torch.tensor(mean.mean, dtype=torch.float64).exp().item()
    return Figure(value, None if mean.standard_error is None else value * mean.standard_error)


class Drift:
    """A Drift takes one sequence's scored tokens at a time, and its memory doesn't grow with their number."""

    def __init__(self) -> None:
        self._quantiles = TokenQuantiles()
        self._kl = TokenMean()
        self._agreement = TokenMean()
        self._losses = {name: TokenMean() for name in ("perplexity", "ref_perplexity", "perplexity_ratio")}
        self._is_empty = True
        self._knows_agreement = True

    def add(self, *, kl: ArrayLike, policy: ArrayLike, reference: ArrayLike, agrees: ArrayLike | None) -> None:
        """`policy` and `reference` are logprobs. `agrees` says where the two have the same likeliest token."""
        kls, logprobs, ref_logprobs = np.array([kl, policy, reference], float)
        self._is_empty = False
        self._quantiles.add(kls)
        self._kl.add(kls)
        self._losses["perplexity"].add(-logprobs)
        self._losses["ref_perplexity"].add(-ref_logprobs)
        self._losses["perplexity_ratio"].add(ref_logprobs - logprobs)  # paired, so its error is far smaller than theirs
        if agrees is None:
            self._knows_agreement = False
        else:
            self._agreement.add(np.asarray(agrees))

    def finish(self) -> dict[str, Figure]:
        """Return the figures by the keys of `LABELS`, once."""
        figures = {}
        if not self._is_empty:
            figures["kl_mean"] = _mean(self._kl)
            figures.update(zip(_QUANTILES, self._quantiles.at(list(_QUANTILES.values())), strict=True))
            if self._knows_agreement:
                figures["top1_agreement"] = _mean(self._agreement)
            figures.update({name: _exponential(loss) for name, loss in self._losses.items()})
        self._quantiles.close()
        return figures
