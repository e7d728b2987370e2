"""Run verl's real workers on a CPU and without Ray, in its trainer's order. Import this on a rank.

verl builds its models with Megatron Bridge, which needs Transformer Engine. The engines here differ from verl's only
in building them with ours, in fp32.
"""

import contextlib
import functools
import multiprocessing.util
import os
import pickle
import types
from pathlib import Path

import hydra
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from omegaconf import OmegaConf
from verl.trainer.distillation.losses import distillation_ppo_loss
from verl.utils import megatron_utils, tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers import engine_workers
from verl.workers.config import DistillationLossConfig, TrainingWorkerConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.megatron import transformer_impl
from verl.workers.utils.losses import value_loss
from verl.workers.utils.padding import response_from_nested

from megatron_kl._support import patched
from megatron_kl.app.model import build
from megatron_kl.app.model.layout import Layout
from megatron_kl.hosts import verl as adapter
from megatron_kl.mcore.model.chunks import DTYPES
from tests.hosts.verl.test_engine import nested, teachers_top_k
from tests.support.model_kinds import LoRALinear
from tests.support.models import load, logprobs, make_rollouts

ACTOR = "actor_rollout_ref.actor"


class _ValueHead(torch.nn.Linear):
    def forward(self, hidden, **_):
        return super().forward(hidden), None


class _Adapters:
    """This does what the engine asks of Megatron Bridge's PEFT object."""

    @contextlib.contextmanager
    def disable_adapter(self, chunks):
        with contextlib.ExitStack() as stack:
            for module in chunks[0].modules():
                if isinstance(module, LoRALinear):
                    stack.enter_context(patched(module, enabled=False))
            yield


class _OurModels:
    edit = None
    lora = False
    sequence_parallel = False
    precision = "fp32"

    def initialize(self):
        super().initialize()
        if _OurModels.lora:  # only now, or verl's checkpoints would need Megatron Bridge
            self.peft_cls = _Adapters()

    def _build_tf_config(self):
        self.is_value_model = self.model_config.model_type == "value_model"
        self.share_embeddings_and_output_weights = False
        self.param_dtype = self.dtype = DTYPES[_OurModels.precision]
        self.bridge = self.provider = self.tf_config = self.peft_cls = None

    def _build_megatron_module(self):
        from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

        model_parallel_cuda_manual_seed(0)
        config = self.engine_config
        layout = Layout(
            tp=config.tensor_model_parallel_size,
            pp=config.pipeline_model_parallel_size,
            vpp=config.virtual_pipeline_model_parallel_size or 1,
            cp=config.context_parallel_size,
            ep=config.expert_model_parallel_size,
            sequence_parallel=_OurModels.sequence_parallel,
            dtype=_OurModels.precision,
        )
        options = {"moe_enable_routing_replay": True} if self.enable_routing_replay else {}
        if layout.cp > 1 and config.use_remove_padding:  # as Megatron Bridge has it
            options["calculate_per_token_loss"] = True
        if layout.vpp > 1:  # as verl has it
            options |= {"batch_p2p_comm": False, "overlap_p2p_comm": True}
        models = build.build_model(Path(self.model_config.local_path), layout, **options)
        self.tf_config = models[0].config
        if self.is_value_model:
            models[-1].output_layer = _ValueHead(self.tf_config.hidden_size, 1, bias=False)
        elif _OurModels.edit is not None:
            models = [_OurModels.edit(model) or model for model in models]
        for model in [] if config.use_remove_padding else models:  # padding on the right needs no mask
            model.register_forward_pre_hook(
                lambda _, args, given: (args, given | {"attention_mask": None}), with_kwargs=True
            )
        if config.forward_only:
            return models
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=config.use_distributed_optimizer, grad_reduce_in_fp32=True
        )
        return [DistributedDataParallel(model.config, ddp, model) for model in models]

    def _build_optimizer(self):
        optimizer = super()._build_optimizer()
        # Megatron reads torch's Adam for the layout of a checkpoint, and that has no state before its first step.
        for part in optimizer.chained_optimizers:
            for parameter in part.get_parameters():
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                part.optimizer.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return optimizer


