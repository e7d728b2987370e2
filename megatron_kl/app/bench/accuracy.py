"""A contender's errors against float64, on a problem's first rows."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.bench.formulas import Outputs, by_definition, with_kl
from megatron_kl.app.bench.problem import Problem
from megatron_kl.ops import groups

ERRORS = ("logprob_error", "entropy_error", "kl_error", "grad_error")
_CHECKED_ROWS = 8
_HEAD_CHUNK = 8192  # a whole head in float64 would take gigabytes


def errors(problem: Problem, outputs: Outputs, grad: Tensor | None) -> dict[str, float]:
    """The largest absolute error of each output, and the first input's gradient's, relative to its largest entry."""
    rows = min(_CHECKED_ROWS, problem.live_rows)
    logits = _whole_logits(problem, problem.operands, rows).requires_grad_()
    right = _right_outputs(problem, logits)
    found = {}
    loss = logits.new_zeros(())
    for name, output, wanted, upstream in zip(ERRORS[:3], outputs, right, problem.upstream, strict=True):
        if output is None or wanted is None:
            continue
        found[name] = (output[:rows] - wanted).abs().max().item()
        loss = loss + (upstream[:rows] * wanted).sum()
    if grad is not None:
        right_grad = _first_inputs_grad(problem, torch.autograd.grad(loss, logits)[0])
        found["grad_error"] = ((grad[:rows] - right_grad).abs().max() / right_grad.abs().max()).item()
    return found


def _whole_logits(problem: Problem, operands: list[Tensor], rows: int) -> Tensor:
    shard = operands[0][:rows].double()
    if problem.case.op == "hidden":
        shard = torch.cat([shard @ part.double().T for part in operands[1].split(_HEAD_CHUNK)], dim=1)
    return groups.all_gather(shard.T, problem.group).T.detach()


def _right_outputs(problem: Problem, logits: Tensor) -> Outputs:
    rows = len(logits)
    ref_logits = _whole_logits(problem, problem.ref_operands, rows) if problem.case.exact else None
    right = by_definition(logits, problem.labels[:rows], ref_logits, entropy=True)
    return with_kl(right, problem.case.estimator, problem.ref_logprobs[:rows])


def _first_inputs_grad(problem: Problem, grad_logits: Tensor) -> Tensor:
    shard = grad_logits.chunk(problem.case.ranks, dim=1)[dist.get_rank()]
    if problem.case.op == "logits":
        return shard
    pairs = zip(shard.split(_HEAD_CHUNK, dim=1), problem.operands[1].split(_HEAD_CHUNK), strict=True)
    products = [columns @ part.double() for columns, part in pairs]
    return groups.all_reduce(torch.stack(products).sum(0), problem.group)
