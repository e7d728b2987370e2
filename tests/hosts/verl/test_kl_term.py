"""In verl's real workers and driver, the KL acts with its true gradient, or is refused."""

import functools
import types

import pytest
import torch

from megatron_kl._support import patched
from tests.hosts import oracle
from tests.hosts.verl.test_engine import make_trainer, needs_verl
from tests.support.models import load
from tests.support.ranks import on_ranks

pytestmark = needs_verl
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
FROZEN = f"{ACTOR}.optim.lr=0.0"
ONE_STEP = {"global_batch_size": 4, "mini_batch_size": 4}
TARGET = "kl_target=0.01"


def job_with_reference(models, settings, *overrides):
    from megatron_kl.mcore.hf import weights
    from tests.hosts.verl.workers import Job

    job = Job(models.policy, settings, *overrides)
    weights.load(job.worker.ref.engine.module[0], models.reference)
    return job


def _gradient(models):
    def without_advantages(columns):
        columns["advantages"] = 0 * columns["advantages"]

    policy = load(models.policy)
    q, sampler = map(oracle.scored, models[1:])
    loss = 2 * oracle.true_kl(oracle.scored(policy), q, sampler).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in policy.parameters()])
    job = job_with_reference(models, "kl_coef=2,kl_estimator=k3+", FROZEN, f"{ACTOR}.entropy_coeff=0")
    for bypass in (False, True):
        step = job.step(0, sampler=models.sampler, bypass=bypass, before_update=without_advantages, **ONE_STEP)
        assert step["loss"].item() == pytest.approx(loss.item(), rel=1e-4)
        assert step["grad_norm"].item() == pytest.approx(norm.item(), rel=1e-4)


def test_our_estimator_has_the_true_gradient_whoever_sampled(tiny):
    on_ranks(1, _gradient, oracle.Models.of(tiny))


def _controller(models, saved):
    from verl.experimental.separation.engine_workers import DetachActorWorker

    from tests.hosts.verl.workers import Job

    p, q, sampler = map(oracle.scored, models)
    true_kl = oracle.true_kl(p, q, sampler).mean().item()
    job = job_with_reference(models, TARGET, FROZEN)

    def as_the_asynchronous_trainers_score(columns):
        columns["old_log_probs"] = columns["old_log_probs"] - 0.2
        DetachActorWorker.restore_model_from_cpu(types.SimpleNamespace(cpu_saved_models={}), 1)

    def as_bypass_after_a_scoring_pass(columns):
        columns["old_log_probs"] = columns["rollout_log_probs"]

    for options in (
        {},
        {"bypass": True},
        {"before_update": as_the_asynchronous_trainers_score},
        {"before_update": as_bypass_after_a_scoring_pass},
    ):
        step = job.step(0, sampler=models.sampler, **options)
        assert step["kl/controller_input"].item() == pytest.approx(true_kl, rel=1e-3), options

    job = job_with_reference(models, f"kl_target={true_kl / 1.1},kl_horizon=8")
    job.step(0, sampler=models.sampler, epochs=4)
    assert job.step(0)["kl/coef"].item() == pytest.approx(0.5 * (1 + 0.1 * 4 / 8), rel=1e-4)

    # The policy is verl's reference: for good with frozen weights, and otherwise in the first batch.
    job = Job(models.policy, TARGET, FROZEN)
    steps = [job.step(0, sampler=models.sampler, bypass=True) for _ in range(2)]
    assert [(step["kl/controller_input"].item(), step["kl/coef"].item()) for step in steps] == [(0, 0.5)] * 2
    for settings in (TARGET, f"{TARGET},kl_horizon=8"):
        assert Job(models.policy, settings).steps(2)[1]["kl/coef"].item() == 0.5

    # A critic's warm-up scores the reference, and may save, but doesn't update the actor.
    job = Job(models.policy, "kl_ref_step=1")
    for _ in range(3):
        job.step(0, epochs=0)
    job.worker.save_checkpoint(str(saved), global_step=3)
    steps = [job.step(0) for _ in range(3)]
    assert [step["kl/ref_step"].item() for step in steps] == [0, 1, 1]
    torch.testing.assert_close(steps[2]["ref_log_prob"], steps[1]["old_log_probs"])


def test_the_controller_gets_the_policys_kl_once_and_only_a_trained_batch_counts(tiny, tmp_path):
    on_ranks(1, _controller, oracle.Models.of(tiny), tmp_path)


def _routing_replay(folder):
    from tests.hosts.verl.workers import Job

    def with_state(model):
        vars(model.config).update(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)

        # As qk_clip keeps the largest attention logit that any pass has seen.
        model.decoder.passes = 0
        model.decoder.register_forward_hook(lambda decoder, *_: setattr(decoder, "passes", decoder.passes + 1))

    def gradients(settings):
        from verl.utils.megatron.router_replay_patch import RouterReplay

        RouterReplay.router_instances.clear()
        replay = [f"{ACTOR}.megatron.router_replay.mode=R2", f"{ACTOR}.kl_loss_coef=1e-12"]
        job = Job(folder, settings, *replay, edit=with_state)
        job.steps(3)
        return job.gradients(), job.worker.actor.engine.module[0].module.decoder.passes

    torch.testing.assert_close(gradients("kl_penalty_step_lag=1"), gradients(None), rtol=1e-3, atol=1e-6)


def test_a_rolling_references_pass_leaves_routing_replay_and_other_state_as_they_were(tiny):
    on_ranks(1, _routing_replay, tiny("qwen3_moe", num_hidden_layers=2))


def _launcher(folder):
    from verl.trainer import main_ppo
    from verl.utils import config as verl_config

    from megatron_kl.hosts import verl as adapter
    from tests.hosts.verl.workers import configuration

    def validate(settings, *overrides):
        adapter.install(settings)
        verl_config.validate_config(configuration(folder, *overrides), use_reference_policy=True, use_critic=False)

    in_reward = [f"{ACTOR}.use_kl_loss=False", "algorithm.use_kl_in_reward=True"]
    raw = f"{ROLLOUT}.logprobs_mode=raw_logprobs"
    for overrides, message in [
        ([f"{ROLLOUT}.top_p=0.75"], "can't show with rollout.top_p=0.75"),
        ([f"{ROLLOUT}.top_k=20", *in_reward], "can't show with rollout.top_k=20"),
        ([f"{ROLLOUT}.calculate_log_probs=False"], "can't show with rollout.calculate_log_probs=False"),
        ([f"{ROLLOUT}.temperature=0.7", raw], "raw logprobs at a temperature of 0.7"),
        ([*in_reward, "algorithm.rollout_correction.bypass_mode=True"], "bypass_mode the KL in the reward"),
        ([*in_reward, "trainer.v1.trainer_mode=separate_async"], "parameter_sync_step the KL in the reward"),
        ([*in_reward, "algorithm.adv_estimator=gdpo"], "gdpo ignores the KL"),
        (["distillation.enabled=True", "distillation.distillation_loss.use_task_rewards=False"], "use_task_rewards"),
    ]:
        with pytest.raises(ValueError, match=message):
            validate(TARGET, *overrides)
        validate("1", *overrides)
    validate(TARGET, f"{ROLLOUT}.temperature=0.7", "algorithm.rollout_correction.bypass_mode=True")
    validate(TARGET, raw, *in_reward)

    # The fully asynchronous launcher goes straight to this. Without Ray, a missed refusal can't start a cluster.
    with patched(main_ppo, ray=None), pytest.raises(ValueError, match="verl has no KL term"):
        main_ppo.run_ppo(configuration(folder, f"{ACTOR}.use_kl_loss=False"), task_runner_class=None)


def test_the_launcher_refuses_what_the_config_shows(tiny):
    on_ranks(1, _launcher, oracle.Models.of(tiny).policy)


def _workers(folder):
    from verl.workers import engine_workers, engine_workers_tinker
    from verl.workers.utils import losses

    from tests.hosts.verl.workers import Job, configuration

    with pytest.raises(ValueError, match="use_task_rewards off"):
        Job(folder, TARGET).distil(loss_mode="k1", use_task_rewards=False)
    with pytest.raises(ValueError, match=r"TransformerLayer\.hidden_dropout is 0\.1"):
        Job(folder, TARGET, edit=oracle.add_dropout)
    with pytest.raises(ValueError, match="the training pass is random"):
        Job(folder, TARGET, edit=oracle.add_unnamed_noise).step(0)
    tinker = patched(engine_workers.ActorRolloutRefWorker, actor_worker_cls=engine_workers_tinker.TinkerTrainingWorker)
    with tinker, pytest.raises(ValueError, match="TinkerTrainingWorker leaves the training step to its client"):
        Job(folder, TARGET)

    def without_kl(config, model_output, **others):
        losses.ppo_loss(config, model_output, **others)
        return model_output["log_probs"].values().sum(), {}

    job = Job(folder, "kl_ref_step=2")
    with pytest.raises(ValueError, match="trains without the engine's train_batch"):
        job.worker.actor.engine.forward_backward_batch(None, None, forward_only=False)
    with pytest.raises(ValueError, match="in the same worker"):
        engine_workers.ActorRolloutRefWorker(configuration(folder).actor_rollout_ref, "ref").init_model()
    job.worker.set_loss_fn(functools.partial(without_kl, **job.worker.loss_fn.keywords))
    with pytest.raises(ValueError, match="didn't reach the loss"):
        job.step(0)
    job = Job(folder, TARGET)
    with pytest.raises(ValueError, match="the loss is a function"):
        job.worker.set_loss_fn(without_kl)
    with pytest.raises(ValueError, match="SFT trainer has no KL term"):
        job.worker.set_loss_fn(functools.partial(losses.sft_loss, config=None))
    with pytest.raises(ValueError, match="scores no reference"):
        Job(folder, TARGET, f"{ACTOR}.use_kl_loss=False").step(
            0, reference=False, before_update=lambda columns: columns.update(token_level_rewards=columns["returns"])
        )


def test_the_workers_refuse_at_start_up_or_in_the_first_step(tiny):
    on_ranks(1, _workers, oracle.Models.of(tiny).policy)


def _in_the_reward(models, folder):
    import numpy as np
    from verl import DataProto
    from verl.trainer.ppo import core_algos, ray_trainer

    from megatron_kl.hosts import verl as adapter

    p, q, sampler = (oracle.scored(model)[:8].view(2, 4).float() for model in models)
    core_algos.register_adv_est("constant")(lambda response_mask, **_: (response_mask, response_mask))

    def step(settings, *, reference=q, estimator="grpo", penalize=True):
        adapter.uninstall()
        adapter.install(settings)
        controller = make_trainer(folder).kl_ctrl_in_reward
        ones = torch.ones_like(p)
        tensors = {"old_log_probs": p, "ref_log_prob": reference, "rollout_log_probs": sampler, "response_mask": ones}
        data = DataProto.from_dict(tensors | {"token_level_scores": ones}, {"uid": np.array(["a", "a"], dtype=object)})
        if penalize:
            data, _ = ray_trainer.apply_kl_penalty(data, controller)
        ray_trainer.compute_advantage(data, adv_estimator=estimator)
        return controller, data.batch

    controller, batch = step(f"{TARGET},kl_coef=2,kl_estimator=k1")
    assert controller.last_input == pytest.approx(oracle.true_kl(p, q, sampler).mean().item(), rel=1e-4)
    torch.testing.assert_close(batch["token_level_rewards"], 1 - 2 * (p - q))
    assert batch["advantages"][(p - q).sum(1).argmax(), 0] == pytest.approx(-(0.5**0.5), rel=1e-3)
    for settings in (TARGET, f"{TARGET},kl_horizon=8"):
        assert step(settings, reference=p)[0].value == 0.1
    with pytest.raises(ValueError, match="didn't reach the advantages"):
        step(TARGET, estimator="constant")
    with pytest.raises(ValueError, match="without verl's apply_kl_penalty"):
        step(TARGET, penalize=False)


def test_the_kl_in_the_reward_reaches_the_advantages(tiny, tmp_path):
    on_ranks(1, _in_the_reward, oracle.Models.of(tiny), tmp_path)
