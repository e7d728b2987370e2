"""Load a causal language model with transformers' own classes: from safetensors, and with no code from elsewhere."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch

from megatron_kl._support import patched, require, warn_once
from megatron_kl.mcore.hf.architecture import MODEL_TYPES
from megatron_kl.mcore.hf.weights import read_config

_WITH_A_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def _no_kernel(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ImportError(f"{name} is code from the Hub")


@contextlib.contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Where `kernels` is installed, some models fetch code as they are imported or built, whatever they are told."""
    with contextlib.ExitStack() as stack:
        for name in ("transformers.integrations.hub_kernels", "kernels"):
            with contextlib.suppress(ImportError):
                stack.enter_context(patched(importlib.import_module(name), get_kernel=_no_kernel))
        yield


@_without_hub_kernels()
def _model_class(config: Any) -> Any:
    """A multimodal model counts too, and is given only text."""
    transformers = require("transformers", "train")
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes and not config.is_encoder_decoder:
            return classes[type(config)]
    return None


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def checked_config(folder: Path) -> Any:
    """Return transformers' config, and raise unless one of its own classes runs the folder as a causal model."""
    transformers = require("transformers", "train")
    stated = read_config(folder)
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{folder} has the model_type {kind!r}, which transformers {transformers.__version__} doesn't know. "
            "No command runs a model's own code, so this needs a transformers that has the model."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators have kinds of their own
        raise ValueError(f"transformers can't read the config.json in {folder}: {_one_line(error)}") from error
    model_class = _model_class(config)
    names = config.architectures or []
    if model_class is None or not all(name == model_class.__name__ or name.endswith(_WITH_A_HEAD) for name in names):
        raise ValueError(f"{folder} holds {' and '.join(names) or kind}, which is no causal language model")
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True))):
        raise ValueError(f"{folder} has a quantization_config, which isn't supported: save a dequantized copy")
    _check_own_code(folder, stated, model_class)
    return config


def _check_own_code(folder: Path, stated: dict[str, Any], model_class: Any) -> None:
    """Many models came with code before transformers took it in. Ours never did, so their code is a change."""
    if not stated.get("auto_map"):
        return
    named = {str(path).rpartition(".")[2] for path in dict(stated["auto_map"]).values()}
    if stated["model_type"] in MODEL_TYPES or model_class.__name__ not in named:
        raise ValueError(
            f"the model in {folder} has code of its own, which no command runs. If transformers' "
            f"{model_class.__name__} computes the same, remove auto_map from config.json."
        )


def context_of(config: Any) -> int | None:
    """Return the most tokens that the model takes, if it says."""
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) for name in _CONTEXT_NAMES)
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


def load(folder: Path, config: Any, *, dtype: torch.dtype) -> Any:
    """Return the model on the CPU, ready to score. `config` is that of `checked_config`."""
    transformers = require("transformers", "train")
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loader = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
    caps_attention = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    # The two implementations are always given, because a config.json may name kernels on the Hub for them.
    try:
        with _without_hub_kernels():
            model, found = loader.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager" if caps_attention else None,  # SDPA has no cap
                experts_implementation=None,
                use_kernels=False,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                output_loading_info=True,
            )
    except Exception as error:
        raise ValueError(f"transformers can't load {folder}: {_one_line(error)}") from error
    if missing := found["missing_keys"]:
        raise ValueError(f"{folder} lacks the tensor {min(missing)}, which transformers would fill at random")
    if mismatched := found["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise ValueError(f"{name} in {folder} has shape {tuple(stored)}, but config.json implies {tuple(implied)}")
    if unused := found["unexpected_keys"]:
        warn_once(f"{type(model).__name__} has no use for {len(unused)} tensor(s) in {folder}, such as {min(unused)}.")
    return model.eval().requires_grad_(False)
