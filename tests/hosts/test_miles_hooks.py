"""Test the miles adapter's own logic, in a stand-in for miles, on the real Megatron and against float64."""

import argparse
import sys
import types

import pytest
import torch

from megatron_kl.hosts import miles, slime
from megatron_kl.hosts.miles.head import ResponseRows
from tests.hosts import by_sample, oracle
from tests.hosts.test_slime_hooks import assert_close
from tests.hosts.test_slime_samples import check_batch
from tests.support.ranks import on_ranks

WITH_SOURCES = {"custom_convert_samples_to_train_data_path": "megatron_kl.hosts.miles.with_sources"}


def _gradients(models, path, by_source):
    from tests.hosts.miles_stand_in import SAMPLERS_LOGPROB, Actor

    one = by_sample.one_domain(models.reference)
    check_batch(Actor(models, {}), "k3", one)
    all_three = {"kl_estimator": "full", "kl_fraction": 0.6, "kl_domains": path}
    check_batch(Actor(models, all_three, **WITH_SOURCES), "full", by_source, fraction=0.6)
    with pytest.warns(UserWarning, match="--recompute-loss-function"):
        recomputing = Actor(models, {"kl_estimator": "k3+", "kl_fraction": 0.6}, recompute_loss_function=True)
    check_batch(recomputing, "k3+", one, fraction=0.6)

    actor = Actor(models, {"kl_estimator": "k1"})
    actor.rollout()
    mismatch = oracle.k3(SAMPLERS_LOGPROB, oracle.scored(models.policy)).sum().item()
    assert actor.metrics == {"mismatch": pytest.approx(mismatch, rel=1e-4), "kl/coef": 0.5}
    assert type(actor.args.kl_loss_type) is str  # Megatron pickles the arguments


def test_the_gradient_follows_float64_and_the_mismatch_metric_keeps_its_formula(tiny, tmp_path):
    models = by_sample.Models.of(tiny)
    on_ranks(1, _gradients, models, *by_sample.write_domains(tmp_path, models))


def _state(models, folder):
    from tests.hosts import miles_stand_in as host

    settings = {"kl_target": 1e-6, "kl_horizon": 8, "kl_ref_step": 0}
    actor = host.Actor(models, settings)
    actor.rollout()
    # Our pass comes late, but the reference still routes freely, and the stage is put back.
    assert host.stages == [("", "record"), ("ref_", "fallthrough")]
    assert host.all_replay_managers[0].stage == "record"
    actor.policy = models.sampler
    for actor.args.skips_step in (False, True):
        actor.rollout()
        assert actor.args.kl_loss_coef == pytest.approx(0.5 * (1 + 0.2 * 4 / 8))

    assert (host.save(), host.save(non_persistent_ckpt=True)) == (actor.hooks.state, None)
    host.save_lora_checkpoint(folder)
    assert not any(folder.iterdir())
    host.save_lora_checkpoint(folder, iteration=2)
    resumed = host.Actor(models._replace(policy=models.sampler), settings, lora_adapter_path=folder)
    assert resumed.args.kl_loss_coef == actor.args.kl_loss_coef
    assert_close(resumed.rollout(), oracle.scored(models.policy))

    # Until a schedule replaces it, miles's own reference keeps its adapters too. With no setting it is stock's.
    for settings, changes, reference in [
        ({"kl_coef": 0.1}, {}, models.reference),
        ({"kl_coef": 0.1}, {"ref_update_interval": 4}, models.reference),
        ({}, {}, models.policy),
    ]:
        host.Actor(models, settings, **changes)
        for _ in range(2):  # a resumed job passes them on
            host.save_lora_checkpoint(folder, iteration=0)
            resumed = host.Actor(models, settings, **changes, lora_adapter_path=folder)
        assert_close(resumed.rollout(), oracle.scored(reference))


def test_the_controller_and_the_reference_follow_skipped_steps_and_saves_of_adapters(tiny, tmp_path):
    on_ranks(1, _state, oracle.Models.of(tiny), tmp_path)


