"""This module says how Megatron's tensors are made of Hugging Face's.

Tensors go by their key in the sharded state dict, which Transformer Engine's layers and the local ones share.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from megatron_kl.mcore.hf.architecture import Architecture

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
_TOP = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "output_layer.weight": OUTPUT,
    "decoder.final_layernorm.weight": "model.norm.weight",
}
_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}


def hf_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor of a checkpoint."""
    hidden = arch.hidden_size
    inner = arch.intermediate_size
    queries = arch.heads
    keys = arch.kv_heads
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, queries * arch.head_dim),
    }
    for name, heads in (("q", queries), ("k", keys), ("v", keys)):
        layer[f"self_attn.{name}_proj.weight"] = (heads * arch.head_dim, hidden)
        if arch.qkv_bias:
            layer[f"self_attn.{name}_proj.bias"] = (heads * arch.head_dim,)
        if arch.qk_norm and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (arch.head_dim,)
    if arch.experts:
        layer["mlp.gate.weight"] = (arch.experts, hidden)
    for mlp in [f"mlp.experts.{expert}" for expert in range(arch.experts)] if arch.experts else ["mlp"]:
        layer[f"{mlp}.gate_proj.weight"] = layer[f"{mlp}.up_proj.weight"] = (inner, hidden)
        layer[f"{mlp}.down_proj.weight"] = (hidden, inner)
    return {
        EMBEDDING: (arch.vocab_size, hidden),
        **{f"model.layers.{index}.{name}": shape for index in range(arch.layers) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        **({} if arch.tied else {OUTPUT: (arch.vocab_size, hidden)}),
    }


def _stack(key: str, indices: tuple[int, ...], arch: Architecture, rows: int) -> list[tuple[str, int, int]]:
    """Return the (Hugging Face name, first row, row count) that make up Megatron's unsharded tensor, top to bottom."""
    if key in _TOP:
        return [(_TOP[key], 0, rows if key.startswith("decoder") else arch.vocab_size)]
    key = key.removeprefix("decoder.layers.")
    prefix = f"model.layers.{indices[0] if indices else '?'}."
    mlp = f"{prefix}mlp.experts.{indices[1]}" if len(indices) == 2 else f"{prefix}mlp"
    if key in _LAYER:
        return [(prefix + _LAYER[key], 0, rows)]
    if key.endswith("linear_fc1.weight"):
        return [(f"{mlp}.{half}_proj.weight", 0, rows // 2) for half in ("gate", "up")]
    if key.endswith("linear_fc2.weight"):
        return [(f"{mlp}.down_proj.weight", 0, rows)]
    if key.startswith("self_attention.linear_qkv."):
        # For each key-value group: its queries, its key, its value.
        sizes = {"q": arch.heads // arch.kv_heads * arch.head_dim, "k": arch.head_dim, "v": arch.head_dim}
        return [
            (f"{prefix}self_attn.{name}_proj.{key.rsplit('.', 1)[1]}", group * size, size)
            for group in range(arch.kv_heads)
            for name, size in sizes.items()
        ]
    raise ValueError(f"no Hugging Face tensor corresponds to Megatron's {key}")


class Piece(NamedTuple):
    """`local` is a view of a Megatron shard, and equals the Hugging Face tensor `name` at `place`."""

    name: str
    place: tuple[slice, ...]
    local: Tensor


def pieces(shard: Any, arch: Architecture) -> Iterator[Piece]:
    """Return the parts of a ShardedTensor. Rows that only pad the vocabulary are in none."""
    lead = shard.prepend_axis_num
    data = shard.data.detach()
    first, *others = shard.global_offset[lead:]
    columns = [slice(offset, offset + size) for offset, size in zip(others, data.shape[1:], strict=True)]
    top = 0
    for name, source, count in _stack(shard.key, tuple(shard.global_offset[:lead]), arch, shard.global_shape[lead]):
        begin = max(top, first)
        end = min(top + count, first + len(data))
        if begin < end:
            yield Piece(
                name, (slice(source + begin - top, source + end - top), *columns), data[begin - first : end - first]
            )
        top += count


def shards_of(entry: Any) -> list[Any]:
    """Return the ShardedTensors of one entry of a sharded state dict: a fused gate and up projection has two."""
    if hasattr(entry, "build_fn"):
        return list(entry.build())
    return [entry] if hasattr(entry, "global_offset") and hasattr(entry, "local_shape") else []
