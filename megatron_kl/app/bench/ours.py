"""Enter this package's ops as contenders."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.bench.contenders import Contender, Function
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Case, Problem
from megatron_kl.app.options import BenchOptions
from megatron_kl.ops.fused_loss import loss_from_hidden
from megatron_kl.ops.kernels.registry import choose_backend
from megatron_kl.ops.request import Scores
from megatron_kl.ops.score import score_hidden, score_logits

OURS = "megatron-kl"
LOSS_INSIDE = f"{OURS}, loss inside"


def resolve_backend(name: str, device: torch.device) -> str:
    """Return the back end that `name` runs on `device`. One that is unknown or can't run is the user's error."""
    try:
        return choose_backend(name, device).name
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"--backend {name}: {error}") from error


def _reference(problem: Problem) -> dict[str, Any]:
    if problem.ref_top is not None:
        ids, logprobs = problem.ref_top
        return {"ref_top_ids": ids, "ref_top_logprobs": logprobs, "rest": problem.case.rest}
    if not problem.case.exact:
        return {"ref_logprobs": problem.ref_logprobs}
    if problem.case.op == "logits":
        return {"ref_logits": problem.ref_logits}
    ref_hidden, ref_weight = problem.ref_operands
    return {"ref_hidden": ref_hidden, "ref_weight": ref_weight}


def request(problem: Problem) -> dict[str, Any]:
    """Return the keywords that ask for more than the plain logprob."""
    keywords = {"estimator": problem.case.estimator, **_reference(problem)}
    if problem.case.jsd_beta is not None:
        keywords["jsd_beta"] = problem.case.jsd_beta
    if problem.keep is not None:
        keywords["keep_ids"] = problem.keep.ids
        keywords["keep_offsets"] = problem.keep.offsets
    return keywords


def outputs_of(scores: Scores) -> Outputs:
    return Outputs(
        logprobs=scores.logprobs,
        entropy=scores.entropy,
        kl=scores.kl,
        top_ids=scores.top_ids,
        top_logprobs=scores.top_logprobs,
    )


def _build(problem: Problem, *, plain: bool = False, **settings: Any) -> Function:
    op: Any = score_hidden if problem.case.op == "hidden" else score_logits

    def run(*operands: Tensor) -> Outputs:
        asked = {} if plain else request(problem)
        scores = op(*operands, problem.labels, mask=problem.mask, tp_group=problem.group, **asked, **settings)
        return outputs_of(scores)

    return run


def _weighted_sum(scores: Scores, *upstream: Tensor) -> Tensor:
    """This loss gives each score the upstream gradient that the other contenders' scores get."""
    pairs = zip(outputs_of(scores).differentiable, upstream, strict=True)
    return functools.reduce(torch.add, [values * weights for values, weights in pairs if values is not None])


def _build_with_loss(problem: Problem, **settings: Any) -> Function:
    def run(hidden: Tensor, weight: Tensor) -> Outputs:
        keywords = {"mask": problem.mask, "tp_group": problem.group, **request(problem), **settings}
        upstream = problem.upstream.unbind()
        loss, scores = loss_from_hidden(hidden, weight, problem.labels, _weighted_sum, upstream, **keywords)
        return outputs_of(scores)._replace(loss=loss)

    return run


def contenders(options: BenchOptions, case: Case) -> list[Contender]:
    """Return our rows. With and without entropy, the first is what the others are compared with."""
    rows = []

    def add(
        name: str, build: Callable[..., Function] = _build, *, entropy: bool, graph: bool = False, **settings: Any
    ) -> None:
        for backend in options.backends:
            contender = Contender(
                name=name if len(options.backends) == 1 else f"{name} [{backend}]",
                build=functools.partial(build, entropy=entropy, backend=backend, **settings),
                package="megatron_kl",
                entropy=entropy,
                kl="any",
                plain=settings.get("plain", False),
                graph=graph,
                backend=backend,
            )
            rows.append(contender)

    fastest: dict[str, Any] = {}
    lead = OURS
    if case.op == "logits":
        fastest = {"inplace": True}
        lead = f"{OURS}, in place"

    add(lead, entropy=options.entropy, **fastest)
    if case.op == "hidden":
        add(f"{OURS}, recompute", entropy=options.entropy, recompute=True)
        add(LOSS_INSIDE, _build_with_loss, entropy=options.entropy)
    else:
        add(OURS, entropy=options.entropy)
    if options.cuda_graph and case.op == "logits":
        add(f"{OURS}, CUDA graph", entropy=options.entropy, graph=True, **fastest)
    if options.entropy:
        add(lead, entropy=False, **fastest)
    if options.entropy and case.op == "hidden":
        add(LOSS_INSIDE, _build_with_loss, entropy=False)
    if options.top_k is not None:
        add(f"{lead}, with its top {options.top_k}", entropy=False, top_k=options.top_k, **fastest)
    if case.distils:
        add(f"{lead}, plain logprob", entropy=False, plain=True, **fastest)
    return rows
