"""Build Megatron's GPTModel for a Hugging Face checkpoint, in a parallel layout."""

import dataclasses
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig

from megatron_kl._support import require
from megatron_kl.app.model import layers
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
    if layout.ep > 1 and dtype_name(layout) == "fp16":
        raise ValueError("Megatron's loss scaling doesn't support expert parallelism: use --dtype bf16")


def reference_layout(arch: Architecture, layout: Layout) -> Layout:
    """The policy's layout for a second model, which may have no experts to split. Raises unless it divides it."""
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


def uses_transformer_engine(layout: Layout) -> bool:
    if layout.transformer_impl == "transformer_engine":
        require("transformer_engine.pytorch", "te")
        if not torch.cuda.is_available():
            raise ValueError("Transformer Engine needs a GPU: use --transformer-impl local")
        return True
    return layout.transformer_impl == "auto" and torch.cuda.is_available() and bool(find_spec("transformer_engine"))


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


def _spec(config: Any, transformer_engine: bool, vp_stage: int | None) -> Any:
    if transformer_engine:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=config.num_moe_experts, qk_layernorm=config.qk_layernorm
        )
    count = get_num_layers_to_build(config, vp_stage=vp_stage)
    return TransformerBlockSubmodules(layer_specs=[layers.local_layer_spec(config)] * count, layer_norm=layers.RMSNorm)


def build_model(folder: Path, layout: Layout, **overrides: Any) -> list[Any]:
    """This rank's chunks, with the weights in `folder`. `overrides` go to Megatron's TransformerConfig."""
    arch = hf_weights.read_architecture(folder)
    check_fit(arch, layout)
    config = transformer_config(arch, layout, **overrides)
    multiple = _SHARD_MULTIPLE * layout.tp
    pp_rank = parallel_state.get_pipeline_model_parallel_rank()
    chunks = []
    for index in range(layout.vpp):
        vp_stage = index if layout.vpp > 1 else None
        model = GPTModel(
            config,
            _spec(config, uses_transformer_engine(layout), vp_stage),
            vocab_size=-(-arch.vocab_size // multiple) * multiple,
            max_sequence_length=arch.max_length,
            pre_process=(pp_rank, index) == (0, 0),
            post_process=(pp_rank, index) == (layout.pp - 1, layout.vpp - 1),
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
        hf_weights.load(model, folder)
        chunks.append(Float16Module(config, model) if config.bf16 or config.fp16 else model)
    return chunks
