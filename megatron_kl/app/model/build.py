"""Build Megatron's GPTModel for a Hugging Face checkpoint, in a parallel layout."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_kl.app.model import layers, transformer_engine
from megatron_kl.app.model.layout import Layout
from megatron_kl.mcore.hf import weights as hf_weights
from megatron_kl.mcore.hf.architecture import Architecture
from megatron_kl.mcore.model.chunks import DTYPES

_SHARD_MULTIPLE = 64  # keeps the head's GEMMs and the kernels' loads aligned


def dtype_name(layout: Layout) -> str:
    return layout.dtype or ("bf16" if torch.cuda.is_available() else "fp32")


def check_fit(arch: Architecture, layout: Layout) -> None:
    """Raise unless the layout divides the model."""
    needs = [
        ("attention heads", arch.heads, "tp", layout.tp),
        ("key-value heads", arch.kv_heads, "tp", layout.tp),
        ("MLP columns", arch.intermediate_size, "tp", layout.tp),
        ("layers", arch.layers, "pp" if layout.vpp == 1 else "pp x vpp", layout.pp * layout.vpp),
        ("experts", arch.experts or 1, "ep", layout.ep),
    ]
    for what, count, name, size in needs:
        if count % size:
            raise ValueError(
                f"the model's {count} {what} aren't divisible by {name} {size}: choose a size that divides them"
            )
    if arch.experts and layout.tp > 1 and not layout.sequence_parallel:
        raise ValueError("a mixture of experts needs --sequence-parallel with --tp")
    if arch.sliding_window and layout.cp > 1 and transformer_engine.is_chosen(layout, dtype=dtype_name(layout)):
        raise ValueError("a sliding window needs --transformer-impl local with --cp")
    if layout.ep > 1 and dtype_name(layout) == "fp16":
        raise ValueError("Megatron's loss scaling doesn't support expert parallelism: use --dtype bf16")


def reference_layout(arch: Architecture, layout: Layout) -> Layout:
    """Return the policy's layout for a second model, which may have no experts, or raise if it doesn't fit."""
    own = layout if arch.experts else dataclasses.replace(layout, ep=1)
    try:
        check_fit(arch, own)
    except ValueError as error:
        raise ValueError(f"--ref-model: {error}") from None
    return own


def start_model_parallel(layout: Layout, seed: int = 0, timeout: float = 600) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        distributed_timeout_minutes=timeout / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def transformer_config(arch: Architecture, layout: Layout, **overrides: Any) -> Any:
    dtype = DTYPES[dtype_name(layout)]
    fields: dict[str, Any] = {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden_size,
        "ffn_hidden_size": arch.intermediate_size,
        "num_attention_heads": arch.heads,
        "num_query_groups": arch.kv_heads,
        "kv_channels": arch.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": arch.norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "add_qkv_bias": arch.qkv_bias,
        "qk_layernorm": arch.qk_norm,
        "window_size": arch.window_size,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        # Not perform_initialization=False, with which Megatron forgets to mark its tensor-parallel weights.
        **dict.fromkeys(["init_method", "output_layer_init_method", "embedding_init_method"], lambda weight: weight),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "sequence_parallel": layout.sequence_parallel,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    if arch.experts:
        fields.update(
            num_moe_experts=arch.experts,
            moe_ffn_hidden_size=arch.intermediate_size,
            moe_router_topk=arch.experts_per_token,
            moe_router_pre_softmax=not arch.normalize_top_k,
            moe_router_load_balancing_type="none",
            moe_router_dtype="fp32",
        )
    return TransformerConfig(**{**fields, **overrides})


def _local_spec(config: Any, vp_stage: int | None) -> Any:
    count = get_num_layers_to_build(config, vp_stage=vp_stage)
    return TransformerBlockSubmodules(layer_specs=[layers.local_layer_spec(config)] * count, layer_norm=layers.RMSNorm)


def _gpt_model(arch: Architecture, layout: Layout, config: Any, spec: Any, *, vp_stage: int | None) -> Any:
    multiple = _SHARD_MULTIPLE * layout.tp
    place = (parallel_state.get_pipeline_model_parallel_rank(), vp_stage or 0)
    model = GPTModel(
        config,
        spec,
        vocab_size=-(-arch.vocab_size // multiple) * multiple,
        max_sequence_length=arch.max_length,
        pre_process=place == (0, 0),
        post_process=place == (layout.pp - 1, layout.vpp - 1),
        share_embeddings_and_output_weights=arch.tied,
        position_embedding_type="rope",
        rotary_base=arch.rope_base,
        seq_len_interpolation_factor=arch.rope_linear_factor,
        vp_stage=vp_stage,
    ).to(torch.cuda.current_device())
    if arch.rope_llama3:
        # GPTModel's own rope_scaling passes on only the first of the four numbers.
        rotary = model.rotary_pos_emb
        rotary.inv_freq = rotary._apply_scaling(rotary.inv_freq, *arch.rope_llama3)
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return model


def build_model(folder: Path, layout: Layout, *, for_ddp: bool = False, **overrides: Any) -> list[Any]:
    """Return this rank's chunks, with the weights in `folder`. `overrides` go to Megatron's TransformerConfig.

    `for_ddp` promises that Megatron's DDP will wrap them, so that Transformer Engine can add to its gradient buffers.
    """
    arch = hf_weights.read_architecture(folder)
    check_fit(arch, layout)
    uses_te = transformer_engine.is_chosen(layout, dtype=dtype_name(layout))
    fusions = transformer_engine.fusions(has_experts=bool(arch.experts), for_ddp=for_ddp) if uses_te else {}
    config = transformer_config(arch, layout, **{**fusions, **overrides})
    chunks = []
    for index in range(layout.vpp):
        vp_stage = index if layout.vpp > 1 else None
        from_spec = functools.partial(_gpt_model, arch, layout, config, vp_stage=vp_stage)
        model = transformer_engine.build(from_spec, config) if uses_te else from_spec(_local_spec(config, vp_stage))
        hf_weights.load(model, folder)
        chunks.append(Float16Module(config, model) if config.bf16 or config.fp16 else model)
    return chunks
