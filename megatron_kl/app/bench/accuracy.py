"""Hold a contender's values and gradients against float64, one output at a time."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.app.bench import expected, tolerance
from megatron_kl.app.bench.contenders import Contender, Results
from megatron_kl.app.bench.formulas import OUTPUT_NAMES, Outputs
from megatron_kl.app.bench.problem import Problem
from megatron_kl.distributed import groups

ERRORS = ("logprob_error", "entropy_error", "kl_error", "top_error", "grad_error")
_SAMPLED_LOGITS = 1 << 22  # so many are checked of a contender that isn't the user's, and held in float64 at once
_LEAST_ROWS = 8
_LOSS_SCALE = 32  # keeps the gradients of fp16 clear of both ends of its range


@dataclasses.dataclass
class _Findings:
    errors: dict[str, list[float]] = dataclasses.field(default_factory=lambda: defaultdict(list))
    largest_grad: float = 0.0
    faults: list[str] = dataclasses.field(default_factory=list)


def check(problem: Problem, contender: Contender, *, form: Outputs, run: Callable[[], Results]) -> dict[str, Any]:
    """Return a row's fields: each of ERRORS, `faults` and `correct`. This is a collective.

    `form` is an earlier run's result, and shows which outputs there are. Each of those takes one more `run`.
    An output's error is its largest absolute one. The gradient's is the first input's, over its largest entry.
    """
    if not contender.checked:
        return {**dict.fromkeys(ERRORS), "correct": None, "faults": []}
    findings = _Findings(faults=_of_all_ranks(_faults_of_form(problem, contender, form)))
    if not findings.faults:
        rows = _checked_rows(problem, all_of_them=contender.package is None)
        dtypes = [problem.dtype, *(output.dtype for output in form.differentiable if output is not None)]
        precision = tolerance.precision(problem, dtypes)
        for index, output in enumerate(form.differentiable):
            if output is not None:
                # On its own, or the logprob's gradient would drown an error in the KL's.
                with patched(problem, upstream=_upstream_of_one(problem, index=index, rows=rows)):
                    checker = _Checker(
                        problem, index=index, dtype=output.dtype, plain=contender.plain, precision=precision
                    )
                    checker.compare(run(), rows, findings)
    return _fields(groups.gather_objects(dataclasses.replace(findings, errors=dict(findings.errors)), problem.group))


def _of_all_ranks(faults: list[str]) -> list[str]:
    return [fault for theirs in groups.gather_objects(faults, dist.group.WORLD) for fault in theirs]


def _fields(ranks: Sequence[_Findings]) -> dict[str, Any]:
    fields: dict[str, Any] = dict.fromkeys(ERRORS)
    for name in ERRORS:
        errors = [error for findings in ranks for error in findings.errors.get(name, [])]
        if errors and all(map(math.isfinite, errors)):  # JSON has no NaN
            fields[name] = max(errors)
    if fields["grad_error"] is not None:
        fields["grad_error"] /= max(findings.largest_grad for findings in ranks) or 1.0
    faults = list(dict.fromkeys(fault for findings in ranks for fault in findings.faults))
    return {**fields, "correct": not faults, "faults": faults}


def _faults_of_form(problem: Problem, contender: Contender, outputs: Outputs) -> list[str]:
    """Return what rules out a comparison of the numbers."""
    faults = []
    wants_grad = problem.case.backward and outputs.loss is None
    for name, output in zip(OUTPUT_NAMES, outputs.differentiable, strict=True):
        if output is None:
            continue
        if output.shape != problem.labels.shape:
            faults.append(f"the shape of {name} is {list(output.shape)}, and not {list(problem.labels.shape)}")
        elif not output.is_floating_point():
            faults.append(f"the dtype of {name} is {output.dtype}")
        elif wants_grad and not output.requires_grad:
            faults.append(f"there is no gradient of {name}")
    if outputs.kl is None and not (contender.plain or faults):
        faults.append("it returns no logprobs" if problem.case.beta is None else "it returns no kl")
    return faults[:1]  # a KL that we add would repeat a fault of the logprobs


def _checked_rows(problem: Problem, *, all_of_them: bool) -> list[int]:
    """Space the rows evenly from the first live one to the last, where an offset that overflows would show."""
    count = max(problem.live_rows, 2) if all_of_them else _rows_at_once(problem)
    return sorted({(problem.live_rows - 1) * index // (count - 1) for index in range(count)})


def _rows_at_once(problem: Problem) -> int:
    return max(_LEAST_ROWS, _SAMPLED_LOGITS // problem.case.vocab)


def _upstream_of_one(problem: Problem, *, index: int, rows: list[int]) -> Tensor:
    """Return upstream gradients of either sign and of like sizes for this output at these rows, and 0 elsewhere."""
    drawn = problem.upstream[index, rows]
    upstream = torch.zeros_like(problem.upstream)
    upstream[index, rows] = _LOSS_SCALE * (drawn.frac() + torch.ones_like(drawn).copysign(drawn))
    return upstream


class _Checker:
    """A checker compares one output and its gradients, a few rows at a time."""

    def __init__(
        self, problem: Problem, *, index: int, dtype: torch.dtype, plain: bool, precision: tolerance.Precision
    ) -> None:
        self._problem = problem
        self._index = index
        self._name = OUTPUT_NAMES[index]
        self._plain = plain
        self._precision = precision
        # Columns that a normalizer leaves out shift all logprobs a little. Only their own dtype excuses that.
        bias = tolerance.precision(problem, [dtype]) if index == 0 else precision
        self._values = tolerance.ValueErrors(precision, of_logprobs=index == 0, bias_epsilon=bias.epsilon)
        # Keep sets differ in size, a sampled KL's slope varies, and rounded logits move the sums of a peaked row most.
        is_sampled_kl = index == 2 and problem.case.beta is None
        is_sum_by_head = index > 0 and problem.case.op == "hidden"
        self._rows_are_alike = not (problem.keep is not None or is_sampled_kl or is_sum_by_head)
        self._first = tolerance.GradientErrors(precision)
        self._head = expected.HeadGradient(problem) if problem.case.op == "hidden" else None

    def compare(self, results: Results, rows: list[int], findings: _Findings) -> None:
        problem = self._problem
        step = _rows_at_once(problem)
        for begin in range(0, len(rows), step):
            self._add_rows(results, rows[begin : begin + step], findings)
        findings.errors[ERRORS[self._index]].append(self._values.largest())
        got = results.outputs.differentiable[self._index]
        assert got is not None
        # A loss multiplies them by the mask, which doesn't remove a NaN.
        masked_fault = None if got[problem.live_rows :].isfinite().all() else "aren't finite in rows that are masked"
        faults = {f"the values of {self._name}": self._fault(self._values) or masked_fault}
        if problem.case.backward:
            faults |= self._gradient_faults(results.grads, rows)
            findings.errors["grad_error"] += self._first.largest_errors
            findings.largest_grad = max(findings.largest_grad, self._first.largest_entry)
        findings.faults += [f"{what} {fault}" for what, fault in faults.items() if fault]

    def _fault(self, errors: tolerance.ValueErrors | tolerance.GradientErrors) -> str | None:
        return errors.fault() or (errors.odd_rows() if self._rows_are_alike else None)

    def _add_rows(self, results: Results, rows: list[int], findings: _Findings) -> None:
        problem = self._problem
        outputs = results.outputs
        logits = expected.whole_logits(problem, problem.operands, rows).requires_grad_()
        log_p = logits.log_softmax(1)
        wanted = expected.output(problem, log_p, rows, index=self._index, plain=self._plain, their=outputs.logprobs)
        depth = -log_p.detach().amin(1)
        got = outputs.differentiable[self._index]
        assert got is not None
        self._values.add(got.detach()[rows], wanted.value, depth=depth)
        if self._index == 0 and outputs.top_ids is not None and outputs.top_logprobs is not None:
            error = _top_error(log_p.detach(), ids=outputs.top_ids[rows], logprobs=outputs.top_logprobs[rows])
            findings.errors["top_error"].append(error)
            if not error <= self._precision.epsilon * depth.max().item():
                findings.faults.append(f"its top k are off by up to {error:.1g}")
        if not problem.case.backward:
            return
        upstream = problem.upstream[self._index, rows].double()
        (grad,) = torch.autograd.grad(wanted.differentiable, logits, upstream)
        terms = expected.term_sizes(problem, log_p.detach(), rows, index=self._index)
        whole = tolerance.Gradient(
            values=grad,
            off_label=grad.scatter(1, problem.labels[rows, None], 0.0),
            limits=tolerance.gradient_limits(self._precision, grad, terms=terms, upstream=upstream, depth=depth),
        )
        shard = tolerance.Gradient(*(part.chunk(problem.case.ranks, dim=1)[dist.get_rank()] for part in whole))
        if self._head is not None:
            self._head.add(shard, rows)
            shard = expected.hidden_gradient(problem, shard)
        if results.grads[0] is not None:
            self._first.add(results.grads[0][rows], shard, weights=upstream.abs())

    def _gradient_faults(self, grads: Sequence[Tensor | None], rows: list[int]) -> dict[str, str | None]:
        names = ["logits"] if self._head is None else ["hidden", "weight"]
        labels = [f"the gradient of {self._name} by {name}" for name in names]
        if missing := [label for label, grad in zip(labels, grads, strict=True) if grad is None]:
            return dict.fromkeys(missing, "is missing")
        first, *head = (grad for grad in grads if grad is not None)
        largest = torch.linalg.vector_norm(first, ord=math.inf, dim=1)
        largest[rows] = 0
        stray = "isn't 0 in rows that are masked, or unused" if largest.any() else None
        faults = [self._fault(self._first) or stray]
        if self._head is not None:
            # A token's rounding is in every row of the head's gradient, so those rows don't average it out.
            errors = tolerance.GradientErrors(self._precision, shared_noise=self._first.noise())
            errors.add(self._head.projected(head[0]), self._head.result())
            faults.append(errors.fault())
        return dict(zip(labels, faults, strict=True))


def _top_error(log_p: Tensor, *, ids: Tensor, logprobs: Tensor) -> float:
    """Both the logprobs and those of the ids must be the K best. The ids themselves could differ in a tie."""
    best = log_p.topk(ids.shape[1]).values
    return torch.stack([logprobs - best, log_p.gather(1, ids) - best]).abs().max().item()
