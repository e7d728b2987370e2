"""Run `score` on a tiny random model of every causal architecture in transformers, and compare it with float64.

python tools/score_architectures.py [MODEL_TYPE ...]

The expected values are a float64 log_softmax of the model's own logits, with eager attention and a sequence at a time.
A type is left out if shrinking its default config gives no model that transformers itself can save, load and run.
"""

import collections
import contextlib
import io
import json
import logging
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # or importing some models would fetch kernels

import torch
import transformers
from transformers.models.auto import modeling_auto

from megatron_kl.app import cli, job

VOCAB = 120
LAYERS = 4
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")
TOLERANCE = 2e-4
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    64: "hidden_size n_embd d_model emb_dim embed_dim word_embed_proj_dim embedding_size attention_hidden_size "
    "lru_width out_hidden_size embedding_dim mamba_d_ssm projection_dim",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff intermediate_size_mlp "
    "dense_intermediate_size",
    16: "head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size qk_head_dim "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim global_head_dim mamba_chunk_size chunk_size "
    "mamba_d_state state_size ssm_state_size index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads index_n_heads",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_shared_experts n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()} | dict.fromkeys(LAYER_COUNTS, LAYERS)
UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")  # by default
# Sizes that have to fit each other in ways of a model's own.
SPECIAL = {
    "dory": {"num_hidden_layers": 8, "n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "xlm": {"causal": True},
    "zaya": {"num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {"laurel_rank": 8},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    **{kind: {"mamba_n_heads": 8, "mamba_d_head": 16} for kind in ("bamba", "granitemoehybrid")},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{kind: {"intermediate_size": 128} for kind in ("mamba", "falcon_mamba")},
}


def shrunk(config):
    layers = next((config[name] for name in LAYER_COUNTS if isinstance(config.get(name), int)), None)
    small = {}
    for name, value in config.items():
        if name in SIZE_OF and (type(value) is int or (value is None and name in UNSET)):
            value = SIZE_OF[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = 1
        elif name == "mrope_section":
            value = [2, 3, 3]
        elif name == "per_layer_config" and value:  # the layers that differ are of the second kind
            value = dict.fromkeys(range(1, LAYERS, 2), shrunk(next(iter(value.values()))))
        elif isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:  # one entry a layer: keep every kind
            kinds = [48] if name.endswith("_size") else list({repr(each): each for each in value}.values())
            value = (kinds * LAYERS)[:LAYERS]
        small[name] = value
    if "qk_rope_head_dim" in small:  # latent attention rotates only that part
        small |= {"head_dim": 8} if "head_dim" in small else {}
    return small


def write_pair(kind, folder):
    """Write a random model and a disturbed copy, and return both as transformers loads them."""
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in ("mllama", "emu3")
    loader = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    default = transformers.AutoConfig.for_model(kind).to_dict()
    changes = {"is_decoder": True, "is_encoder_decoder": False} if causal and "is_decoder" in default else {}
    config = transformers.CONFIG_MAPPING[kind].from_dict(shrunk(default) | changes | SPECIAL.get(kind, {}))
    if kind in ("qwen2_vl", "qwen2_5_vl"):
        config.text_config.rope_parameters["mrope_section"] = [2, 3, 3]
    with torch.device("meta"):
        if loader.from_config(config).num_parameters() > 2e7:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32)
    for name, noise in (("reference", 0.08), ("policy", 0.02)):
        for parameter in model.parameters():
            if parameter.is_floating_point():
                size = parameter.data if parameter.dim() == 1 and parameter.all() else 1  # a scale keeps its magnitude
                parameter.data += noise * size * torch.randn_like(parameter)
        model.save_pretrained(folder / name)
    return [loader.from_pretrained(folder / name, attn_implementation="eager") for name in ("policy", "reference")]


@torch.no_grad()
def expected(policy, reference, row):
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"]])
    start = len(row["prompt_ids"])
    logits = (model(input_ids=ids[:, :-1], use_cache=False).logits for model in (policy, reference))
    p, q = (each[0, start - 1 :].double().log_softmax(-1) for each in logits)
    labels = ids[0, start:, None]
    columns = {"policy_logprobs": p.gather(1, labels)[:, 0], "ref_logprobs": q.gather(1, labels)[:, 0]}
    return {**columns, "kl": (p.exp() * (p - q)).sum(-1), "entropy": -(p.exp() * p).sum(-1)}


def run_score(folder):
    """Return the output's lines, and what `score` said."""
    from megatron.core import parallel_state

    said = io.StringIO()
    logging.getLogger("megatron_kl").handlers = [logging.StreamHandler(said)]
    paths = {"model": "policy", "ref-model": "reference", "rollouts": "in.jsonl", "output": "out.jsonl"}
    _, options = cli.parse(["score", *(f"--{flag}={folder / name}" for flag, name in paths.items())])
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            from megatron_kl.app.score import main

            main(options)
    finally:
        parallel_state.destroy_model_parallel()
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()], said.getvalue()


def outcome(kind, folder):
    """Return how `score` fares on this model_type, and a detail."""
    rng = random.Random(0)
    lengths = [(1, 19), (5, 3), (2, 11)]
    rows = [
        {"prompt_ids": rng.sample(range(2, 99), p), "response_ids": rng.sample(range(2, 99), r)} for p, r in lengths
    ]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    try:
        models = write_pair(kind, folder)
        wanted = [expected(*models, row) for row in rows]
    except Exception as error:
        return "left out", f"{type(error).__name__}: {error}"
    try:
        lines, said = run_score(folder)
    except ValueError as error:
        return "refused", str(error).replace(f"{folder}/", "")
    pairs = zip(lines, wanted, strict=True)
    error = torch.cat([torch.tensor(line[name]) - row[name] for line, row in pairs for name in row]).abs().max()
    if not error <= TOLERANCE:
        return "WRONG", f"{error:.1e}"
    if "because" in said:
        return "own logits", f"{error:.1e}, because{said.rpartition('because')[2]}"
    return "chunked head" if "chunked head" in said else "Megatron", f"{error:.1e}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    wrappers = ["llava", "mistral3", "paligemma", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "internvl"]
    counts = collections.Counter()
    with job.process_group(timeout=60):
        job.import_megatron()
        for kind in sys.argv[1:] or [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *wrappers]:
            with tempfile.TemporaryDirectory() as folder:
                result, detail = outcome(kind, Path(folder))
            counts[result] += 1
            print(f"{kind:<28} {result:<13} {' '.join(detail.split())[:150]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return counts["WRONG"]


if __name__ == "__main__":
    sys.exit(main())
