"""Run a model's output layer with its GEMMs deferred."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import patched
from megatron_kl.distributed import groups
from megatron_kl.mcore import core
from megatron_kl.mcore.head.formula import Formula, Product
from megatron_kl.mcore.head.lazy_logits import AutogradMode, LazyLogits, Trace


def defined_by_megatron(owner: Any, method: str) -> bool:
    """This is also true where there is no such method."""
    return getattr(getattr(owner, method, None), "__module__", "megatron.core.").startswith("megatron.core.")


def projections(layer: torch.nn.Module) -> list[Any]:
    """Return the layer's column-parallel GEMMs onto the vocabulary: its own, and an adapter's last."""
    linears = [module for module in layer.modules() if isinstance(module, core("tensor_parallel").ColumnParallelLinear)]
    widest = max((linear.output_size for linear in linears), default=0)
    return [linear for linear in linears if linear.output_size == widest]


@contextlib.contextmanager
def defer_gemms(linears: list[Any], tp_group: groups.Group) -> Iterator[Trace]:
    """Inside, the GEMMs of `linears` give lazy logits."""
    trace = Trace()
    with contextlib.ExitStack() as stack:
        for linear in linears:
            lazy_gemm = functools.partial(_gemm, linear._forward_impl, trace, groups.size(tp_group))
            stack.enter_context(patched(linear, _forward_impl=lazy_gemm))
        yield trace


def _gemm(gemm: Callable[..., Tensor], trace: Trace, tp_size: int, /, *args: Any, **options: Any) -> Tensor:
    """Stand in for `ColumnParallelLinear._forward_impl`, which Megatron calls with keywords."""
    if AutogradMode.now() != trace.mode:
        trace.has_gemm_apart = True
        return gemm(*args, **options)
    # Our op sums the hidden states' gradient over the ranks, so it may only replace a GEMM that does too.
    reduces = tp_size == 1 or options.get("allreduce_dgrad") or options.get("sequence_parallel")
    hidden = options.get("input")
    is_plain = not args and hidden is not None and hidden.dim() == 3 and options.get("bias") is None
    if hidden is None or not is_plain or not reduces or isinstance(hidden, LazyLogits) or trace.computed_for:
        return gemm(*args, **options)
    weight = options["weight"]
    sequence_parallel = bool(options.get("sequence_parallel"))
    length, rows, _ = hidden.shape
    formula = Formula(
        products=(Product(hidden=hidden, weight=weight, sequence_parallel=sequence_parallel),),
        shape=torch.Size((length * tp_size if sequence_parallel else length, rows, len(weight))),
        fp32_logits=options.get("output_dtype") == torch.float32,
    )
    return trace.defer(gemm, (), options, formula=formula, dtype=options.get("output_dtype") or weight.dtype)
