"""Test verl's real Megatron engine and trainer. The model is set by hand, as verl's loader needs Transformer Engine."""

import copy
import functools
import importlib.metadata
import importlib.util
import math
import sys
import types

import pytest
import torch
import torch.nn.functional as F

from tests.hosts import support
from tests.support.loops import Loop
from tests.support.models import load, logprobs, make_rollouts
from tests.support.ranks import on_ranks, run

needs_verl = pytest.mark.skipif(
    not importlib.util.find_spec("verl") or importlib.metadata.version("megatron-core").startswith("0.2"),
    reason="needs verl, whose engine doesn't import with megatron-core 0.21",
)
pytestmark = needs_verl
ROWS = [
    {name: value * support.STRETCH if isinstance(value, list) else value for name, value in row.items()}
    for row in make_rollouts(4)
]
SIZES = {"vocab_size": support.VOCAB, "hidden_size": support.HIDDEN, "num_hidden_layers": 2}


def nested(rows, dtype=None):
    return torch.nested.as_nested_tensor([torch.as_tensor(row, dtype=dtype) for row in rows], layout=torch.jagged)


def teachers_top_k(folder, tokens, *, count):
    """Return what verl's teacher servers give: for each position the next token's, and zeros for the last."""
    model = load(folder, torch.float32)
    with torch.no_grad():
        best = [model(torch.tensor([row[:-1]])).logits[0].log_softmax(-1).topk(count) for row in tokens]
    return {
        "teacher_ids": nested([F.pad(each.indices, (0, 0, 0, 1)) for each in best], torch.int32),
        "teacher_logprobs": nested([F.pad(each.values, (0, 0, 0, 1)) for each in best]),
    }


def make_engine(folder, *, forward_only=False, split=2):
    """Make an engine with TP and CP both of size `split`."""
    import transformers
    from omegaconf import OmegaConf
    from verl.trainer.config import CheckpointConfig
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager
    from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.engine import EngineRegistry

    model = HFModelConfig(path=str(folder), load_tokenizer=False)
    model.tokenizer = transformers.AutoConfig.from_pretrained(folder)  # the engine reads only pad_token_id
    layout = {"tensor_model_parallel_size": split, "context_parallel_size": split, "use_remove_padding": True}
    configs = {
        "model_config": model,
        "optimizer_config": McoreOptimizerConfig(),
        "checkpoint_config": CheckpointConfig(),
    }
    engine = EngineRegistry.new(
        "language_model",
        "megatron",
        engine_config=McoreEngineConfig(forward_only=forward_only, **layout),
        **configs,
    )
    engine.loop = Loop(folder, [], {"tp": split, "cp": split, "sequence_parallel": split > 1}, distributed=True)
    engine.module, engine.tf_config, engine.optimizer = (
        engine.loop.model,
        engine.loop.chunks.config,
        engine.loop.optimizer.megatron,
    )
    resharding = {"dist_ckpt_optim_fully_reshardable": False, "distrib_optim_fully_reshardable_mem_efficient": False}
    nothing = CheckpointConfig(save_contents=[], load_contents=[])  # the test carries the weights over itself
    engine.checkpoint_mananager = MegatronCheckpointManager(
        config=OmegaConf.create({"model": {"path": str(folder)}, "megatron": resharding}),
        checkpoint_config=nothing,
        model_config=model.hf_config,
        transformer_config=engine.tf_config,
        role="actor",
        model=engine.module,
        arch="LlamaForCausalLM",
        hf_config=model.hf_config,
        param_dtype=torch.float32,
        share_embeddings_and_output_weights=False,
        processing_class=None,
        optimizer=engine.optimizer,
        optimizer_scheduler=None,
        use_distributed_optimizer=True,
        use_dist_checkpointing=True,
    )
    return engine


