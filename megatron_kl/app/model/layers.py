"""Supply the two layers that Megatron's local spec lacks for sequence and context parallelism and packing."""

import contextlib
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megatron_kl.distributed import groups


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
    """This is core attention on SDPA, for one sequence of a pack at a time. Context parallelism gathers the keys."""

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
        cp_size = groups.size(self.cp_group)
        lengths = [len(query)]
        if packed_seq_params is not None:
            lengths = _local_lengths(packed_seq_params, tokens=len(query), cp_size=cp_size)
            query = query[:, None]
            key = key[:, None]
            value = value[:, None]
        if cp_size == 1:
            parts = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
            contexts = list(itertools.starmap(self._attend, parts))
        else:
            both = tensor_parallel.gather_from_sequence_parallel_region(
                torch.cat([key, value], -1), group=self.cp_group
            )
            by_rank = both.unflatten(0, (cp_size, -1))
            contexts = list(map(self._attend_zigzag, query.split(lengths), by_rank.split(lengths, dim=1)))
        return torch.cat(contexts).flatten(2)

    def _attend_zigzag(self, query: Tensor, by_rank: Tensor) -> Tensor:
        """`by_rank` [cp, s, b, heads, 2 d] are a sequence's keys and values, split as `zigzag_positions` says."""
        rank = groups.rank(self.cp_group)
        fronts, backs = by_rank.tensor_split(2, dim=1)
        key, value = torch.cat([fronts.flatten(0, 1), backs.flip(0).flatten(0, 1)]).chunk(2, -1)
        front, back = query.tensor_split(2)
        pieces = [(front, (rank + 1) * len(front)), (back, len(key) - rank * len(back))]
        return torch.cat([self._attend(piece, key[:end], value[:end]) for piece, end in pieces if len(piece)])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [s, b, heads, d], and the queries are those of the last keys."""
        hidden_keys = 0 if self.config.window_size is None else max(len(key) - 1 - self.config.window_size[0], 0)
        if len(query) == len(key) and not hidden_keys:
            return self._sdpa(query, key, value, mask=None)
        # SDPA's own causal mask starts at the first key. With the queries reversed, ours depends on row + column
        # alone, and so is a view of one vector.
        diagonals = query.new_zeros(len(query) + len(key) - 1)
        diagonals[len(key) :] = -math.inf
        diagonals[:hidden_keys] = -math.inf  # those before a sliding window
        return self._sdpa(query.flip(0), key, value, mask=diagonals.unfold(0, len(key), 1)).flip(0)

    def _sdpa(self, query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None) -> Tensor:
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
        return context.permute(2, 0, 1, 3)


def _local_lengths(packed: Any, *, tokens: int, cp_size: int) -> list[int]:
    """Count this rank's tokens of each sequence. Padding behind the last boundary is a sequence of its own."""
    lengths = getattr(packed, "local_lengths", None)
    if lengths is None:  # someone else's pack, so the host has to wait for the device
        offsets = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        boundaries = [min(offset // cp_size, tokens) for offset in offsets.tolist()]
        lengths = [end - begin for begin, end in itertools.pairwise([*boundaries, tokens])]
    return [length for length in lengths if length]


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
