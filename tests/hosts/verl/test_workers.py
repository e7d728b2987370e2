"""Test verl's real workers in its trainer's order, and its start-up."""

import json
import os
import types

import pytest
import torch
import torch.distributed as dist

from tests.hosts.verl.test_engine import make_trainer, needs_verl
from tests.mcore.head.test_head import ops_used
from tests.support.ranks import on_ranks

pytestmark = needs_verl
ACTOR = "actor_rollout_ref.actor"
LAG = "kl_target=0.002,kl_penalty_step_lag=2"
OFFLOAD = [
    f"{ACTOR}.megatron.param_offload=True",
    f"{ACTOR}.megatron.optimizer_offload=True",
    "actor_rollout_ref.ref.megatron.param_offload=True",
]


@pytest.fixture
def folder(tiny):
    return tiny(num_hidden_layers=2)


def assert_same(ours, stock):
    """Compare every metric of stock verl's. Ours may add some."""
    for got, wanted in zip(ours, stock, strict=True):
        assert dist.get_rank() > 0 or {"grad_norm", "kl_loss", "loss"} < wanted.keys()
        torch.testing.assert_close({name: got[name] for name in wanted}, wanted, rtol=2e-4, atol=2e-5)


def _fused_head_alone(folder, case):
    from tests.hosts.verl.workers import Job
    from tests.support import model_kinds as kinds

    overrides, options = {
        "grpo with offloading": (OFFLOAD, {}),
        "ppo": ([], {"critic": True}),
        "multimodal": ([], {"edit": kinds.Multimodal}),
        "lora": ([], {"edit": kinds.with_lora, "lora": True}),
        "soft cap": ([], {"edit": kinds.FUSED["capped head"]}),
        "distillation": ([], {"distil": True}),
        "mtp": (
            ["actor_rollout_ref.model.mtp.enable=True", "actor_rollout_ref.model.mtp.enable_train=True"],
            {"edit": kinds.with_mtp},
        ),
    }[case]

    def run(settings, *more):
        job = Job(folder, settings, *overrides, *more, **options)
        if case == "multimodal":
            for engine in job.engines:
                engine.model_config.hf_config.vision_config = {}
        if case == "mtp":
            job.worker.ref.engine.module[0].config.mtp_num_layers = None  # as verl builds its reference
            job.worker.ref.engine.module[0].mtp_process = False
        return job.steps(2)

    stock = run(None)
    with ops_used() as used:
        assert_same(run("1", "actor_rollout_ref.model.use_fused_kernels=True"), stock)
    assert set(used) == {"score_hidden"}


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("grpo with offloading", 2),
        ("ppo", 1),
        ("multimodal", 1),
        ("lora", 2),
        ("soft cap", 1),
        ("distillation", 1),
        ("mtp", 1),
    ],
)
@pytest.mark.slow
def test_with_the_fused_head_alone_every_metric_is_stock_verls(folder, case, ranks):
    on_ranks(ranks, _fused_head_alone, folder, case)


def _estimator(folder):
    from tests.hosts.verl.workers import Job

    stock = Job(folder, None, f"{ACTOR}.kl_loss_type=k2", distil=True).steps(2)
    assert stock[1]["distillation/loss"].abs().min() > 1e-2
    assert_same(Job(folder, "kl_estimator=k2,kl_off_policy_ratio=false", distil=True).steps(2), stock)

    weighted = Job(folder, "kl_estimator=k2", distil=True).step(0)
    # The first optimizer step is on-policy, and the second isn't.
    assert weighted["grad_norm"][0].item() == pytest.approx(stock[0]["grad_norm"][0].item(), rel=1e-4)
    assert weighted["kl_loss"][-1].item() != pytest.approx(stock[0]["kl_loss"][-1].item(), rel=1e-3)


def test_our_estimator_applies_to_the_reference_and_not_to_a_teacher(folder):
    on_ranks(1, _estimator, folder)