class Worker:
    """A Worker runs a rollout batch as verl's actor worker does."""

    def __init__(self, folder, other, settings=None, *, split=2):
        from verl.workers.config import ActorConfig
        from verl.workers.engine_workers import TrainingWorker
        from verl.workers.utils.losses import ppo_loss

        from megatron_kl.hosts import verl as adapter

        adapter.uninstall()
        if settings:
            adapter.install(settings)
        self.reference = make_engine(other, forward_only=True, split=split)
        self.actor = make_engine(folder, split=split)
        self.adam = self.actor.optimizer.chained_optimizers[0].optimizer
        kl = {"use_kl_loss": True, "kl_loss_coef": 0.5, "entropy_coeff": 0.01}
        config = ActorConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=2, **kl)
        self.worker = TrainingWorker.__new__(TrainingWorker)  # its constructor joins a Ray cluster
        self.worker.engine = self.actor
        self.worker.set_loss_fn(functools.partial(ppo_loss, config=config))

    def distil(self, teacher):
        """Run a rollout batch with verl's top-k loss."""
        from verl.trainer.distillation.losses import distillation_ppo_loss
        from verl.workers.config import DistillationLossConfig

        config = DistillationLossConfig(loss_mode="forward_kl_topk", topk=8, use_policy_gradient=False)
        teaching = types.SimpleNamespace(distillation_loss=config)
        keywords = self.worker.loss_fn.keywords
        self.worker.set_loss_fn(functools.partial(distillation_ppo_loss, distillation_config=teaching, **keywords))
        columns = teachers_top_k(teacher, [row["prompt_ids"] + row["response_ids"] for row in ROWS], count=8)
        return self.step(teacher=columns)[0]

    def step(self, teacher=None, **flags):
        from verl.utils import tensordict_utils
        from verl.workers.utils.padding import no_padding_2_padding

        columns = {name: [row[name] for row in ROWS] for name in ("prompt_ids", "response_ids", "loss_mask")}
        tensors = {"prompts": nested(columns["prompt_ids"]), "responses": nested(columns["response_ids"])}
        tensors |= {"loss_mask": nested(columns["loss_mask"]), "response_mask": nested(columns["loss_mask"])}
        tensors["input_ids"] = nested([row["prompt_ids"] + row["response_ids"] for row in ROWS])
        tensors["position_ids"] = nested([range(len(row)) for row in tensors["input_ids"]])
        tensors["advantages"] = nested([[row["reward"] - 0.5] * len(row["loss_mask"]) for row in ROWS])
        settings = {"temperature": 0.7, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "global_batch_size": 4}
        data = tensordict_utils.get_tensordict(
            tensors, {**settings, "calculate_entropy": True, "update_lr_scheduler": True, **flags}
        )
        result = {}
        for name, engine in (("old_log_probs", self.actor), ("ref_log_prob", self.reference)):
            padded = no_padding_2_padding(engine.infer_batch(data)["model_output"]["log_probs"], data)
            data[name] = nested([row[: len(mask)] for row, mask in zip(padded, columns["loss_mask"], strict=True)])
            result[name] = padded
        if teacher is not None:
            data.update(teacher)
            tensordict_utils.assign_non_tensor(data, distillation_use_topk=True)
        outputs = self.actor.train_batch(data, self.worker.loss_fn)
        metrics = {
            name: values for name, values in outputs["metrics"].items() if name.startswith("kl/") or name == "kl_coef"
        }
        return {**result, "loss": outputs["loss"], "gradients": self.actor.loop.grads()}, metrics


def _engine(folder, other, saved):
    import torch.distributed as dist

    def plain_and_distilled(settings):
        worker = Worker(folder, other, settings)
        return worker.step()[0], worker.distil(other)

    (stock, stock_distilled), (ours, distilled) = map(plain_and_distilled, (None, "1"))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-6)
    torch.testing.assert_close(distilled, stock_distilled, rtol=1e-4, atol=1e-5)
    with pytest.warns(UserWarning, match="calculate_sum_pi_squared"):
        torch.testing.assert_close(Worker(folder, other, "1").step(calculate_sum_pi_squared=True)[0], stock)
    policy, reference = load(folder), load(other)
    gaps = [
        (logprobs(policy, row, 0.7) - logprobs(reference, row, 0.7))[torch.tensor(row["loss_mask"]).bool()]
        for row in ROWS
    ]
    exact = torch.cat(gaps).square().mean().item() / 2
    worker = Worker(folder, other, f"kl_estimator=k2,kl_target={exact / 1.1},kl_horizon=4")
    (_, first), (_, second) = worker.step(), worker.step()
    if dist.get_rank() == 0:
        assert first["kl/mean"] == pytest.approx([exact], rel=1e-4)
        assert second["kl_coef"] == pytest.approx([0.55] * 2, rel=1e-4)  # verl's own metric, from its frozen field

    settings = "kl_target=0.01,kl_penalty_step_lag=2"
    worker, whole = Worker(folder, other, settings), []
    for step in range(5):
        whole.append(worker.step())
        if step == 2:
            worker.actor.save_checkpoint(str(saved))
            weights = copy.deepcopy((worker.actor.module[0].state_dict(), worker.adam.state_dict()))
    for step, source in enumerate([0, 0, 0, 1, 2]):
        torch.testing.assert_close(whole[step][0]["ref_log_prob"], whole[source][0]["old_log_probs"])
    worker = Worker(folder, other, settings)
    worker.actor.load_checkpoint(str(saved), del_local_after_load=False)
    worker.actor.module[0].load_state_dict(weights[0])
    worker.adam.load_state_dict(weights[1])
    torch.testing.assert_close([worker.step() for _ in range(2)], whole[3:], rtol=0, atol=0)


