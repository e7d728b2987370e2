"""A model's head as data: what it does to the hidden states, or why it can't be fused. It is found out by a trial."""

import contextlib
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from megatron_kl._support import first_that_applies, patched
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.model.lazy_logits import LazyLogits
from megatron_kl.mcore.model.output_layer import defined_by_megatron, projections, putting_off
from megatron_kl.ops import groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """How the output layer behaved at start-up. Each later call is followed anew: see `lazy_logits`."""

    opaque_because: str | None = None  # ends the sentence "The head can't be fused, because ..."
    scale: float = 1.0
    softcap: float | None = None
    adapters: int = 0  # low-rank products beside the main one
    mtp_depth: int = 0

    def features(self) -> list[str]:
        """In words, what sets it apart from a plain product."""
        features = {
            f"a scale of {self.scale:g}": not math.isclose(self.scale, 1),
            f"a soft cap of {self.softcap or 0:g}": self.softcap is not None,
            "a LoRA": self.adapters,
            "multi-token prediction left to Megatron": self.mtp_depth,
        }
        return [feature for feature, applies in features.items() if applies]


def describe_head(chunks: Chunks) -> HeadSpec:
    """A collective over the last stage's tensor-parallel ranks."""
    model = chunks.last
    assert model is not None
    reason = _why_not_to_try(model)
    spec = HeadSpec(opaque_because=reason) if reason else _try_out(chunks, model)
    # The ranks of one head must take one path, though a trial's numbers are each rank's own.
    reasons = [each for each in groups.gather_objects(spec.opaque_because, chunks.tp) if each]
    return dataclasses.replace(
        spec, opaque_because=reasons[0] if reasons else None, mtp_depth=model.config.mtp_num_layers or 0
    )


def _why_not_to_try(model: Any) -> str | None:
    layer = model.output_layer
    linears = projections(layer)
    is_hooked = any(module._forward_hooks or module._backward_hooks for module in (layer, *linears))
    has_own_gemm = any(not defined_by_megatron(linear, "_forward_impl") for linear in linears)
    reasons = {
        f"its head is a {type(layer).__name__}, with no ColumnParallelLinear in it": not linears,
        "its head is hooked, or has an adapter that is": is_hooked,
        "its head has a bias": any(linear.bias is not None for linear in linears),
        "its head has a matrix product of its own": has_own_gemm,
        "it defers the head's weight gradient": model.config.defer_embedding_wgrad_compute,
        "its head's weight is sharded beyond tensor parallelism": any(
            getattr(linear, "gtp_remat_size", 1) > 1 for linear in linears
        ),
    }
    return first_that_applies(reasons)


def _try_out(chunks: Chunks, model: Any) -> HeadSpec:
    """Run the layer on a few random rows, as it is and with its GEMMs put off, and compare."""
    layer = model.output_layer
    linears = projections(layer)
    tied = model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else None
    weight = linears[0].weight if tied is None else tied
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(4, 1, weight.shape[1], generator=generator, device="cpu").to(weight.device, weight.dtype)

    def logits() -> Tensor:
        return layer(hidden, weight=tied, runtime_gather_output=False)[0]

    with chunks.scoring(), contextlib.ExitStack() as stack:
        for module in layer.modules():
            # DDP's hooks would start a gather of parameters that no forward pass is there to finish.
            stack.enter_context(patched(module, _forward_pre_hooks={}))
        try:
            own = logits()
            with torch.enable_grad(), putting_off(linears, chunks.tp) as trace:
                lazy = logits()
        except Exception as error:  # a layer that wants more than a trial gives is still right on its own path
            return HeadSpec(opaque_because=f"its head raised {error!r} in a trial")
        if not isinstance(lazy, LazyLogits) or not lazy.is_pending:
            return HeadSpec(opaque_because=why_computed(trace.computed_for))
        operands = lazy.formula.operands(chunks.tp)
        whole = groups.all_gather(operands.hidden, chunks.tp) if operands.sequence_parallel else operands.hidden
        fused = operands.product(whole)
    # The layer rounds a few times where we round once, and in fp32 it may use TF32.
    tolerance = max(torch.finfo(weight.dtype).eps, 1e-3) * fused.norm()
    if own.shape != fused.shape or (own.float() - fused).norm() > tolerance:
        return HeadSpec(opaque_because="its head's own logits differ from the product that it appears to compute")
    return HeadSpec(scale=operands.scale, softcap=operands.softcap, adapters=len(lazy.formula.products) - 1)


def why_computed(operation: str | None) -> str:
    if operation is None:
        return "its logits don't come straight from a ColumnParallelLinear"
    return f"it applies {operation} to its logits"
