"""Read Hugging Face safetensors into a Megatron model, each rank only its part."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_kl._support import require
from megatron_kl.mcore.hf.architecture import Architecture
from megatron_kl.mcore.hf.names import EMBEDDING, OUTPUT, hf_shapes, pieces, shards_of
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.ops import groups

INDEX = "model.safetensors.index.json"
# Everything but weights that a model's folder needs.
SIDE_FILES = ("config.json", "generation_config.json", "*token*.json", "vocab.json", "merges.txt", "*.jinja", "*.model")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} isn't valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_architecture(folder: Path) -> Architecture:
    if not (folder / "config.json").is_file():
        raise ValueError(f"{folder} is no model folder: it has no config.json")
    return Architecture.from_config(read_json(folder / "config.json"))


def open_tensors(folder: Path, arch: Architecture) -> dict[str, Any]:
    """Lazy slices by name, after checking that they are exactly the architecture's tensors."""
    safetensors = require("safetensors", "train")
    names = set(read_json(folder / INDEX).get("weight_map", {}).values()) if (folder / INDEX).is_file() else None
    tensors = {}
    for path in sorted(folder / name for name in names or ["model.safetensors"]):
        if not path.is_file():
            raise ValueError(f"{path} is missing. Weights have to be in safetensors files.")
        try:
            file = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from None
        tensors.update({name: file.get_slice(name) for name in file.keys() if not name.endswith("rotary_emb.inv_freq")})  # noqa: SIM118
    if arch.tied and OUTPUT in tensors:
        copy = tensors.pop(OUTPUT)
        if not torch.equal(tensors.setdefault(EMBEDDING, copy)[:64], copy[:64]):
            raise ValueError(f"{folder} sets tie_word_embeddings, but its {OUTPUT} differs from its embedding")
    expected = hf_shapes(arch)
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors or name not in expected:
            raise ValueError(f"{folder} {'lacks the' if name in expected else 'has an unexpected'} tensor {name}")
        if (shape := tuple(tensors[name].get_shape())) != expected[name]:
            raise ValueError(f"{name} in {folder} has shape {shape}, but config.json implies {expected[name]}")
    return tensors


def fill(sharded: Mapping[str, Any], folder: Path) -> None:
    """Copy the checkpoint into the tensors of a sharded state dict. Padding of the vocabulary becomes 0."""
    arch = read_architecture(folder)
    tensors = open_tensors(folder, arch)
    for entry in sharded.values():
        for shard in shards_of(entry):
            shard.data.detach().zero_()
            for piece in pieces(shard, arch):
                piece.local.copy_(tensors[piece.name][piece.place])


def fill_checked(sharded: Mapping[str, Any], folder: Path, chunks: Chunks, *, vocab_size: int | None = None) -> None:
    """`fill` for a model that wasn't built from `folder`, and so might have other sizes."""
    with groups.failing_together(chunks.world):
        arch = read_architecture(folder)
        config = chunks.config
        theirs = (arch.layers, arch.hidden_size, arch.heads, arch.kv_heads, arch.head_dim, arch.intermediate_size)
        inner = config.moe_ffn_hidden_size if config.num_moe_experts else config.ffn_hidden_size
        ours = (config.num_layers, config.hidden_size, config.num_attention_heads, config.num_query_groups)
        tied = chunks.models[0].share_embeddings_and_output_weights
        if (
            (*ours, config.kv_channels, inner) != theirs
            or arch.vocab_size > chunks.models[0].vocab_size
            or tied != arch.tied
        ):
            raise ValueError(f"the model in {folder} has other sizes than the policy, or ties its embeddings otherwise")
        if vocab_size is not None and arch.vocab_size < vocab_size:
            raise ValueError(f"the model in {folder} has only {arch.vocab_size} tokens, and vocab_size is {vocab_size}")
        fill(sharded, folder)


def load(model: torch.nn.Module, folder: Path) -> None:
    """Load one chunk, and check that none of its parameters was left out."""
    sharded = model.sharded_state_dict()  # type: ignore[operator]
    parameters = set(map(id, model.parameters()))
    sharded = {key: entry for key, entry in sharded.items() if id(entry.data) in parameters}
    written = {id(entry.data) for entry in sharded.values() if shards_of(entry)}
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in written]:
        raise ValueError(f"the checkpoint has nothing for the parameters {', '.join(missing)}")
    fill(sharded, folder)
