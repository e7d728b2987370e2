"""This module has a tiny model and task that need no download: given one hexadecimal digit, count on from it."""

import itertools
import json
from pathlib import Path
from typing import Any

import torch

from megatron_kl._support import require
from megatron_kl.data.prompts import Prompt
from megatron_kl.mcore.hf.architecture import Architecture
from megatron_kl.mcore.hf.names import hf_shapes

NAME = "builtin"
DIGITS = "0123456789abcdef"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(DIGITS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}


def write_model(folder: Path, seed: int, config: dict[str, Any] = CONFIG) -> None:
    """Write a random Llama with its tokenizer, as a Hugging Face folder. Its policy starts out almost uniform."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.ones(shape)
        if len(shape) == 1
        else torch.randn(shape, generator=generator) * (1 if "embed" in name else 0.02)
        for name, shape in hf_shapes(Architecture.from_config(config)).items()
    }
    require("safetensors.torch", "train").save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    tokenizers = require("tokenizers", "train")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({digit: i for i, digit in enumerate(DIGITS)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def prompts() -> list[Prompt]:
    return [Prompt(f"the built-in prompt {digit}", None, [index], {}) for index, digit in enumerate(DIGITS)]


def count_up(prompt_ids: list[int], response_ids: list[int]) -> float:
    """Return the share of the response's tokens that are one more than the token before, wrapping around."""
    pairs = itertools.pairwise([prompt_ids[-1], *response_ids])
    return sum(after == (before + 1) % len(DIGITS) for before, after in pairs) / len(response_ids)
