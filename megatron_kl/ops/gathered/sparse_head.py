"""Choose between a GEMM and one dot product an id, for the tokens that need only the logits of their keep sets."""

import torch
from torch import Tensor

from megatron_kl.ops.kernels.gathered_contract import gathered_of
from megatron_kl.ops.kernels.registry import AUTO, choose_backend
from megatron_kl.ops.request import Request

# A gathered logit moves a row of the weight and of its gradient, and costs as much as this many logits of a GEMM.
_CPU_COST = 64  # one core breaks even at 32, and many cores share the memory's bandwidth
_GPU_FP32_COST = 100  # on a GPU, both are derived from an H100's bandwidth and arithmetic
_GPU_HALF_COST = 1000
_PLAIN_FACTOR = 10  # the torch back end makes copies of those rows


def gathering_is_cheaper(request: Request, *, weight: Tensor, num_with_set: int) -> bool:
    """Decide from numbers that all tensor-parallel ranks share. Each reckons with all ids, as one may have them."""
    if not weight.is_cpu and torch.are_deterministic_algorithms_enabled():
        return False  # a GPU adds to the weight's gradient in no fixed order
    cost = _CPU_COST
    if not weight.is_cpu:
        cost = _GPU_FP32_COST if weight.dtype == torch.float32 else _GPU_HALF_COST
    backend = request.backend
    if backend == AUTO and not torch.compiler.is_compiling():
        backend = choose_backend(backend, weight.device).name
    if backend == "torch":
        cost *= _PLAIN_FACTOR
    # However few rows a GEMM has, it moves the whole weight.
    return gathered_of(request).set_ids.shape[0] * cost <= weight.shape[0] * (num_with_set + cost)