def _rolling(folder, case, saved):
    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.workers import Job
    from tests.support import model_kinds as kinds

    options = {"critic": True} if case == "critic" else {"edit": kinds.with_lora, "lora": True}
    job = Job(folder, LAG, *OFFLOAD, **options)
    whole = []
    for number in range(5):
        whole.append(job.step(0))
        if number == 2:
            job.worker.save_checkpoint(str(saved / "global_step_3" / "actor"), global_step=3)
    for number, source in enumerate([0, 0, 0, 1, 2]):
        torch.testing.assert_close(whole[number]["ref_log_prob"], whole[source]["old_log_probs"])
    assert not torch.allclose(whole[0]["old_log_probs"], whole[1]["old_log_probs"], atol=1e-3)
    assert not any("critic/kl" in name for name in whole[-1])
    assert len({step["kl/coef"].item() for step in whole}) >= 4
    if case == "lora":
        assert all(
            ".linear_in." in name or ".linear_out." in name
            for name in adapter.ADAPTER.hooks.state.rolling.snapshots()["0"]
        )

    job = Job(folder, LAG, *OFFLOAD, **options)
    job.load(saved / "global_step_3" / "actor")
    for wanted in whole[3:]:
        got = job.step(0)
        for name in ("ref_log_prob", "old_log_probs", "kl/mean", "kl/coef", "grad_norm"):
            torch.testing.assert_close(got[name], wanted[name], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["critic", "lora"])
def test_a_rolling_reference_with_offloading_and_a_resume(folder, tmp_path, case):
    on_ranks(1, _rolling, folder, case, tmp_path)


def _refusals(folder):
    from verl.utils import config as verl_config

    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.workers import Job, compose, configuration

    def validate(settings, config):
        adapter.install(settings)
        verl_config.validate_config(config, use_reference_policy=True, use_critic=False)

    no_kl = f"{ACTOR}.use_kl_loss=False"
    sizes = [f"{ACTOR}.use_dynamic_bsz=True", "actor_rollout_ref.rollout.name=vllm"]
    for settings, config, message in [
        ("kl_target=0.1", configuration(folder, no_kl), "sets kl_target, but verl has no KL term"),
        ("kl_ref_step=4", configuration(folder, no_kl), "sets kl_ref_step, but verl has no KL term"),
        ("kl_target=0.1", configuration(folder, f"{ACTOR}.kl_loss_coef=0"), "can't start from kl_loss_coef 0"),
        ("kl_target=0.1", compose(*sizes, f"{ACTOR}.use_kl_loss=True"), "Megatron engine, and not fsdp"),
        ("kl_vocab_size=99", configuration(folder, f"{ACTOR}.calculate_sum_pi_squared=True"), "kl_vocab_size needs"),
    ]:
        with pytest.raises(ValueError, match=message):
            validate(settings, config)
    distilling = ["distillation.enabled=True", "distillation.distillation_loss.loss_mode=forward_kl_topk"]
    validate("kl_vocab_size=99", configuration(folder, *distilling))
    with pytest.raises(ValueError, match="but a top-k loss other than verl's forward_kl_topk needs"):
        validate("kl_vocab_size=99", configuration(folder, distilling[0], distilling[1].replace("forward", "reverse")))
    with pytest.warns(UserWarning, match="the engine fsdp, so verl's own head runs"):
        validate("kl_target=0.1", compose(*sizes, "algorithm.use_kl_in_reward=True"))

    with pytest.raises(ValueError, match="scores no reference"):
        Job(folder, "kl_target=0.1", no_kl).step(0, reference=False)
    with pytest.raises(ValueError, match="not Megatron-FSDP"):
        Job(folder, LAG, f"{ACTOR}.megatron.use_megatron_fsdp=True")
    trinitys = type("TrinityPolicyLoss", (), {"__call__": None})()
    Job(folder, "1").worker.set_loss_fn(trinitys)
    with pytest.raises(ValueError, match="the loss is a TrinityPolicyLoss"):
        Job(folder, "kl_target=0.1").worker.set_loss_fn(trinitys)


def test_a_setting_that_cannot_act_is_refused(folder):
    on_ranks(1, _refusals, folder)


