"""Work out a problem's right answers in float64, for some of its rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kl.app.bench import formulas
from megatron_kl.app.bench.problem import Problem
from megatron_kl.app.bench.tolerance import Gradient
from megatron_kl.distributed import groups

_HEAD_CHUNK = 8192  # a whole head in float64 would take gigabytes
_DIRECTIONS = 8


class Expected(NamedTuple):
    value: Tensor
    differentiable: Tensor  # what to take the gradient of


def whole_logits(problem: Problem, operands: list[Tensor], rows: list[int]) -> Tensor:
    shard = operands[0][rows].double()
    if problem.case.op == "hidden":
        shard = torch.cat([shard @ part.double().T for part in operands[1].split(_HEAD_CHUNK)], dim=1)
    if problem.case.ranks == 1:
        return shard
    return torch.cat(groups.all_gather(shard[None], problem.group).unbind(), dim=1)


def output(
    problem: Problem, log_p: Tensor, rows: list[int], *, index: int, plain: bool, their: Tensor | None
) -> Expected:
    """Return the logprobs, the entropy or the KL, by `index`. `plain` logprobs are over the whole vocabulary.

    A sampled KL's slope may be steep, or jump. So it is taken at the contender's logprobs, `their`, if it gives any.
    """
    if index == 1:
        value = -(log_p.exp() * log_p).sum(1)
    elif index == 2 and problem.case.beta is not None:
        value = _divergence(problem, log_p, rows, beta=problem.case.beta)
    elif problem.keep is None or plain:
        value = log_p.gather(1, problem.labels[rows, None]).squeeze(1)
    else:
        every_set = problem.keep.lists()
        value = formulas.keep_set_logprobs(log_p, problem.labels[rows], [every_set[row] for row in rows])
    if index < 2 or problem.case.beta is not None:
        return Expected(value=value.detach(), differentiable=value)
    rounded = value if their is None else value + (their[rows] - value).detach()
    kl, kl_of_rounded = (
        formulas.sampled_kl(problem.case.estimator, logprobs, problem.ref_logprobs[rows])
        for logprobs in (value.detach(), rounded)
    )
    return Expected(value=kl, differentiable=kl_of_rounded)


def _divergence(problem: Problem, log_p: Tensor, rows: list[int], *, beta: float) -> Tensor:
    if problem.ref_top is None:
        return formulas.divergence(log_p, whole_logits(problem, problem.ref_operands, rows).log_softmax(1), beta=beta)
    top_log_q = problem.ref_top.logprobs[rows].double()
    return formulas.top_k_divergence(log_p, problem.ref_top.ids[rows], top_log_q, beta=beta, rest=problem.case.rest)


def term_sizes(problem: Problem, log_p: Tensor, rows: list[int], *, index: int) -> Tensor:
    """Return the size of the terms that may cancel in each entry of a gradient: p, or 1 at an id that is picked out."""
    sizes = log_p.exp()
    if index == 1:
        sizes *= 1 - (sizes * log_p).sum(1, keepdim=True) / 4  # p log p cancels against p times the entropy
    elif index == 0 or problem.case.beta is None:
        sizes.scatter_(1, problem.labels[rows, None], 1.0)
    elif problem.ref_top is not None:
        sizes.scatter_(1, problem.ref_top.ids[rows], 1.0)
    return sizes


def hidden_gradient(problem: Problem, by_logits: Gradient) -> Gradient:
    """Carry a shard's gradient back to the hidden states. The limits add up both as a bias and as noise would."""
    parts = zip(torch.stack(by_logits).split(_HEAD_CHUNK, dim=2), problem.operands[1].split(_HEAD_CHUNK), strict=True)
    products = torch.stack([columns @ part.double() for columns, part in parts]).sum(0)
    values, off_label, bias = groups.all_reduce(products, problem.group)
    variance = by_logits.limits.square().sum(1, keepdim=True) * problem.operands[1][:_HEAD_CHUNK].double().var()
    noise = groups.all_reduce(variance, problem.group).sqrt()
    return Gradient(values=values, off_label=off_label, limits=bias.abs() + noise)


class HeadGradient:
    """It sums the gradient of this rank's head over the rows, times a few random vectors to save memory."""

    def __init__(self, problem: Problem) -> None:
        self._hidden, weight = problem.operands
        self._directions = torch.randn(weight.shape[1], _DIRECTIONS, dtype=torch.float64, device=problem.device)
        self._sums = self._directions.new_zeros(3, len(weight), _DIRECTIONS)

    def add(self, by_logits: Gradient, rows: list[int]) -> None:
        hidden = self._hidden[rows].double()
        along = hidden @ self._directions
        self._sums[0] += by_logits.values.T @ along
        self._sums[1] += by_logits.off_label.T @ along
        self._sums[2] += by_logits.limits.square().T @ (along.square() + hidden.square().sum(1, keepdim=True))

    def result(self) -> Gradient:
        return Gradient(values=self._sums[0], off_label=self._sums[1], limits=self._sums[2].sqrt())

    def projected(self, grad: Tensor) -> Tensor:
        return torch.cat([part.double() @ self._directions for part in grad.split(_HEAD_CHUNK)])
