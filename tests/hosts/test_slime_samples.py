"""Hold dense divergences, kl_fraction and domains to float64 in the stand-in for slime, which needs no checkout."""

import ast

import pytest
import torch

from megatron_kl.hosts.common import saving
from tests.hosts import by_sample, oracle
from tests.hosts.test_slime_hooks import IN_REWARD
from tests.support.models import load, logprobs
from tests.support.ranks import on_ranks

ROWS = by_sample.rollouts()


def check_batch(actor, estimator, domains, *, fraction=1.0, number=0):
    """Run a rollout batch, hold its gradient and its metrics to float64, and return the rows that were scored."""
    from megatron_kl._support import patched
    from megatron_kl.hosts.slime import shared

    announced = []
    with patched(shared, announce=announced.append):
        actor.rollout(number, rows=ROWS)
    is_scored = [bool(values.any()) for values in actor.data["ref_log_probs"]]
    policy = load(actor.policy)
    loss = 0
    for row, weight in zip(ROWS, by_sample.shares(ROWS, is_scored, domains, fraction=fraction), strict=True):
        # The stand-in's advantage is the reward itself.
        loss = loss + by_sample.policy_gradient_loss(policy, row | {"reward": row["reward"] + 0.5}).sum()
        if weight:
            domain = domains[row["source"]]
            loss = loss + weight * domain.coef * by_sample.divergence(estimator, policy, domain.teacher, row).sum()
    loss.backward()
    actor.loop.check_grads(policy)
    scored = [row for row, flag in zip(ROWS, is_scored, strict=True) if flag]
    by_sample.check_metrics(ast.literal_eval(announced[-1].partition(": ")[2]), estimator, policy, scored, domains)
    return scored


def _gradients(models, path, by_source):
    from tests.hosts.slime_stand_in import Actor

    one = by_sample.one_domain(models.reference)
    check_batch(Actor(models, {"kl_estimator": "jsd", "kl_jsd_beta": by_sample.JSD_BETA}), "jsd", one)
    check_batch(Actor(models, {"kl_fraction": 0.3}), "k3", one, fraction=0.3)
    actor = Actor(models, {"kl_estimator": "full", "kl_fraction": 0.6, "kl_domains": path})
    tokens = []
    actor.loop.chunks.models[0].decoder.register_forward_hook(lambda _, __, hidden: tokens.append(len(hidden)))
    scored = check_batch(actor, "full", by_source, fraction=0.6)
    # The old policy's pass and the training pass read every sample.
    assert sorted(tokens) == sorted(len(row["prompt_ids"] + row["response_ids"]) for row in scored + 2 * ROWS)
    assert actor.metrics.keys() == {"loss", "kl/math/coef", "kl/code/coef", "kl/chat/coef"}


def test_the_gradient_and_the_metrics_follow_float64(tiny, tmp_path):
    models = by_sample.Models.of(tiny)
    on_ranks(1, _gradients, models, *by_sample.write_domains(tmp_path, models))


def _resume(models, folder):
    from tests.hosts.slime_stand_in import Actor

    path, by_source = by_sample.write_domains(folder, models, kl_target=1e-6, kl_horizon=10)
    settings = {"kl_estimator": "k3+", "kl_fraction": 0.8, "kl_domains": path}

    def step(actor, number):
        # Ziegler's rule counts all three sequences of the domain, drawn or not.
        math = by_source["gsm8k"]._replace(coef=2 * (1 + 0.2 * 3 / 10) ** number)
        return check_batch(actor, "k3+", by_source | {"gsm8k": math, "aime": math}, fraction=0.8, number=number)

    actor = Actor(models, settings)
    step(actor, 0)
    saving.save_beside(actor.hooks.state, folder)
    whole = [step(actor, number) for number in (1, 2, 3)]
    assert whole[0] != whole[1] or whole[0] != whole[2]
    torch.manual_seed(1)  # the draws go on from the saved seed
    actor = Actor(models, settings, resumed_from=str(folder / saving.OWN_FOLDER))
    assert [step(actor, number) for number in (1, 2, 3)] == whole


def test_a_domains_target_and_the_draws_resume(tiny, tmp_path):
    on_ranks(1, _resume, by_sample.Models.of(tiny), tmp_path)