def _attention_window(folder):
    from tests.hosts.verl.workers import Job

    lengths = []

    def like_deepseek_v4(model):
        vars(model.config).update(experimental_attention_variant="dsv4_hybrid", csa_window_size=64)
        model.decoder.register_forward_hook(lambda _, __, hidden: lengths.append(len(hidden)))

    ours = Job(folder, "1", "actor_rollout_ref.model.use_fused_kernels=True", edit=like_deepseek_v4).steps(1)
    assert set(lengths) == {64}
    assert_same(ours, Job(folder, None).steps(1))


def test_short_batches_are_padded_to_the_window_as_verls_fused_forward_pads_them(folder):
    on_ranks(1, _attention_window, folder)


def _unknown_model(folder):
    from megatron.core.models.common.language_module.language_module import LanguageModule

    from tests.hosts.verl.workers import Job
    from tests.support.model_kinds import Multimodal

    def two_models(model):
        wrapper = Multimodal(model)
        wrapper.talker = torch.nn.Module()
        wrapper.talker.language_model = object.__new__(LanguageModule)
        torch.nn.Module.__init__(wrapper.talker.language_model)
        return wrapper

    with pytest.warns(UserWarning, match="can't tell which"):
        assert_same(Job(folder, "1", edit=two_models).steps(1), Job(folder, None, edit=two_models).steps(1))
    with pytest.raises(ValueError, match="sets kl_target, but can't tell which"):
        Job(folder, LAG, edit=two_models)


def test_a_model_that_we_do_not_know_keeps_verls_head(folder):
    on_ranks(1, _unknown_model, folder)


def _runtime_env():
    from verl.trainer import constants_ppo

    from megatron_kl.hosts import verl as adapter

    adapter.install("kl_target=0.1")
    assert constants_ppo.get_ppo_ray_runtime_env()["env_vars"]["MEGATRON_KL"] == "kl_target=0.1"
    submitted = {"runtime_env": {"env_vars": {"MEGATRON_KL": "kl_target=0.1"}}}
    os.environ[constants_ppo.RAY_JOB_CONFIG_JSON_ENV_VAR] = json.dumps(submitted)
    assert "MEGATRON_KL" not in constants_ppo.get_ppo_ray_runtime_env()["env_vars"]


def test_the_settings_go_into_rays_runtime_environment_once():
    on_ranks(1, _runtime_env)


def _fully_async(saved):
    from omegaconf import OmegaConf
    from verl import DataProto
    from verl.experimental.fully_async_policy import fully_async_trainer

    from megatron_kl.hosts import verl as adapter

    adapter.install("kl_estimator=k2,kl_target=0.1")
    fully_async_trainer.ray = types.SimpleNamespace(get=lambda _: None)  # it would wait for the rollout's own save

    def start(version):
        trainer = object.__new__(fully_async_trainer.FullyAsyncTrainer.__ray_actor_class__)
        vars(trainer).update(vars(make_trainer(saved)))
        algorithm = {"use_kl_in_reward": True, "kl_penalty": "kl", "adv_estimator": "grpo", "gamma": 1, "lam": 1}
        trainer.config = OmegaConf.merge(
            trainer.config, {"algorithm": algorithm, "actor_rollout_ref": {"rollout": {"n": 2}}}
        )
        trainer.rollouter = types.SimpleNamespace(save_checkpoint=types.SimpleNamespace(remote=lambda _: None))
        trainer.current_param_version = version
        return trainer

    def step(trainer):
        ones = torch.ones(2, 3)
        vars(trainer).update(
            metrics={}, timing_raw={}, future_reward=None, reward_tensor=ones, reward_extra_infos_dict={}
        )
        tensors = {"old_log_probs": -ones, "ref_log_prob": -4 * ones, "response_mask": ones}
        trainer._fit_compute_advantage(DataProto.from_dict(tensors, {"uid": ["a", "a"]}))
        return trainer.metrics

    with pytest.warns(UserWarning, match="k2 in the reward"):
        trainer = start(0)
    first = step(trainer)
    assert first["actor/reward_kl_penalty"] == pytest.approx(4.5)
    trainer.current_param_version = 7
    trainer._save_checkpoint()
    assert step(start(7)) == step(trainer) != first


def test_the_fully_async_trainer_saves_the_rewards_controller(tmp_path):
    on_ranks(1, _fully_async, tmp_path)