def _refusals(models, domains):
    from tests.hosts.miles_stand_in import Actor

    target = {"kl_target": 0.01}
    for settings, changes, message in [
        (target, {"use_kl_loss": False}, "needs miles's --use-kl-loss"),
        (target, {"rollout_top_p": 0.9}, "can't show with --rollout-top-p 0.9"),
        (target, {"rollout_top_k": 20}, "can't show with --rollout-top-k 20"),
        (target, {"rollout_temperature": 0}, "can't show with --rollout-temperature 0"),
        (target, {"recompute_logprobs_via_prefill": True}, "prefill, which ignores --rollout-temperature"),
        (target, {"multi_lora": True}, "kl_target can't act, because multi-LoRA"),
        ({"kl_coef": 0}, {"indep_dp": True}, "kl_coef can't act, because --indep-dp"),
        ({"kl_estimator": "full"}, {"true_on_policy_mode": True}, "--true-on-policy-mode needs miles's own"),
        ({"kl_domains": domains}, {}, "pass --custom-convert-samples-to-train-data-path"),
    ]:
        with pytest.raises(ValueError, match=message):
            Actor(models, settings, **changes)
        actor = Actor(models, {}, **changes)  # with no setting of ours, the job is miles's
        keeps_own_head = "multi_lora" in changes or "true_on_policy_mode" in changes
        assert (actor.hooks.state.deferred is None) == keeps_own_head


def test_what_cannot_act_is_refused_at_start_up(tiny, tmp_path):
    domains = tmp_path / "domains.yaml"
    domains.write_text("math:")
    on_ranks(1, _refusals, oracle.Models.of(tiny), domains)


def test_the_conversion_adds_each_source_and_keeps_the_jobs_own_rewards_and_batch_size(monkeypatch):
    host = types.SimpleNamespace(load_function=str.upper, convert_samples_to_train_data=lambda *_, **passed: passed)
    for name in ("miles.utils.misc", "miles.ray.rollout.train_data_conversion"):
        monkeypatch.setitem(sys.modules, name, host)
    args = argparse.Namespace(
        multi_lora=False, custom_reward_post_process_path="own", use_dynamic_global_batch_size=True
    )
    samples = [types.SimpleNamespace(metadata=each) for each in ({"source_name": "math"}, {}, None)]
    assert miles.with_sources(args, samples) == {
        "prompt": ["math", "unknown", "unknown"],
        "metadata": {"dynamic_global_batch_size": 3},
        "custom_convert_samples_to_train_data_func": None,
        "custom_reward_post_process_func": "OWN",
    }
    args.multi_lora = True
    with pytest.raises(ValueError, match="can't serve multi-LoRA"):
        miles.with_sources(args, samples)


def test_rows_follow_the_hosts_slices_also_past_an_empty_response():
    def get_responses(logits, *, unconcat_tokens):
        first, empty, last = unconcat_tokens
        return [(logits[0, [3, 0]], first[[2, 1]]), (logits[0, :0], empty), (logits[1, 1:2], last[1:])]

    rows = ResponseRows(get_responses, shape=(2, 4), total_lengths=[3, 2, 2])
    labels = rows.lay_out(torch.tensor([11, 12, 13, 21, 22, 31, 32]).split([3, 2, 2]))
    assert labels.tolist() == [[12, 0, 0, 13], [0, 32, 0, 0]]
    assert [part.tolist() for part in rows.by_sample(labels)] == [[13, 12], [], [32]]


@pytest.mark.parametrize(("running", "named"), [("miles", slime), ("slime", miles)])
def test_the_siblings_adapter_says_which_one_to_name(monkeypatch, running, named):
    monkeypatch.setitem(sys.modules, f"{running}.backends.megatron_utils.initialize", types.ModuleType("initialize"))
    with pytest.raises(ValueError, match=f"--custom-megatron-init-path megatron_kl.hosts.{running}.install"):
        named.install(argparse.Namespace())
