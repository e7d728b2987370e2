"""Supply the two layers that Megatron's local spec lacks for sequence and context parallelism and packing."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.rl.sequences import zigzag_positions


class RMSNorm(torch.nn.Module):
    """This norm marks its weight, so that Megatron sums its gradient over sequence-parallel ranks."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)


class CausalAttention(torch.nn.Module):
    """This is core attention on SDPA. Context parallelism gathers keys and values, and packing builds a dense mask."""

    def __init__(self, config: Any, *, pg_collection: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.config = config
        self.cp_group = pg_collection.cp
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, packed_seq_params: Any = None, **_: Any
    ) -> Tensor:
        """Map [s, b, heads, d] to [s, b, heads * d]. A pack comes without b."""
        if attention_mask is not None:
            raise ValueError("this attention is always causal: pass attention_mask=None")
        if packed_seq_params is not None:
            query = query[:, None]
            key = key[:, None]
            value = value[:, None]
        cp_size = groups.size(self.cp_group)
        mask = None
        if cp_size > 1 or packed_seq_params is not None:
            mask = self._mask(len(query), packed_seq_params, query.device)
        if cp_size > 1:
            both = tensor_parallel.gather_from_sequence_parallel_region(
                torch.cat([key, value], -1), group=self.cp_group
            )
            key, value = both.chunk(2, -1)
        query, key, value = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        dropout = self.config.attention_dropout if self.training else 0.0
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else contextlib.nullcontext():
            context = F.scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                dropout_p=dropout,
                is_causal=mask is None,
                scale=self.scale,
                enable_gqa=True,
            )
        return context.permute(2, 0, 1, 3).flatten(2).contiguous()

    def _mask(self, length: int, packed: Any, device: torch.device) -> Tensor:
        cp_size = groups.size(self.cp_group)
        if packed is None:
            boundaries = torch.tensor([0, length * cp_size], device=device)
        else:
            boundaries = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        places = [torch.stack(zigzag_positions(boundaries, length, cp_size, rank)) for rank in range(cp_size)]
        (query_ids, query_index) = places[groups.rank(self.cp_group)]
        (key_ids, key_index) = torch.cat(places, 1)
        return (query_ids[:, None] == key_ids) & (query_index[:, None] >= key_index)


def local_layer_spec(config: Any) -> Any:
    """Return Megatron's local spec of one transformer layer, with the norm and attention above."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None  # 0.16.1 reads this name even without Transformer Engine
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    layer = spec.submodules
    attention = spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.core_attention = CausalAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec
