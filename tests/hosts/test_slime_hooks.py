"""Test the slime adapter's own logic, in a stand-in for slime, on the real Megatron and against float64."""

import math
import os

import pytest
import torch

from megatron_kl._support import patched
from megatron_kl.hosts.common import saving
from tests.hosts import oracle
from tests.support.models import load
from tests.support.ranks import on_ranks

REWARDS = torch.tensor([row["reward"] for row in oracle.ROWS for _ in row["loss_mask"]])[oracle.MASK]
IN_REWARD = {"advantage_estimator": "ppo", "use_kl_loss": False, "kl_loss_coef": 0.0, "kl_coef": 0.1}


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


def _gradients(models):
    from tests.hosts.slime_stand_in import Actor

    q = oracle.scored(models.reference)
    sampler = oracle.scored(models.sampler)
    ours = {"kl_coef": 2.0, "kl_estimator": "k3+"}
    for settings, changes, term in [
        ({}, {}, lambda p: 0.5 * oracle.k3(p, q)),
        ({"kl_coef": 2.0}, {}, lambda p: 2 * oracle.k3(p, q)),
        (ours, {}, lambda p: 2 * oracle.true_kl(p, q, sampler)),
        (ours, {"recompute_loss_function": True}, lambda p: 2 * oracle.true_kl(p, q, sampler)),
        ({"kl_estimator": "k2", "kl_off_policy_ratio": False}, {}, lambda p: 0.5 * (p - q).square() / 2),
    ]:
        actor = Actor(models, settings, **changes)
        actor.rollout(sampler=models.sampler)
        policy = load(models.policy)
        p = oracle.scored(policy)
        loss = (term(p) - REWARDS * p).sum()
        loss.backward()
        assert actor.metrics == {"loss": pytest.approx(loss.item(), rel=1e-4), "kl/coef": settings.get("kl_coef", 0.5)}
        actor.loop.check_grads(policy)

    advantages = Actor(models, {"kl_coef": 2.0, "kl_estimator": "k1"}, **IN_REWARD).rollout()["advantages"]
    assert_close(advantages, REWARDS - 2 * (oracle.scored(models.policy) - q))


def test_the_loss_and_the_advantages_get_the_term_with_its_true_gradient(tiny):
    on_ranks(1, _gradients, oracle.Models.of(tiny))


def _controller(models):
    from tests.hosts.slime_stand_in import Actor

    p, q, sampler = map(oracle.scored, models)
    true_kl = oracle.true_kl(p, q, sampler).mean().item()
    assert true_kl != pytest.approx(oracle.k3(p, q).mean().item(), rel=0.01)
    for changes, old_policy in [
        ({}, True),
        (IN_REWARD, True),
        ({"use_rollout_logprobs": True}, False),
        ({"keep_old_actor": True}, models.sampler),
    ]:
        actor = Actor(models, {"kl_target": 0.01}, **changes)
        actor.rollout(sampler=models.sampler, old_policy=old_policy)
        assert actor.hooks.state.controller.last_input == pytest.approx(true_kl, rel=1e-3), changes

    zieglers = {"kl_target": true_kl / 1.1, "kl_horizon": 8}
    for changes, name, start in [({}, "kl_loss_coef", 0.5), (IN_REWARD, "kl_coef", 0.1)]:
        actor = Actor(models, zieglers, **changes)
        actor.rollout(sampler=models.sampler)
        assert getattr(actor.args, name) == pytest.approx(start * (1 + 0.1 * 4 / 8), rel=1e-4)

    skipped = Actor(models, zieglers)
    skipped.args.grad_norm = math.nan
    skipped.rollout()
    assert skipped.args.kl_loss_coef == 0.5
    for settings in (zieglers, {"kl_target": 0.01}):
        unmoved = Actor(models._replace(reference=models.policy), settings)
        unmoved.rollout(sampler=models.sampler)
        assert unmoved.args.kl_loss_coef == 0.5


def test_the_controller_gets_the_policys_kl_whoever_sampled(tiny):
    on_ranks(1, _controller, oracle.Models.of(tiny))


def _references(models, saved):
    from tests.hosts import slime_stand_in
    from tests.hosts.slime_stand_in import Actor

    first, slimes, second = map(oracle.scored, models)

    def references(actor, policies, *, start=0):
        found = []
        for number, actor.policy in enumerate(policies, start):
            found.append(actor.rollout(number)["ref_log_probs"])
        return found

    policies = [models.policy, models.sampler, models.policy]
    actor = Actor(models, {"kl_penalty_step_lag": 1})
    assert_close(references(actor, policies), [first, first, second])
    assert (actor.backups.get("ref"), actor.backups.uploads) == ({}, [])
    # Our pass comes late, but the reference still routes freely, and the stage is put back.
    assert slime_stand_in.stages[-2:] == [("", "record"), ("ref_", "fallthrough")]
    assert os.environ["ROUTING_REPLAY_STAGE"] == "record"

    actor = Actor(models, {}, ref_update_interval=2)
    assert_close(references(actor, [models.policy, models.sampler, models.sampler]), [slimes, slimes, second])
    assert (actor.backups.get("ref"), actor.backups.uploads) == ({}, ["ref", "ref"])
    # After a resume slime would have --ref-load again.
    saving.save_beside(actor.hooks.state, saved)
    resumed = Actor(models, {}, ref_update_interval=2, resumed_from=str(saved / saving.OWN_FOLDER))
    assert_close(references(resumed, [models.policy] * 2, start=3), [second, first])
    assert (resumed.backups.get("ref"), resumed.backups.uploads) == ({}, [])
    # An actor that starts late is out of step with slime's resets, which then hold.
    late = Actor(models, {}, ref_update_interval=2)
    assert_close(references(late, [models.sampler, models.policy, models.policy], start=1), [slimes, second, second])


def test_a_rolling_reference_and_slimes_own_resets(tiny, tmp_path):
    on_ranks(1, _references, oracle.Models.of(tiny), tmp_path)


def _refusals(models):
    from tests.hosts.slime_stand_in import Actor

    target = {"kl_target": 0.01}
    for settings, changes, message in [
        (target, {"use_kl_loss": False}, "needs slime's --use-kl-loss"),
        (target, {"kl_loss_coef": 0.0}, "can't start from --kl-loss-coef 0"),
        ({"kl_estimator": "k3+"}, {"kl_loss_coef": 0.0}, "kl_estimator can't act, because --kl-loss-coef is 0"),
        (target, {"loss_type": "sft_loss"}, "sft_loss has no KL term"),
        (target, {"compute_advantages_and_returns": False}, "skips the reference's pass"),
        (target, IN_REWARD | {"advantage_estimator": "grpo"}, "grpo ignores --kl-coef"),
        (target, IN_REWARD | {"advantage_estimator": "gspo"}, "gspo ignores --kl-coef"),
        (target, IN_REWARD | {"advantage_estimator": "cispo"}, "cispo ignores --kl-coef"),
        (target, {"rollout_top_k": 20}, "can't show with --rollout-top-k 20"),
        (target, {"ckpt_format": "torch_dist", "non_persistent_ckpt_type": "local"}, "can't hold the KL state"),
        (target, {"edit": oracle.add_dropout}, "TransformerLayer.hidden_dropout is 0.1"),
        ({"kl_ref_step": 3}, {"ref_update_interval": 2}, "choose one"),
    ]:
        with pytest.raises(ValueError, match=message):
            Actor(models, settings, **changes)
        if "ref_update_interval" not in changes:
            Actor(models, {}, **changes)  # with no setting of ours, the job is slime's
    Actor(models, target, edit=oracle.add_dropout, **IN_REWARD).rollout()  # its scoring passes have no dropout

    for changes, message in [
        ({"loss_type": "custom_loss"}, "didn't reach the loss"),
        (IN_REWARD | {"custom_advantage_function_path": "my.own"}, "didn't reach the advantages.*my.own"),
        ({"edit": oracle.add_unnamed_noise}, "the training pass is random"),
    ]:
        actor = Actor(models, target, **changes)
        with pytest.raises(ValueError, match=message):
            actor.rollout()

    with patched(os, environ={**os.environ, "MEGATRON_KL": "kl_coef=0.25,kl_target=0.1"}):
        settings = Actor(models, target).hooks.settings
    assert (settings.kl_coef, settings.kl_target) == (0.25, 0.01)


def test_a_kl_that_cannot_act_is_refused_at_start_up_or_in_the_first_step(tiny):
    on_ranks(1, _refusals, oracle.Models.of(tiny))
