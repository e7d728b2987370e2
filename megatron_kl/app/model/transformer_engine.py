"""Decide when a model is built of Transformer Engine's layers, and with which fusions."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs

from megatron_kl._support import patched, warn_once
from megatron_kl.app.model.layout import Layout


def _why_unusable(layout: Layout, *, dtype: str) -> str | None:
    """Return why an installed Transformer Engine can't run this job."""
    try:
        import transformer_engine.pytorch  # noqa: F401
    except ImportError as error:
        return f"it fails to import ({error})"
    if layout.cp > 1 and dtype == "fp32":
        return "its context-parallel attention needs --dtype bf16 or fp16"
    return None


def is_chosen(layout: Layout, *, dtype: str) -> bool:
    """Return whether to use Transformer Engine, and raise where it was asked for by name and can't run."""
    if layout.transformer_impl == "local":
        return False
    is_optional = layout.transformer_impl == "auto"
    has_gpu = torch.cuda.is_available()
    is_installed = find_spec("transformer_engine") is not None
    if is_optional and not (has_gpu and is_installed):
        return False
    if not has_gpu:
        raise ValueError("Transformer Engine needs a GPU: use --transformer-impl local")
    if not is_installed:
        raise ValueError(
            "Transformer Engine is not installed. It comes with megatron-kl's 'te' extra: run "
            "pip install --no-build-isolation '.[te]' in the checkout."
        )
    reason = _why_unusable(layout, dtype=dtype)
    if reason and not is_optional:
        raise ValueError(f"Transformer Engine can't be used, because {reason}")
    if reason:
        warn_once(f"Transformer Engine can't be used, because {reason}. The model gets Megatron's local layers.")
    return reason is None


def fusions(*, has_experts: bool, for_ddp: bool) -> dict[str, bool]:
    return {
        "apply_rope_fusion": True,
        "bias_activation_fusion": True,  # SwiGLU, also without a bias
        "gradient_accumulation_fusion": for_ddp,
        "moe_grouped_gemm": has_experts,
    }


def build(from_spec: Callable[[Any], Any], config: Any) -> Any:
    """Return the GPTModel that `from_spec` makes of the spec of one layer."""
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=config.num_moe_experts, moe_grouped_gemm=config.moe_grouped_gemm, qk_layernorm=config.qk_layernorm
    )
    # The output layer is Megatron's own, and would insist on Apex's kernel to accumulate its gradient. It goes without
    # that fusion, since the fused head adds to DDP's buffer by itself.
    with patched(tensor_parallel.layers, _grad_accum_fusion_available=True):
        model = from_spec(spec)
    if model.post_process:
        model.output_layer.gradient_accumulation_fusion = False
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            # Megatron 0.16 leaves grouped experts unmarked, so its gradient norm would count only TP rank 0's part.
            parameter.tensor_model_parallel = True
    return model
