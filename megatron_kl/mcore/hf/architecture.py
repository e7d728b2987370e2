"""Describe the Llama-family architectures, read from a Hugging Face config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megatron_kl._support import check_integer, check_number

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# Options that change the computation, with the only values that the Megatron model reproduces.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": (),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
}
# What transformers takes where a config.json is silent, if that isn't what it takes for a Llama.
_DEFAULTS = {"mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class UnmappedError(ValueError):
    """The config may be sound, but no Megatron model of ours computes what it describes. `cause` says why, briefly."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause = cause

    def __str__(self) -> str:
        return ": ".join(self.args)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rotary settings, with transformers' precedence among the places that a config has for them."""
    parameters = config.get("rope_parameters") or {}
    rope = {"rope_theta": config.get("rope_theta", 10000.0), **(config.get("rope_scaling") or parameters)}
    if parameters.get("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
        raise ValueError(
            "the model's config.json has both rope_scaling and rope_parameters, so transformers would drop the "
            "latter's rope_theta: put all of the settings into rope_parameters"
        )
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    return rope


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    rope_base: float
    rope_linear_factor: float | None
    rope_llama3: tuple[float, ...] | None
    experts: int | None
    experts_per_token: int
    normalize_top_k: bool
    max_length: int = dataclasses.field(compare=False)
    sliding_window: int | None = None  # a token sees this many, itself among them

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = f"the {field.name} in the model's config.json"
            value = getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                check_integer(name, value)
            elif field.type is float:
                check_number(name, value)

    @property
    def window_size(self) -> tuple[int, int] | None:
        """This is the sliding window as Megatron counts it: the tokens before a token, and those after it."""
        return None if self.sliding_window is None else (self.sliding_window - 1, 0)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Refuse, by name, whatever would make the Megatron model compute something else."""
        kind = config.get("model_type")
        if kind not in MODEL_TYPES or not all(
            name.endswith("ForCausalLM") for name in config.get("architectures") or []
        ):
            raise UnmappedError(
                f"the architecture {config.get('architectures') or ''} of model_type {kind!r} isn't supported",
                f"use a causal model of type {', '.join(MODEL_TYPES)}, or build it yourself and use KLRegularizer",
            )
        config = {**_DEFAULTS.get(kind, {}), **config}
        rope = _rope(config)
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        options = {**config, **rope, "rope_type": rope_type}
        for name, allowed in {**_REQUIRED, "rope_type": ("default", "linear", "llama3")}.items():
            if options.get(name) is not None and options[name] not in allowed:
                supported = f"only {' or '.join(map(repr, allowed))} is" if allowed else "use a model without it"
                raise UnmappedError(f"the model's config option {name}={options[name]!r} isn't supported", supported)
        if set(config.get("layer_types") or []) - {"full_attention"}:
            raise UnmappedError("the model's config option layer_types isn't supported", "only 'full_attention' is")
        # transformers takes a Mistral with layer_types for a Ministral, where they decide which layers have a window.
        has_window = kind == "mistral" and not config.get("layer_types")
        try:
            heads = config["num_attention_heads"]
            moe = kind == "qwen3_moe"
            return cls(
                vocab_size=config["vocab_size"],
                hidden_size=config["hidden_size"],
                intermediate_size=config["moe_intermediate_size" if moe else "intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=config.get("head_dim") or (128 if kind == "qwen3" else config["hidden_size"] // heads),
                norm_eps=config.get("rms_norm_eps", 1e-6),
                tied=config.get("tie_word_embeddings", False),
                qkv_bias=kind == "qwen2",
                qk_norm=kind.startswith("qwen3"),
                rope_base=rope["rope_theta"],
                rope_linear_factor=rope["factor"] if rope_type == "linear" else None,
                rope_llama3=tuple(rope[name] for name in _LLAMA3_ROPE) if rope_type == "llama3" else None,
                experts=(config.get("num_local_experts") or config["num_experts"]) if moe else None,
                experts_per_token=config["num_experts_per_tok"] if moe else 2,
                normalize_top_k=config.get("norm_topk_prob", False) if moe else True,
                max_length=config.get("max_position_embeddings", 2048),
                sliding_window=config["sliding_window"] if has_window else None,
            )
        except KeyError as error:
            raise ValueError(f"the model's config.json has no {error.args[0]}") from None
        except TypeError:
            raise ValueError("the model's config.json has a size that isn't a number") from None
