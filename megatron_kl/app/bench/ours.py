"""This package's ops as contenders."""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_kl.app.bench.contenders import Contender, Function
from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem
from megatron_kl.app.options import BenchOptions
from megatron_kl.ops.hidden import score_hidden
from megatron_kl.ops.kernels.registry import choose_backend
from megatron_kl.ops.logits import score_logits

OURS = "megatron-kl"


def resolve_backend(name: str, device: torch.device) -> str:
    """The back end that `name` runs on `device`. One that is unknown or can't run is the user's error."""
    try:
        return choose_backend(name, device).name
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"--backend {name}: {error}") from error


def _reference(problem: Problem) -> dict[str, Any]:
    if not problem.case.exact:
        return {"ref_logprobs": problem.ref_logprobs}
    if problem.case.op == "logits":
        return {"ref_logits": problem.ref_logits}
    ref_hidden, ref_weight = problem.ref_operands
    return {"ref_hidden": ref_hidden, "ref_weight": ref_weight}


def _build(problem: Problem, **settings: Any) -> Function:
    op: Any = score_hidden if problem.case.op == "hidden" else score_logits

    def run(*operands: Tensor) -> Outputs:
        scores = op(
            *operands,
            problem.labels,
            estimator=problem.case.estimator,
            mask=problem.mask,
            tp_group=problem.group,
            **_reference(problem),
            **settings,
        )
        return Outputs(logprobs=scores.logprobs, entropy=scores.entropy, kl=scores.kl)

    return run


def contenders(options: BenchOptions) -> list[Contender]:
    """With and without entropy, the first is what the others are compared with."""
    found = []

    def add(name: str, *, entropy: bool, graph: bool = False, **settings: Any) -> None:
        for backend in options.backends:
            contender = Contender(
                name=name if len(options.backends) == 1 else f"{name} [{backend}]",
                build=functools.partial(_build, entropy=entropy, backend=backend, **settings),
                package="megatron_kl",
                entropy=entropy,
                kl="any",
                graph=graph,
                backend=backend,
            )
            found.append(contender)

    if options.op == "hidden":
        add(OURS, entropy=True)
        add(f"{OURS}, recompute", entropy=True, recompute=True)
        add(OURS, entropy=False)
        return found
    add(f"{OURS}, in place", entropy=True, inplace=True)
    add(OURS, entropy=True)
    if options.cuda_graph:
        add(f"{OURS}, CUDA graph", entropy=True, graph=True, inplace=True)
    add(f"{OURS}, in place", entropy=False, inplace=True)
    return found
