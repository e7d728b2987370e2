"""Run verl's real workers and its trainer's own steps on fixed rollouts, without Ray. Import this on a rank."""

import copy
import functools
import types
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from verl import DataProto
from verl.trainer.ppo import core_algos, ray_trainer, rollout_corr_helper
from verl.utils import config as verl_config
from verl.utils import tensordict_utils
from verl.utils.megatron.router_replay_patch import RouterReplay
from verl.utils.metric import reduce_metrics
from verl.workers import engine_workers
from verl.workers.utils.losses import sft_loss

from megatron_kl import _support
from megatron_kl.app.model import build
from megatron_kl.app.model.layout import Layout
from megatron_kl.hosts import verl as adapter
from recipes.outcome import Result, gradients_of, notices
from recipes.verl_config import Job
from tests.hosts.verl import workers
from tests.hosts.verl.test_engine import nested
from tests.mcore.head.test_head import ops_used
from tests.support import model_kinds
from tests.support.models import make_rollouts

ROWS = make_rollouts(4, group_size=2)
PROMPT = 6
RESPONSE = 12


def _build_module(engine, *, is_multimodal: bool):
    """This takes the place of Megatron Bridge, which needs Transformer Engine."""
    model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = engine.engine_config
    layout = Layout(
        tp=config.tensor_model_parallel_size,
        pp=config.pipeline_model_parallel_size,
        cp=config.context_parallel_size,
        sequence_parallel=config.sequence_parallel and config.tensor_model_parallel_size > 1,
        dtype="fp32",
    )
    overrides = {name: value for name, value in config.override_transformer_config.items() if value is not None}
    overrides["calculate_per_token_loss"] = layout.cp > 1 and config.use_remove_padding
    if engine.enable_routing_replay:
        overrides["moe_enable_routing_replay"] = True
    (model,) = build.build_model(Path(engine.model_config.local_path), layout, **overrides)
    if engine.model_config.mtp.enable:
        model = model_kinds.with_mtp(model, depth=1)
    if engine.model_config.lora.get("rank", 0):
        model_kinds.with_lora(model)
        if model.pre_process:  # as Bridge does, or recomputed layers behind a frozen embedding would get no gradient
            model.embedding.register_forward_hook(lambda _, __, output: output.clone().requires_grad_())
        engine.peft_cls = workers._Adapters()
    # Our attention takes no mask, and padding on the right needs none.
    model.register_forward_pre_hook(lambda _, args, given: (args, given | {"attention_mask": None}), with_kwargs=True)
    if is_multimodal:
        model = model_kinds.Multimodal(model)
        engine.model_config.hf_config.vision_config = {}
    engine.model_config.tokenizer = types.SimpleNamespace(pad_token_id=0)
    engine.tf_config = model.config
    if config.forward_only:
        return [model]
    return [DistributedDataParallel(model.config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)]


def _from_the_rank_that_has_it(method, data):
    """Return the result as Ray's worker group does."""
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, method(data))
    return next(result for result in results if result is not None)


def _rollouts(config) -> DataProto:
    def column(values_of, dtype=torch.long):
        table = torch.zeros(len(ROWS), PROMPT + RESPONSE, dtype=dtype)
        for line, row in zip(table, ROWS, strict=True):
            values = values_of(row)
            end = PROMPT + len(row["response_ids"])
            line[end - len(values) : end] = torch.tensor(values)
        return table

    tokens = column(lambda row: row["prompt_ids"] + row["response_ids"])
    attention_mask = column(lambda row: [1] * len(row["prompt_ids"] + row["response_ids"]))
    tensors = {
        "input_ids": tokens,
        "attention_mask": attention_mask,
        "position_ids": (attention_mask.cumsum(1) - 1).clamp(min=0),
        "prompts": tokens[:, :PROMPT],
        "responses": tokens[:, PROMPT:],
        "response_mask": column(lambda row: row["loss_mask"])[:, PROMPT:],
        "token_level_scores": column(lambda row: [row["reward"]], torch.float32)[:, PROMPT:],
        "values": torch.rand(len(ROWS), RESPONSE),  # a critic is left alone, so none runs
    }
    if config.actor_rollout_ref.actor.megatron.router_replay.mode == "R3":
        tensors["routed_experts"] = torch.rand(*tokens.shape, 2, 4).topk(2).indices.to(torch.uint8)
    if config.distillation.enabled:
        loss = verl_config.omega_conf_to_dataclass(config.distillation.distillation_loss)
        best = torch.randn(*tokens.shape, 128).log_softmax(-1).topk(loss.topk if loss.loss_settings.use_topk else 1)
        tensors |= {"teacher_ids": best.indices.int(), "teacher_logprobs": best.values}
    groups = np.array([str(row["group"]) for row in ROWS], dtype=object)
    about = {"temperature": config.actor_rollout_ref.rollout.temperature}
    return DataProto.from_dict(tensors, {"uid": groups}, about | {"global_token_num": attention_mask.sum(1).tolist()})


