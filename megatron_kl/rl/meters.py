"""Keep values on the device during a batch, and sum and reduce them over the ranks once at its end."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.ops.estimators import kl_estimate


def flattened(tensors: Iterable[Tensor]) -> Tensor:
    """Return all their elements, in one dimension."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class Totals:
    """Totals holds fp64 sums. Their names are fixed, so that a rank which added nothing makes the same collective."""

    def __init__(self, names: Sequence[str], group: groups.Group) -> None:
        self._group = group
        self._values: dict[str, list[Tensor]] = {name: [] for name in names}

    def add(self, **values: Tensor) -> None:
        """This launches nothing. It keeps the tensors, which must stay as they are until `reduce`."""
        for name, value in values.items():
            self._values[name].append(value.detach())

    def reduce(self) -> dict[str, float]:
        """Return the sums over all ranks. It starts again from 0."""
        sums = torch.zeros(len(self._values), dtype=torch.float64, device=groups.device_for(self._group))
        for index, values in enumerate(self._values.values()):
            if values:
                sums[index].copy_(flattened(values).sum(dtype=torch.float64))
            values.clear()
        return dict(zip(self._values, groups.all_reduce(sums, self._group).tolist(), strict=True))


class Mismatch:
    """Mismatch measures how far the sampler's logprobs are from the trainer's on the same weights."""

    def __init__(self, group: groups.Group) -> None:
        self._group = group
        self._totals = Totals(["tokens", "difference", "kl", "clipped", "weight", "squared_weight"], group)
        self._largest = torch.zeros((), device=groups.device_for(group))

    def observe(self, *, trainer: Tensor, sampler: Tensor, mask: Tensor, weights: Tensor, clipped: Tensor) -> None:
        difference = torch.where(mask, trainer - sampler, 0).abs()
        self._largest = torch.maximum(self._largest, difference.max().to(self._largest))
        self._totals.add(
            tokens=mask,
            difference=difference,
            kl=kl_estimate(sampler, trainer, "k3", mask=mask),
            clipped=clipped,
            weight=weights,
            squared_weight=weights.double() ** 2,
        )

    def reduce(self) -> dict[str, float]:
        """Return means over tokens, the largest difference, and the effective sample size as a share of the tokens."""
        sums = self._totals.reduce()
        largest = groups.all_reduce(self._largest, self._group, dist.ReduceOp.MAX).item()
        self._largest.zero_()
        if not (tokens := sums["tokens"]):
            return {}
        return {
            "mismatch/mean_abs_diff": sums["difference"] / tokens,
            "mismatch/max_abs_diff": largest,
            "mismatch/kl": sums["kl"] / tokens,
            "mismatch/clipped": sums["clipped"] / tokens,
            "mismatch/ess": sums["weight"] ** 2 / (tokens * sums["squared_weight"]) if sums["squared_weight"] else 0.0,
        }
