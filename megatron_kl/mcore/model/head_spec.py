"""A model's head as data: what it does to the hidden states, or why we can't tell."""

import dataclasses
import inspect
from typing import Any

import torch

from megatron_kl._support import first_that_applies
from megatron_kl.mcore import core


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """Unless the head is opaque, its logits are `scale * hidden @ weight.T`."""

    scale: float = 1.0
    fp32_logits: bool = False  # whether the layer keeps its GEMM's fp32 result
    opaque_because: str | None = None  # ends the sentence "The head can't be fused, because ..."
    has_output_processor: bool = False  # whether the model's forward takes that hook, which 0.16 lacks


def describe_head(model: Any) -> HeadSpec:
    """Raises if the model can't be scored at all."""
    if not _defined_by_megatron(model, "compute_language_model_loss"):
        raise ValueError(f"{type(model).__name__} has its own compute_language_model_loss, which scoring would bypass")
    has_output_processor = "output_processor" in inspect.signature(type(model).forward).parameters
    return HeadSpec(
        scale=model.config.mup_output_mult if getattr(model.config, "use_mup", False) else 1.0,
        fp32_logits=getattr(model.output_layer, "output_dtype", None) == torch.float32,
        opaque_because=_why_opaque(model, has_output_processor=has_output_processor),
        has_output_processor=has_output_processor,
    )


def _defined_by_megatron(model: Any, method: str) -> bool:
    return getattr(getattr(model, method, None), "__module__", "megatron.core.").startswith("megatron.core.")


def _why_opaque(model: Any, *, has_output_processor: bool) -> str | None:
    layer = model.output_layer
    config = model.config
    is_plain = type(layer) is core("tensor_parallel").ColumnParallelLinear and not list(layer.children())
    is_hooked = "forward" in vars(layer) or layer._forward_hooks
    transforms_logits = (
        not _defined_by_megatron(model, "_scale_logits")
        or not _defined_by_megatron(model, "_postprocess")
        or getattr(config, "final_logit_softcapping", None)
        or (getattr(config, "use_mup", False) and not has_output_processor)
    )
    reasons = {
        "its head is wrapped, hooked or has an adapter": not is_plain or is_hooked,
        "its head has a bias": getattr(layer, "bias", None) is not None,
        "it predicts several tokens": config.mtp_num_layers,
        "it defers the head's weight gradient": config.defer_embedding_wgrad_compute,
        "its head's weight is sharded beyond tensor parallelism": getattr(layer, "gtp_remat_size", 1) > 1,
        "it transforms its logits": transforms_logits,
    }
    return first_that_applies(reasons)