def _trainer(config):
    """Return verl's trainer, with one worker in place of its cluster."""
    roles = config.actor_rollout_ref
    trainer = object.__new__(ray_trainer.RayPPOTrainer)
    trainer.config = config
    trainer.use_reference_policy = ray_trainer.need_reference_policy(config)
    trainer.ref_in_actor = roles.model.lora.rank > 0
    if adapter.ADAPTER.hooks is not None:  # the launcher's checks, without its cluster
        adapter.ADAPTER.hooks.run_ppo(lambda: None, config=config)
    worker = engine_workers.ActorRolloutRefWorker(roles, "actor", distillation_config=config.distillation)
    if trainer.use_reference_policy and not trainer.ref_in_actor:
        worker.role = "actor and ref"  # verl looks for each word in it
    worker.init_model()
    names = ("compute_log_prob", "compute_ref_log_prob", "update_actor")
    calls = {name: functools.partial(_from_the_rank_that_has_it, getattr(worker, name)) for name in names}
    trainer.actor_rollout_wg = trainer.ref_policy_wg = types.SimpleNamespace(**calls)
    if config.distillation.enabled:
        trainer.distillation_config = verl_config.omega_conf_to_dataclass(config.distillation)
    if config.algorithm.use_kl_in_reward:
        trainer.kl_ctrl_in_reward = core_algos.get_kl_controller(config.algorithm.kl_ctrl)
    return trainer, worker.actor.engine


def _rl_step(config):
    """Run one rollout batch of two optimizer steps."""
    trainer, engine = _trainer(config)
    algorithm = config.algorithm
    torch.manual_seed(0)
    batch = _rollouts(config)
    mask = batch.batch["response_mask"]
    old, _ = trainer._compute_old_log_prob(batch)
    metrics = {"entropy": (old.batch.pop("entropys") * mask).sum()}
    batch.batch["rollout_log_probs"] = (old.batch["old_log_probs"] + 1e-4 * torch.randn(mask.shape)) * mask
    correction = algorithm.rollout_correction
    if correction.bypass_mode:
        rollout_corr_helper.apply_bypass_mode(batch, correction, config.actor_rollout_ref.actor.policy_loss)
    else:
        batch, _ = rollout_corr_helper.compute_rollout_correction_and_add_to_batch(batch.union(old), correction)
    if trainer.use_reference_policy:
        batch = batch.union(trainer._compute_ref_log_prob(batch))
    batch.batch["token_level_rewards"] = batch.batch["token_level_scores"]
    if algorithm.use_kl_in_reward:
        batch, _ = ray_trainer.apply_kl_penalty(batch, trainer.kl_ctrl_in_reward, algorithm.kl_penalty)
    batch = ray_trainer.compute_advantage(batch, adv_estimator=algorithm.adv_estimator, config=algorithm)
    return metrics | reduce_metrics(trainer._update_actor(batch).meta_info["metrics"]), engine


def _sft_step(config):
    """Train on the worker that verl's SFT trainer makes."""
    sections = {"model_config": "model", "engine_config": "engine", "optimizer_config": "optim"}
    parts = {name: verl_config.omega_conf_to_dataclass(config[section]) for name, section in sections.items()}
    parts["checkpoint_config"] = verl_config.omega_conf_to_dataclass(config.checkpoint)
    worker = engine_workers.TrainingWorker(engine_workers.TrainingWorkerConfig(model_type="language_model", **parts))
    worker.set_loss_fn(functools.partial(sft_loss, config=None))
    worker.reset()
    tokens = [row["prompt_ids"] + row["response_ids"] for row in ROWS]
    columns = {
        "input_ids": nested(tokens),
        "position_ids": nested([range(len(row)) for row in tokens]),
        "loss_mask": nested([[0] * len(row["prompt_ids"]) + row["loss_mask"] for row in ROWS]),
    }
    sizes = {"max_token_len_per_gpu": 40, "micro_batch_size_per_gpu": 1, "global_batch_size": len(ROWS)}
    about = {"use_dynamic_bsz": config.data.use_dynamic_bsz, "temperature": 1.0, **sizes}
    output = _from_the_rank_that_has_it(worker.train_batch, tensordict_utils.get_tensordict(columns, about))
    metrics = tensordict_utils.get(output, "metrics")
    return {name: metrics[name] for name in ("loss", "grad_norm")}, worker.engine


def run(job: Job, settings: str | None) -> Result:
    """`settings` is the value of MEGATRON_KL, or None for stock verl."""
    workers._prepare_process()
    workers._OurModels._build_megatron_module = functools.partialmethod(_build_module, is_multimodal=job.is_multimodal)
    RouterReplay.router_instances.clear()
    _support._warned.clear()
    config = copy.deepcopy(job.config)
    is_rl = "actor_rollout_ref" in config
    if settings is None:
        (config.actor_rollout_ref if is_rl else config).model.use_fused_kernels = False  # verl's own need CUDA
    else:
        adapter.install(settings)
    if is_rl and settings not in (None, "1"):
        config.actor_rollout_ref.actor.use_kl_loss = True  # as examples/hosts/verl.sh does
    with ops_used() as used:
        metrics, engine = _rl_step(config) if is_rl else _sft_step(config)
    kept = {name: float(value) for name, value in metrics.items() if "perf/" not in name}
    return Result([kept], gradients_of(engine.optimizer), set(used), notices())
