"""Refuse reference weights that were made for another model than the policy, in whose tensors they would run.

Settings go by Megatron's names. A folder's description may be partial, and what it doesn't state isn't compared.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_kl._support import require
from megatron_kl.mcore.hf.architecture import Architecture
from megatron_kl.mcore.hf.weights import read_architecture, read_json
from megatron_kl.mcore.model.chunks import Chunks

Settings = dict[str, Any]
# Fields of TransformerConfig that change the logits of given weights, with their values in every `Architecture`.
_FIXED = {
    "normalization": "RMSNorm",
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": "silu",
    "glu_linear_offset": 0,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "position_embedding_type": "rope",
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "window_attn_skip_freq": None,
    "qk_l2_norm": False,
    "attention_output_gate": False,
    "multi_latent_attention": False,
    "experimental_attention_variant": None,
    "enable_mhc_connections": False,
    "use_mup": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_enable_expert_bias": False,
    "moe_apply_probs_on_input": False,
    "moe_shared_expert_intermediate_size": None,
    "moe_mlp_glu_interleave_size": None,
    "moe_num_hash_layers": 0,
    "moe_shortcut_connection": False,
}
# The others, with the field of `Architecture` that each is.
_VARYING = {
    "num_layers": "layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "heads",
    "num_query_groups": "kv_heads",
    "kv_channels": "head_dim",
    "layernorm_epsilon": "norm_eps",
    "add_qkv_bias": "qkv_bias",
    "qk_layernorm": "qk_norm",
    "window_size": "window_size",
    "num_moe_experts": "experts",
    "moe_router_topk": "experts_per_token",
    "share_embeddings_and_output_weights": "tied",
}
_COMPARED = (*_FIXED, *_VARYING, "ffn_hidden_size", "moe_ffn_hidden_size", "moe_router_pre_softmax", "uses_sinkhorn")
_LLAMA3_DEFAULTS = (1.0, 4.0, 8192)  # Megatron's, for the three numbers that follow the factor


@dataclasses.dataclass(frozen=True)
class _Rope:
    rope_theta: float
    rotary_percent: float = 1.0
    linear_factor: float | None = None
    llama3_scaling: tuple[float, ...] | None = None

    def matches(self, model: Any) -> bool:
        """Compare by the frequencies, since a model doesn't keep all of the numbers that it made them from."""
        rotary = model.rotary_pos_emb
        width = int(model.config.kv_channels * self.rotary_percent)
        wanted = self.rope_theta ** -(torch.arange(0, width, 2, dtype=torch.float32) / width)
        if self.llama3_scaling:
            wanted = rotary._apply_scaling(wanted, *self.llama3_scaling)
        wanted = wanted / (self.linear_factor or 1)
        actual = rotary.inv_freq.float().cpu() / (rotary.seq_len_interpolation_factor or 1)
        return actual.shape == wanted.shape and torch.allclose(actual, wanted, rtol=1e-5, atol=0)

    def __str__(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in vars(self).items() if value not in (None, 1))


def from_architecture(arch: Architecture) -> Settings:
    return {
        **_FIXED,
        **{name: getattr(arch, field) for name, field in _VARYING.items()},
        "moe_ffn_hidden_size" if arch.experts else "ffn_hidden_size": arch.intermediate_size,
        "moe_router_pre_softmax": not arch.normalize_top_k,
        "uses_sinkhorn": False,
        "rope": _Rope(arch.rope_base, linear_factor=arch.rope_linear_factor, llama3_scaling=arch.rope_llama3),
    }


def _from_fields(fields: Mapping[str, Any]) -> Settings:
    """Read a TransformerConfig's fields and a GPTModel's arguments. Equal meanings get equal values."""
    settings = {name: fields[name] for name in _COMPARED if name in fields}
    if "moe_router_load_balancing_type" in fields:
        settings["uses_sinkhorn"] = "sinkhorn" in fields["moe_router_load_balancing_type"]
    if fields.get("add_bias_linear"):
        settings["add_qkv_bias"] = True
    if fields.get("softmax_scale") and math.isclose(fields["softmax_scale"], fields["kv_channels"] ** -0.5):
        settings["softmax_scale"] = None
    if fields.get("moe_router_topk_scaling_factor") == 1:
        settings["moe_router_topk_scaling_factor"] = None
    if fields.get("window_size"):
        settings["window_size"] = tuple(fields["window_size"])
    if "rotary_base" in fields:
        settings["rope"] = _Rope(
            fields["rotary_base"],
            rotary_percent=fields.get("rotary_percent", 1.0),
            linear_factor=fields.get("seq_len_interpolation_factor"),
            llama3_scaling=(fields["rope_scaling_factor"], *_LLAMA3_DEFAULTS) if fields.get("rope_scaling") else None,
        )
    return settings


