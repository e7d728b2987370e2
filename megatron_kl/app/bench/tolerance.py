"""Tell a wrong result from a rounded one.

Rounding a logprob to bf16 moves its probability by up to 6%, so the limit on any one number has to be wide. But
rounding errs both ways, and a wrong formula mostly errs one way. So the mean error over the rows has a narrow limit.
And where the rows are alike, none may be far worse than the contender's own median row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.app.bench.problem import Problem

_FP32_EPSILON = 1e-4  # leaves room for a sum over the vocabulary in any order, and for fast exponentials
_TF32_EPSILON = 2**-8  # a GPU may cut off the operands of an fp32 GEMM
_STANDARD_ERRORS = 5
_LEAST_ROWS = 8  # fewer give no standard error to rely on
_ROUNDINGS = 3  # of a logprob, on the way to one entry of a gradient
_TIMES_THE_MEDIAN = 100  # rounding alone takes the worst row to about 20


class Precision(NamedTuple):
    epsilon: float  # relative
    least: float  # the smallest number above 0


class Gradient(NamedTuple):
    """These are [rows, n]: the right gradient, its part that doesn't come from the label, and each entry's limit."""

    values: Tensor
    off_label: Tensor
    limits: Tensor


def precision(problem: Problem, dtypes: Sequence[torch.dtype]) -> Precision:
    """A contender may compute in the coarsest dtype among those of its inputs and outputs."""
    may_use_tf32 = problem.case.op == "hidden" and problem.dtype == torch.float32 and problem.device.type == "cuda"
    formats = list(map(torch.finfo, dtypes))
    return Precision(
        epsilon=max(_TF32_EPSILON if may_use_tf32 else _FP32_EPSILON, *(each.eps for each in formats)),
        least=max(each.tiny * each.eps for each in formats),
    )


def gradient_limits(precision: Precision, grad: Tensor, *, terms: Tensor, upstream: Tensor, depth: Tensor) -> Tensor:
    """Return the limit of each entry of a gradient by the logits. `depth` is each row's largest -log p."""
    upstream = upstream.abs()[:, None]
    sizes = torch.maximum(grad.abs(), upstream * terms)
    return depth[:, None] * (_ROUNDINGS * precision.epsilon * sizes + precision.least * upstream)


def _noise_of_mean(errors: Tensor) -> float:
    """Return how far from 0 chance could take the mean of these errors."""
    return math.inf if len(errors) < _LEAST_ROWS else _STANDARD_ERRORS * errors.std().item() / math.sqrt(len(errors))


def _stands_out(errors: Tensor, *, floor: Tensor | float) -> str | None:
    """Say how many rows have an error that the other rows' rounding doesn't account for, if any."""
    count = int((errors.abs() > floor + _TIMES_THE_MEDIAN * errors.abs().median()).sum())
    return f"{count} of {len(errors)} rows" if count and len(errors) >= _LEAST_ROWS else None


class ValueErrors:
    """It collects the errors of one per-token output. `bias_epsilon` is the relative error that all rows may share."""

    def __init__(self, precision: Precision, *, of_logprobs: bool, bias_epsilon: float) -> None:
        self._epsilon = precision.epsilon
        self._bias_epsilon = bias_epsilon
        self._of_logprobs = of_logprobs
        self._parts: list[Tensor] = []

    def add(self, got: Tensor, wanted: Tensor, *, depth: Tensor) -> None:
        # The entropy and the KL are sums of probabilities, so a logprob's rounding changes them in proportion.
        scales = depth * (1 if self._of_logprobs else 1 + wanted.abs() / 2)
        self._parts.append(torch.stack([got - wanted, wanted.abs(), scales]))

    def largest(self) -> float:
        return torch.cat(self._parts, dim=1)[0].abs().max().item()

    def odd_rows(self) -> str | None:
        errors, _, scales = torch.cat(self._parts, dim=1)
        rows = _stands_out(errors, floor=_FP32_EPSILON * scales)
        return rows and f"are off by up to {self.largest():.2g} in {rows}"

    def fault(self) -> str | None:
        errors, sizes, scales = torch.cat(self._parts, dim=1)
        if not errors.isfinite().all():
            return "aren't finite"
        if (errors.abs() > self._epsilon * scales).any():
            return f"are off by up to {self.largest():.2g}"
        if len(errors) < _LEAST_ROWS:
            return None
        # The rows are alike, and so tend to be rounded the same way. That bias stays below their scatter.
        size, scatter = min(sizes.mean().item(), 1), errors.std().item()
        rounding = min(self._epsilon * size + scatter / 2, self._bias_epsilon * size + scatter)
        bias = errors.mean().item()
        return f"are off by {bias:+.2g} on average" if abs(bias) > rounding + _noise_of_mean(errors) else None


class GradientErrors:
    """It collects the errors of one gradient. `shared_noise` is a part of the bias that its own rows can't show."""

    def __init__(self, precision: Precision, shared_noise: Sequence[float] = (0, 0)) -> None:
        self._epsilon = precision.epsilon
        self._shared_noise = shared_noise
        self._outliers = 0
        self._parts: list[Tensor] = []
        self.largest_errors: list[float] = []
        self.largest_entry = 0.0

    def add(self, got: Tensor, wanted: Gradient, *, weights: Tensor | float = 1.0) -> None:
        """`weights` are the sizes of the rows' upstream gradients."""
        errors = got - wanted.values
        self.largest_errors.append(errors.abs().max().item())
        self.largest_entry = max(self.largest_entry, wanted.values.abs().max().item())
        self._outliers += int((errors.abs() > wanted.limits).sum())
        # The label's entry can dwarf all others, so those are judged on their own too.
        sums = [[(errors * part.sign()).sum(1), part.abs().sum(1)] for part in (wanted.values, wanted.off_label)]
        self._parts.append(torch.stack([torch.stack(pair) for pair in sums]) / weights)

    def _excesses(self) -> Tensor:
        """Return [2, rows]: how much too large each row is, as a share of a mean row. Whole, and off the label."""
        excesses, sizes = torch.cat(self._parts, dim=2).unbind(1)
        means = sizes.mean(1, keepdim=True)
        return torch.where(means > 0, excesses / means, 0)  # keep sets can leave a shard with no gradient

    def noise(self) -> list[float]:
        return list(map(_noise_of_mean, self._excesses()))

    def odd_rows(self) -> str | None:
        excesses, sizes = torch.cat(self._parts, dim=2)[0]
        rows = _stands_out(excesses / sizes.clamp(min=sizes.mean()), floor=_ROUNDINGS * self._epsilon)
        return rows and f"is too large or too small in {rows}"

    def fault(self) -> str | None:
        if not all(map(math.isfinite, self.largest_errors)):
            return "isn't finite"
        biases = zip(
            ("", " off the label"), self._excesses().mean(1).tolist(), self.noise(), self._shared_noise, strict=True
        )
        for where, bias, noise, shared_noise in biases:
            if abs(bias) > self._epsilon + noise + shared_noise:
                return f"is {100 * abs(bias):.2g}% too {'large' if bias > 0 else 'small'}{where}"
        return f"is off in {self._outliers} of its entries" if self._outliers else None