def _other_sampler(models, folder):
    from tests.hosts.slime_stand_in import Actor

    path = folder / "domains.yaml"
    path.write_text("gsm8k: {kl_target: 0.1, kl_horizon: 10}\ncode: {kl_target: 0.1}\nno_kl: [aime, chat, poems]")
    actor = Actor(models, {"kl_domains": path})
    actor.rollout(rows=ROWS, sampler=models.math)
    three = [load(folder) for folder in (models.policy, models.reference, models.math)]
    for domain in actor.hooks.state.domains:
        rows = [row for row in ROWS if row["source"] == domain.name]
        mask = torch.tensor([flag for row in rows for flag in row["loss_mask"]]).bool()
        values = [torch.cat([logprobs(model, row, oracle.TEMPERATURE) for row in rows])[mask] for model in three]
        wanted = oracle.true_kl(*values)
        if domain.name == "code":  # PI control caps each token's estimate
            wanted = wanted.clamp(max=10)
        assert domain.controller.last_input == pytest.approx(wanted.mean().item(), rel=1e-3)

    # At this temperature, k3 would overflow on the 0 that stands for the logprob of a token without a reference.
    actor = Actor(models, {"kl_domains": path}, rollout_temperature=0.01)
    actor.rollout(rows=[row | {"source": "chat"} for row in ROWS])
    assert all(grad.isfinite().all() for grad in actor.loop.grads())


def test_each_kind_of_controller_gets_its_domains_true_kl_and_no_kl_adds_nothing(tiny, tmp_path):
    on_ranks(1, _other_sampler, by_sample.Models.of(tiny), tmp_path)


def _refusals(models, folder):
    from tests.hosts.slime_stand_in import Actor

    path, _ = by_sample.write_domains(folder, models)
    only_teachers = folder / "teachers.yaml"
    only_teachers.write_text(f"math: {{ref_checkpoint: {models.math}, kl_target: 0.1}}\nno_kl: [chat]")
    missing = folder / "missing.yaml"
    missing.write_text(f"math: {{ref_checkpoint: {folder / 'absent'}}}")
    dense = {"kl_estimator": "full"}
    for settings, changes, message in [
        (dense, IN_REWARD, "kl_estimator full acts in slime's policy_loss"),
        ({"kl_fraction": 0.5}, {"loss_type": "custom_loss"}, "kl_fraction acts in slime's policy_loss"),
        (dense, {"recompute_loss_function": True}, "for the hidden states, but --recompute-loss-function"),
        (dense | {"kl_fused_head": False}, {}, "because kl_fused_head is off"),
        ({"kl_domains": path}, {"kl_loss_coef": 0.0}, "domain chat can't act, because --kl-loss-coef is 0"),
        ({"kl_domains": missing}, {}, "absent isn't a folder"),
        ({"kl_domains": only_teachers}, {"rollout_top_k": 20}, "can't show with --rollout-top-k"),
        ({"kl_domains": only_teachers, "kl_ref_step": 2}, {}, "kl_ref_step can't act, because every domain"),
        ({"kl_domains": only_teachers}, {"ref_update_interval": 2}, "--ref-update-interval can't act"),
    ]:
        with pytest.raises(ValueError, match=message):
            Actor(models, settings, **changes)

    actor = Actor(models, {"kl_domains": only_teachers})
    with pytest.raises(ValueError, match=r"source_name.* is 'gsm8k', which .* doesn't name"):
        actor.rollout(rows=ROWS)
    # A batch in which no sample has a KL needs no pass, and slime keeps no reference that nothing uses.
    assert not actor.rollout(rows=[row | {"source": "chat"} for row in ROWS])["ref_log_probs"].any()
    assert (actor.backups.get("ref"), actor.backups.uploads) == ({}, [])
    with pytest.raises(ValueError, match="masks have gained tokens"):
        Actor(models, dense).rollout(rows=ROWS, before_training=lambda data: data["loss_masks"][-1].fill_(1))


def test_what_cannot_act_is_refused(tiny, tmp_path):
    on_ranks(1, _refusals, by_sample.Models.of(tiny), tmp_path)