@functools.cache
def _prepare_process():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    for name in ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved", "empty_cache"):
        setattr(torch.cuda, name, lambda *_, **__: 0)
    torch.cuda.get_device_name = lambda *_: "CPU"
    torch.cuda.mem_get_info = lambda *_: (1, 1)
    # Moving to the CPU makes no copy here, so offloading mustn't free the original.
    megatron_utils._can_safely_resize_storage = lambda _: False
    engines = {
        "language_model": type("Policy", (_OurModels, transformer_impl.MegatronEngineWithLMHead), {}),
        "value_model": type("Critic", (_OurModels, transformer_impl.MegatronEngineWithValueHead), {}),
    }
    EngineRegistry.get_engine_cls = classmethod(lambda _, model_type, backend: engines[model_type])


def _defaults(groups):
    """Hydra takes a second to read verl's files, so all the ranks of a test run share one reading for each engine."""
    saved = Path(multiprocessing.util.get_temp_dir(), "-".join(["verl", *groups]))
    if not saved.exists():
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", groups)
        own = saved.with_suffix(f".{os.getpid()}")
        own.write_bytes(pickle.dumps(config))
        own.replace(saved)
    return pickle.loads(saved.read_bytes())


def compose(*overrides):
    groups = [word for word in overrides if word.startswith("model_engine=")]
    config = _defaults(groups)
    for override in OverridesParser.create().parse_overrides([word for word in overrides if word not in groups]):
        OmegaConf.update(config, override.key_or_group, override.value(), force_add=override.is_add())
    return config


def configuration(folder, *overrides):
    tp = torch.distributed.get_world_size()
    words = f"""model_engine=megatron
        actor_rollout_ref.model.path={folder} +actor_rollout_ref.model.load_tokenizer=False
        actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2
        actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=2 {ACTOR}.ppo_micro_batch_size_per_gpu=2
        {ACTOR}.optim.lr=3e-3 {ACTOR}.optim.total_training_steps=9
        +{ACTOR}.optim.override_optimizer_config.adam_eps=1e-3
        {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.5 {ACTOR}.entropy_coeff=0.01
        {ACTOR}.megatron.use_dist_checkpointing=True {ACTOR}.megatron.tensor_model_parallel_size={tp}
        critic.model.path={folder} +critic.model.load_tokenizer=False critic.ppo_micro_batch_size_per_gpu=2
        critic.optim.total_training_steps=9 critic.megatron.use_dist_checkpointing=True
        critic.megatron.tensor_model_parallel_size={tp}"""
    return compose(*words.split(), *overrides)