@pytest.mark.slow
def test_the_engine_at_tp2_cp2_parity_controller_rolling_reference_and_resume(tiny, tmp_path):
    on_ranks(4, _engine, tiny(**SIZES), tiny(drift=0.02, **SIZES), tmp_path)


def make_trainer(folder):
    from omegaconf import OmegaConf
    from torchdata.stateful_dataloader import StatefulDataLoader
    from verl.trainer.config import KLControlConfig
    from verl.trainer.ppo import core_algos, ray_trainer

    trainer = object.__new__(ray_trainer.RayPPOTrainer)  # its constructor wants a cluster's resources
    saving = {
        "default_local_dir": str(folder),
        "default_hdfs_dir": None,
        "resume_mode": "auto",
        "del_local_ckpt_after_load": False,
    }
    trainer.config = OmegaConf.create({"trainer": saving, "actor_rollout_ref": {"actor": {"checkpoint": {}}}})
    trainer.kl_ctrl_in_reward = core_algos.get_kl_controller(KLControlConfig(type="adaptive", kl_coef=0.1, horizon=100))
    trainer.use_critic, trainer.global_steps, trainer.train_dataloader = False, 0, StatefulDataLoader(range(4))
    # The workers' side of a checkpoint is the engine's test.
    trainer.actor_rollout_wg = types.SimpleNamespace(
        save_checkpoint=lambda *_, **__: None, load_checkpoint=lambda *_, **__: None
    )
    return trainer


def _driver(folder):
    from verl import DataProto
    from verl.trainer.ppo import core_algos, ray_trainer

    from megatron_kl.hosts import verl as adapter

    ones = torch.ones(10, 3)
    batch = {"old_log_probs": -ones, "ref_log_prob": -2 * ones, "response_mask": ones, "token_level_scores": ones}
    stock = make_trainer(folder)
    adapter.install()
    trainer = make_trainer(folder)
    for _ in range(10):
        theirs, ours = (
            ray_trainer.apply_kl_penalty(DataProto.from_dict(batch), t.kl_ctrl_in_reward)[1] for t in (stock, trainer)
        )
        assert ours == pytest.approx(theirs)
    trainer.global_steps = 10
    trainer._save_checkpoint()
    resumed = make_trainer(folder)
    resumed._load_checkpoint()
    assert resumed.kl_ctrl_in_reward.value == pytest.approx(0.12190, abs=1e-5)
    adapter.uninstall()

    # The mean of k1 is 0 here, and the KL is cosh(0.1) - 1, which is 1.25 times the target.
    adapter.install("kl_target=0.004")
    controller = make_trainer(folder).kl_ctrl_in_reward
    batch["ref_log_prob"] = -ones + 0.1 * torch.tensor([[1], [-1]] * 5)
    _, metrics = ray_trainer.apply_kl_penalty(DataProto.from_dict(batch), controller)
    assert metrics["actor/reward_kl_penalty"] == pytest.approx(0, abs=1e-6)
    assert controller.value == pytest.approx(0.1 * math.exp(0.05 * 2.5 * 0.25104), rel=1e-4)
    adapter.uninstall()
    assert not hasattr(core_algos.get_kl_controller, "__wrapped__")


def test_the_reward_controller_keeps_verls_numbers_and_is_saved(tmp_path):
    on_ranks(1, _driver, tmp_path)


@pytest.mark.parametrize(
    ("value", "status", "said"),
    [(None, 0, "stock"), ("kl_target=0.1", 0, "is active"), ("kl_traget=0.1", 1, "Did you mean kl_target")],
)
@pytest.mark.slow
def test_the_entry_point_is_inert_active_or_loud(value, status, said):
    assert "megatron_kl" in importlib.metadata.entry_points(group="verl.plugins").names, "install the package"
    code = "from verl.trainer.ppo.core_algos import kl_penalty as f\n"
    code += "print('wrapped' if hasattr(f, '__wrapped__') else 'stock')"
    done = run([sys.executable, "-c", code], env={"MEGATRON_KL": value}, check=False)
    assert (done.returncode, said in done.stdout, "wrapped" in done.stdout) == (status, True, said == "is active")


def _measure(folder, other):
    from megatron_kl.hosts import verl as adapter

    # verl's entropy_from_logits_with_chunking isn't a variant, because its own backward pass raises.
    worker = Worker(folder, other, "1")
    support.measure("verl", support.with_and_without(adapter.ADAPTER, worker.step))
    return True


@support.measuring
def test_measure(tiny):
    assert all(on_ranks(4, _measure, tiny(**SIZES), tiny(drift=0.02, **SIZES)))
