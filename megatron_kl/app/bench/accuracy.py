"""Measure a contender's errors against float64, on rows from all over a problem."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.bench import formulas
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem
from megatron_kl.distributed import groups

ERRORS = ("logprob_error", "entropy_error", "kl_error", "top_error", "grad_error")
_CHECKED_ROWS = 8
_HEAD_CHUNK = 8192  # a whole head in float64 would take gigabytes


def errors(problem: Problem, outputs: Outputs, grad: Tensor | None, *, plain: bool = False) -> dict[str, float]:
    """Return each output's largest absolute error, and that of the first input's gradient over its largest entry.

    `plain` outputs are the logprobs over the whole vocabulary, whatever the problem asks for.
    """
    rows = _checked_rows(problem)
    logits = _whole_logits(problem, problem.operands, rows).requires_grad_()
    expected = formulas.by_definition(logits, problem.labels[rows], ref_logits=None, entropy=True)
    if not plain:
        expected = _as_asked(problem, logits, expected, rows)
    largest_errors = {}
    loss = logits.new_zeros(())
    compared = zip(ERRORS[:3], outputs.differentiable, expected.differentiable, problem.upstream, strict=True)
    for name, output, wanted, upstream in compared:
        if output is None or wanted is None:
            continue
        largest_errors[name] = (output[rows] - wanted).abs().max().item()
        loss = loss + (upstream[rows] * wanted).sum()
    if outputs.top_ids is not None and outputs.top_logprobs is not None:
        largest_errors["top_error"] = _top_error(logits, ids=outputs.top_ids[rows], logprobs=outputs.top_logprobs[rows])
    if grad is not None:
        expected_grad = _first_inputs_grad(problem, torch.autograd.grad(loss, logits)[0])
        largest = expected_grad.abs().max().item() or 1.0  # keep sets can leave a shard with no gradient
        largest_errors["grad_error"] = (grad[rows] - expected_grad).abs().max().item() / largest
    return largest_errors


def _checked_rows(problem: Problem) -> list[int]:
    """Space the rows evenly from the first live one to the last, where an offset that overflows would show."""
    last = problem.live_rows - 1
    return sorted({last * index // (_CHECKED_ROWS - 1) for index in range(_CHECKED_ROWS)})


def _top_error(logits: Tensor, *, ids: Tensor, logprobs: Tensor) -> float:
    """Both the logprobs and those of the ids must be the K best. The ids themselves could differ in a tie."""
    log_p = logits.log_softmax(1)
    best = log_p.topk(ids.shape[1]).values
    return torch.stack([logprobs - best, log_p.gather(1, ids) - best]).abs().max().item()


def _whole_logits(problem: Problem, operands: list[Tensor], rows: list[int]) -> Tensor:
    shard = operands[0][rows].double()
    if problem.case.op == "hidden":
        shard = torch.cat([shard @ part.double().T for part in operands[1].split(_HEAD_CHUNK)], dim=1)
    return groups.all_gather(shard.T, problem.group).T.detach()


def _as_asked(problem: Problem, logits: Tensor, plain: Outputs, rows: list[int]) -> Outputs:
    """Return the plain outputs with the problem's keep sets and divergence."""
    case = problem.case
    if problem.keep is not None:
        every_set = problem.keep.lists()
        sets = [every_set[row] for row in rows]
        plain = plain._replace(logprobs=formulas.keep_set_logprobs(logits, problem.labels[rows], sets))
    if case.beta is None:
        return formulas.with_kl(plain, case.estimator, problem.ref_logprobs[rows])
    log_p = logits.log_softmax(1)
    if problem.ref_top is None:
        log_q = _whole_logits(problem, problem.ref_operands, rows).log_softmax(1)
        return plain._replace(kl=formulas.divergence(log_p, log_q, beta=case.beta))
    ids = problem.ref_top.ids[rows]
    top_log_q = problem.ref_top.logprobs[rows].double()
    return plain._replace(kl=formulas.top_k_divergence(log_p, ids, top_log_q, beta=case.beta, rest=case.rest))


def _first_inputs_grad(problem: Problem, grad_logits: Tensor) -> Tensor:
    shard = grad_logits.chunk(problem.case.ranks, dim=1)[dist.get_rank()]
    if problem.case.op == "logits":
        return shard
    pairs = zip(shard.split(_HEAD_CHUNK, dim=1), problem.operands[1].split(_HEAD_CHUNK), strict=True)
    products = [columns @ part.double() for columns, part in pairs]
    return groups.all_reduce(torch.stack(products).sum(0), problem.group)
