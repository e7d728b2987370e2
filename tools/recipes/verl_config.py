"""Scale a verl recipe's own configuration down to a tiny model on at most two ranks."""

import copy
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from recipes.outcome import NotRunnableError

FOLDERS = ("examples", "verl")
_GROUPS = ("model_engine", "engine", "optim", "model")  # of hydra's, which choose a file
_SPLITS = ("context_parallel_size", "tensor_model_parallel_size", "pipeline_model_parallel_size")
# The others choose CUDA kernels, or fit the recipe's own model.
_KEPT_OVERRIDES = re.compile("recompute_|moe_aux_loss_coeff|moe_z_loss_coeff|deallocate_pipeline_outputs")
_SIZES = {
    "actor.checkpoint.load_contents": ["model"],  # an export needs Megatron Bridge
    "actor.checkpoint.save_contents": ["model"],
    "actor.optim.lr": 3e-3,
    "actor.optim.lr_decay_steps": 99,
    "actor.optim.lr_warmup_steps": 0,
    "actor.optim.total_training_steps": 99,
    "actor.ppo_max_token_len_per_gpu": 40,
    "actor.ppo_micro_batch_size_per_gpu": 1,
    "actor.ppo_mini_batch_size": 1,
    "ref.log_prob_max_token_len_per_gpu": 56,
    "ref.log_prob_micro_batch_size_per_gpu": 1,
    "rollout.checkpoint_engine.backend": "naive",
    "rollout.log_prob_max_token_len_per_gpu": 56,
    "rollout.log_prob_micro_batch_size_per_gpu": 1,
    "rollout.n": 2,
}


class Job(NamedTuple):
    config: DictConfig
    ranks: int
    is_multimodal: bool


def is_recipe(script: Path) -> bool:
    return "megatron" in script.name


def job_of(script: Path, words: list[str], tiny) -> Job:
    if any("mlite" in word for word in words):
        raise NotRunnableError("it uses Megatron Lite, another engine")
    config = _compose(words)
    OmegaConf.set_struct(config, False)
    is_rl = "actor_rollout_ref" in config
    roles = config.actor_rollout_ref if is_rl else None
    engines = [roles.actor.megatron, roles.ref.megatron] if is_rl else [config.engine]
    if engines[0].get("use_megatron_fsdp"):
        raise NotRunnableError("it uses Megatron-FSDP")
    has_lora = (roles or config).model.lora.rank > 0  # our small adapters fit only a dense model
    has_experts = engines[0].expert_model_parallel_size > 1 and not has_lora
    is_multimodal = bool(re.search(r"vl_|geo3k", script.name))
    # Such a model packs and splits its own input, and our small one doesn't split.
    split = None if is_multimodal else next((name for name in _SPLITS if engines[0][name] > 1), None)
    for engine in engines:
        engine.update({name: 2 if name == split else 1 for name in _SPLITS})
        engine.update(expert_model_parallel_size=1, virtual_pipeline_model_parallel_size=None)
        engine.update(expert_tensor_parallel_size=engine.tensor_model_parallel_size, use_dist_checkpointing=True)
        overrides = engine.override_transformer_config.items()
        engine.override_transformer_config = {name: value for name, value in overrides if _KEPT_OVERRIDES.match(name)}
    folder = tiny("qwen3_moe" if has_experts else "qwen3", vocab_size=128, num_hidden_layers=2)
    (roles.model if is_rl else config.model).update(path=str(folder), load_tokenizer=False, override_config={})
    # The optimizer's offloading needs a GPU, and Adam's usual epsilon would turn rounding errors into full steps.
    (roles.actor.optim if is_rl else config.optim).override_optimizer_config = {"adam_eps": 1e-3}
    config.trainer.update(nnodes=1, n_gpus_per_node=2 if split else 1)
    if is_rl:
        for name, value in _SIZES.items():
            OmegaConf.update(roles, name, value)
    else:
        config.optim.update(lr=3e-3, total_training_steps=99, lr_warmup_steps=0, lr_decay_steps=99)
    return Job(config, ranks=2 if split else 1, is_multimodal=is_multimodal)


def key_of(job: Job) -> str:
    """Return a key that is equal for jobs that would run alike."""
    read = [job.config.get(name) for name in ("algorithm", "distillation", "model", "engine", "optim")]
    if roles := job.config.get("actor_rollout_ref"):
        sampling = ("name", "temperature", "top_k", "top_p", "calculate_log_probs", "log_prob_use_dynamic_bsz")
        read += [roles.actor, roles.ref, roles.model, [roles.rollout[name] for name in sampling]]
    else:
        read.append(job.config.data.use_dynamic_bsz)
    return repr([read, job.is_multimodal])


def _compose(words: list[str]) -> DictConfig:
    start = next(index for index, word in enumerate(words) if word.startswith("verl."))
    module = words[start]
    rest = words[start + 1 :]
    name = "sft_trainer_engine" if module.endswith("sft_trainer") else "ppo_trainer"
    name = next((word.split("=")[1] for word in rest if word.startswith("--config-name=")), name)
    overrides = OverridesParser.create().parse_overrides([word for word in rest if re.match(r"[+\w.@]+=", word)])
    groups = tuple(each.input_line for each in overrides if each.key_or_group in _GROUPS)
    if name == "ppo_trainer" and not groups:  # one recipe chooses the engine only by the actor's strategy
        groups = ("model_engine=megatron",)
    config = copy.deepcopy(_defaults(module, name, groups))
    for override in overrides:
        key = override.key_or_group
        section, _, leaf = key.rpartition(".")
        # A checkout's recipes may set a key that the installed verl doesn't have.
        is_known = leaf in (OmegaConf.select(config, section) or {}).keys()  # noqa: SIM118
        if key not in _GROUPS and "profiler" not in key and (is_known or override.input_line.startswith("+")):
            OmegaConf.update(config, key, override.value(), force_add=True)
    return config


@functools.cache
def _defaults(module: str, name: str, groups: tuple[str, ...]) -> DictConfig:
    package = Path(importlib.util.find_spec("verl").origin).parent
    shared = [f"hydra.searchpath=[file://{package}/trainer/config]"] if "experimental" in module else []
    with hydra.initialize_config_dir(str(package.joinpath(*module.split(".")[1:-1], "config")), version_base=None):
        return hydra.compose(name, [*groups, *shared])
