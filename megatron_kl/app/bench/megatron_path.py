"""Score as a user of Megatron-Core does: by its cross-entropy, with the entropy and the exact KL in plain torch."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kl.app.bench.formulas import Outputs
from megatron_kl.app.bench.problem import Problem
from megatron_kl.distributed import groups


def tensor_parallel() -> Any:
    """Return Megatron's module of that name, with all ranks in one tensor-parallel group."""
    state = importlib.import_module("megatron.core.parallel_state")
    if not state.model_parallel_is_initialized():
        state.initialize_model_parallel(dist.get_world_size())
    return importlib.import_module("megatron.core.tensor_parallel")


def score(problem: Problem, logits: Tensor, ref_logits: Tensor | None, *, fused: bool, entropy: bool) -> Outputs:
    parallel = tensor_parallel()
    outputs = Outputs()
    if entropy or ref_logits is not None:
        # Before the cross-entropy, which overwrites fp32 logits.
        outputs = _entropy_and_kl(problem, logits, ref_logits, entropy=entropy)
    if fused:
        fusion = importlib.import_module("megatron.core.fusions.fused_cross_entropy")
        loss = fusion.fused_vocab_parallel_cross_entropy(logits[:, None], problem.labels[:, None], problem.group)
    else:
        loss = parallel.vocab_parallel_cross_entropy(logits, problem.labels)
    return outputs._replace(logprobs=-loss.flatten())


def _entropy_and_kl(problem: Problem, logits: Tensor, ref_logits: Tensor | None, *, entropy: bool) -> Outputs:
    """Both share one exponential of the logits and two all-reduces."""
    models = [logits] if ref_logits is None else [logits, ref_logits]
    maxima = torch.stack([model.detach().amax(1, keepdim=True) for model in models]).float()
    groups.all_reduce(maxima, problem.group, op=dist.ReduceOp.MAX)
    shifted = logits - maxima[0]
    weights = shifted.exp()
    local = {"total": weights.sum(1)}
    if entropy:
        local["moment"] = (weights * shifted).sum(1)
    if ref_logits is not None:
        ref_shifted = ref_logits - maxima[1]
        local["ref_total"] = ref_shifted.exp().sum(1)
        local["gap"] = (weights * (shifted - ref_shifted)).sum(1)

    reduced = tensor_parallel().reduce_from_tensor_model_parallel_region(torch.stack(list(local.values())))
    sums = dict(zip(local, reduced, strict=True))
    total = sums["total"]
    outputs = Outputs()
    if entropy:
        outputs = outputs._replace(entropy=total.log() - sums["moment"] / total)
    if ref_logits is not None:
        outputs = outputs._replace(kl=sums["gap"] / total - total.log() + sums["ref_total"].log())
    return outputs