class Job:
    """`settings` is the value of MEGATRON_KL, or None for stock verl. `edit` is one of `model_kinds`."""

    def __init__(
        self,
        folder,
        settings,
        *overrides,
        edit=None,
        critic=False,
        lora=False,
        distil=False,
        sequence_parallel=False,
        precision="fp32",
    ):
        _prepare_process()
        adapter.uninstall()
        if settings is not None:
            adapter.install(settings)
        _OurModels.edit = edit
        _OurModels.lora = lora
        _OurModels.sequence_parallel = sequence_parallel
        _OurModels.precision = precision
        config = configuration(folder, *overrides)
        self.lora = lora
        self.worker = engine_workers.ActorRolloutRefWorker(config.actor_rollout_ref, "actor")
        self.worker.role = "actor" if lora else "actor and ref"  # verl looks for each word in it
        self.worker.init_model()
        self.engines = [each.engine for each in (self.worker.actor, self.worker.ref) if each is not None]
        self.critic = self._critic(omega_conf_to_dataclass(config.critic)) if critic else None
        for engine in self.engines + ([self.critic.engine] if critic else []):
            engine.model_config.tokenizer = types.SimpleNamespace(pad_token_id=0)
        self.teacher = None
        self.flags = {}
        if distil:
            self.distil(loss_mode="k1")

    def distil(self, teacher=None, **options):
        """`options` are those of verl's distillation loss. A top-k one needs the folder of a `teacher`."""
        config = DistillationLossConfig(**options)
        teaching = types.SimpleNamespace(distillation_loss=config)
        actor = self.worker.loss_fn.keywords["config"]
        loss = functools.partial(distillation_ppo_loss, config=actor, distillation_config=teaching)
        self.worker.set_loss_fn(loss)
        if teacher is not None:
            self.teacher = functools.partial(teachers_top_k, teacher, count=config.topk)
            alone = not config.use_task_rewards and not config.use_policy_gradient
            self.flags = {"distillation_use_topk": True, "distillation_only": alone}  # as verl's trainers set them
        return loss

    def _critic(self, config):
        config.engine.use_dynamic_bsz = False
        config.engine.micro_batch_size_per_gpu = config.engine.infer_micro_batch_size_per_gpu = 2
        parts = {
            "engine_config": config.engine,
            "optimizer_config": config.optim,
            "checkpoint_config": config.checkpoint,
        }
        critic = engine_workers.TrainingWorker(
            TrainingWorkerConfig(model_type="value_model", model_config=config.model, **parts)
        )
        critic.reset()
        critic.set_loss_fn(functools.partial(value_loss, config=config))
        return critic

    def step(self, number, *, reference=True, sampler=None, bypass=False, before_update=None, **sizes):
        """Run one rollout batch of two optimizer steps. Return its logprobs, and its metrics but time and memory.

        `sampler` is the folder of the model that drew the tokens. With `epochs=0`, the actor isn't updated.
        """
        rows = make_rollouts(4, seed=number)
        masks = nested([row["loss_mask"] for row in rows])
        tokens = [row["prompt_ids"] + row["response_ids"] for row in rows]
        rewards = nested([[row["reward"] - 0.5] * len(row["loss_mask"]) for row in rows])
        columns = {
            "prompts": nested([row["prompt_ids"] for row in rows]),
            "responses": nested([row["response_ids"] for row in rows]),
            "input_ids": nested(tokens),
            "position_ids": nested([range(len(row)) for row in tokens]),
            "teacher_logprobs": nested([[[-4 - token / 100] for token in row] for row in tokens]),
            "loss_mask": masks,
            "response_mask": masks,
            "advantages": rewards,
            "returns": rewards,
        }
        if self.teacher is not None:
            columns |= self.teacher(tokens)

        def batch(**options):
            return tensordict_utils.get_tensordict(
                dict(columns), {"temperature": 0.7, "compute_loss": False, **options}
            )

        def scored(output, name="log_probs"):
            # Only the first tensor-parallel rank gets a result, which the driver would send on.
            found = [None if output is None else list(response_from_nested(output[name], masks).unbind())]
            torch.distributed.broadcast_object_list(found)
            return nested(found[0])

        if sampler is not None:
            model = load(sampler)
            drawn = [logprobs(model, row, 0.7).detach().float() for row in rows]
            columns["rollout_log_probs"] = nested(drawn)
        if bypass:
            columns["old_log_probs"] = columns["rollout_log_probs"]
        else:
            output = self.worker.compute_log_prob(batch())
            columns["old_log_probs"] = scored(output)
            if output is not None and "routed_experts" in output:
                columns["routed_experts"] = output["routed_experts"]
        if reference and self.lora:
            columns["ref_log_prob"] = scored(self.worker.compute_log_prob(batch(no_lora_adapter=True)))
        elif reference:
            columns["ref_log_prob"] = scored(self.worker.compute_ref_log_prob(batch()))
        sizes = {"global_batch_size": 2, "mini_batch_size": 2, **sizes}
        if before_update is not None:
            before_update(columns)
        outputs = {}
        if self.critic is not None:
            columns["values"] = scored(self.critic.infer_batch(batch()), "values")
            outputs["critic/"] = self.critic.train_mini_batch(batch(**sizes))
        if sizes.get("epochs") != 0:
            outputs[""] = self.worker.update_actor(batch(calculate_entropy=True, **sizes, **self.flags))

        results = {name: columns[name].values() for name in ("old_log_probs", "ref_log_prob") if name in columns}
        for prefix, output in outputs.items():
            metrics = {} if output is None else tensordict_utils.get(output, "metrics")
            for name, values in metrics.items():
                if not name.startswith("perf/") and name != "mfu":
                    values = values.values if hasattr(values, "aggregate") else values
                    results[prefix + name] = torch.tensor(values, dtype=torch.float64).flatten()
        return results

    def gradients(self):
        """Return Adam's running mean of this rank's gradients."""
        parts = self.worker.actor.engine.optimizer.chained_optimizers
        return [state["exp_avg"].clone() for part in parts for state in part.optimizer.state.values()]

    def load(self, folder):
        with torch.no_grad():  # in fp32, Megatron's optimizer loads into the parameters themselves
            self.worker.load_checkpoint(str(folder))
        # Megatron restores the step where Apex's Adam keeps it, and not where torch's does.
        for part in self.worker.actor.engine.optimizer.chained_optimizers:
            for state in part.optimizer.state.values():
                state["step"] = torch.tensor(float(part.optimizer.param_groups[0]["step"]))

    def steps(self, count):
        return [self.step(number) for number in range(count)]