def _from_model(model: Any) -> Settings:
    activation = model.config.activation_func
    return _from_fields(
        {
            **vars(model.config),
            "rope_scaling": None,  # a model's RoPE is compared by its frequencies, and ms-swift's has a dictionary here
            "activation_func": getattr(activation, "__name__", type(activation).__name__).lower(),
            "position_embedding_type": model.position_embedding_type,
            "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
        }
    )


def _from_arguments(args: Mapping[str, Any]) -> Settings:
    """Read Megatron-LM's command line, some of whose names are its own."""
    renamed = {
        "norm_epsilon": "layernorm_epsilon",
        "apply_layernorm_1p": "layernorm_zero_centered_gamma",
        "num_experts": "num_moe_experts",
        "use_rope_scaling": "rope_scaling",
        "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    }
    fields = {renamed.get(name, name): value for name, value in args.items()}
    if not args.get("group_query_attention", True):
        fields["num_query_groups"] = args["num_attention_heads"]
    if "swiglu" in args:
        switches = {"swiglu": "silu", "squared_relu": "squared_relu", "quick_geglu": "quick_gelu"}
        fields["activation_func"] = next((name for switch, name in switches.items() if args.get(switch)), "gelu")
        fields["gated_linear_unit"] = bool(args["swiglu"] or args.get("quick_geglu"))
    return _from_fields(fields)


def _from_run_config(path: Path) -> Settings:
    """Read Megatron Bridge's file. Its model's fields are flat, or partly under `transformer`."""
    model = require("yaml", "train").safe_load(path.read_bytes()).get("model") or {}
    fields = {**(model.get("transformer") or {}), **model}
    if isinstance(activation := fields.pop("activation_func", None), dict):
        fields["activation_func"] = activation["_target_"].rpartition(".")[2].lower()
    return _from_fields(fields)


def _from_train_manifest(path: Path) -> Settings:
    structure = read_json(path)["structure"]
    structure.setdefault("the model's sliding_window", None)  # earlier models had none
    labels = {field.name: f"the model's {field.name}" for field in dataclasses.fields(Architecture) if field.compare}
    if not structure.keys() >= set(labels.values()):
        return {}  # the earliest ones list only a few sizes
    return from_architecture(Architecture(**{name: structure[label] for name, label in labels.items()}, max_length=1))


def from_checkpoint(folder: Path, common: Mapping[str, Any]) -> Settings:
    """Return what a Megatron checkpoint says about its model. `common` is its state that isn't sharded."""
    if "args" in common:
        return _from_arguments(vars(common["args"]))
    if (folder / "run_config.yaml").is_file():
        return _from_run_config(folder / "run_config.yaml")
    if (folder / "megatron_kl.json").is_file():
        return _from_train_manifest(folder / "megatron_kl.json")
    with contextlib.suppress(ValueError):  # there is no config.json, or it is of a family that we can't read
        return from_architecture(read_architecture(folder))
    return {}


def check_same(theirs: Settings, chunks: Chunks, *, folder: Path) -> None:
    """Raise unless the policy computes with `folder`'s weights what their own model would."""
    model = chunks.models[0]
    ours = _from_model(model)
    names = [name for name in _COMPARED if name in ours and name in theirs]
    if not model.config.num_moe_experts:
        names = [name for name in names if not name.startswith("moe_") and name != "uses_sinkhorn"]
    differences = [
        f"{name} is {theirs[name]!r} there and {ours[name]!r} in the policy"
        for name in names
        if (theirs[name] or None) != (ours[name] or None)
    ]
    has_rope = ours["position_embedding_type"] == "rope" and hasattr(model, "rotary_pos_emb")
    if has_rope and "rope" in theirs and not theirs["rope"].matches(model):
        differences.append(
            f"RoPE has {theirs['rope']} there, which gives other frequencies than the policy's rotary_base "
            f"{getattr(model, 'rotary_base', '')} and scaling"
        )
    if differences:
        raise ValueError(
            f"the model in {folder} isn't the policy's architecture: {'; '.join(differences)}. Its weights would run "
            "with the policy's settings, so build it as a model of its own, and pass that as ref_model. Only a loop of "
            "your own can do that."
        )
