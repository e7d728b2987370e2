"""Test the Megatron RL adapter's own logic, in a stand-in for that host, on the real Megatron and against float64."""

import pytest
import torch

from megatron_kl.hosts.common import saving
from tests.hosts import oracle
from tests.hosts.test_slime_hooks import REWARDS
from tests.support.models import distributions, load
from tests.support.ranks import on_ranks


def exact_kl(policy, reference):
    p, q = (
        torch.cat([distributions(model, row, oracle.TEMPERATURE) for row in oracle.ROWS])[oracle.MASK]
        for model in (policy, reference)
    )
    return (p.exp() * (p - q.detach())).sum(-1)


def _gradients(models):
    from tests.hosts.rl_stand_in import Trainer

    old, q, sampler = map(oracle.scored, models)

    def check(trainer, folder, term, temperature=oracle.TEMPERATURE):
        policy = load(folder)
        p = oracle.scored(policy, temperature)
        (term(policy, p) - REWARDS * p).sum().backward()
        trainer.loop.check_grads(policy)

    ours = {"kl_coef": 2.0, "kl_estimator": "k3+"}
    for settings, term in [
        ({"kl_coef": 2.0}, lambda _, p: 2 * oracle.k3(p, q)),
        (ours, lambda _, p: 2 * oracle.true_kl(p, q, sampler)),
        ({"kl_estimator": "full"}, lambda policy, _: 0.5 * exact_kl(policy, load(models.reference))),
    ]:
        trainer = Trainer(models, settings)
        trainer.rollout(sampler=models.sampler)
        check(trainer, models.policy, term)

    # In a second epoch the weights have moved, and the old policy is the sampler.
    trainer = Trainer(models, ours, grpo_iterations=2)
    trainer.rollout(meanwhile=models.sampler)
    check(trainer, models.sampler, lambda _, p: 2 * oracle.true_kl(p, q, old))

    # With no setting, the numbers are the host's, which ignores the temperature.
    trainer = Trainer(models, {})
    trainer.rollout()
    check(trainer, models.policy, lambda _, p: 0.5 * oracle.k3(p, oracle.scored(models.reference, 1)), temperature=1)


def test_the_loss_gets_the_term_with_its_true_gradient(tiny):
    on_ranks(1, _gradients, oracle.Models.of(tiny))


def _controller(models):
    from tests.hosts.rl_stand_in import Trainer

    p, q, sampler = map(oracle.scored, models)
    true_kl = oracle.true_kl(p, q, sampler).mean().item()
    (metrics,) = Trainer(models, {"kl_target": 0.01}).rollout(sampler=models.sampler)
    assert metrics["kl/controller_input"] == pytest.approx(true_kl, rel=1e-3)
    (metrics,) = Trainer(models, {"kl_target": 0.01, "kl_estimator": "full"}, rl_default_top_p=0.8).rollout()
    exact = exact_kl(load(models.policy), load(models.reference)).mean().item()
    assert metrics["kl/controller_input"] == pytest.approx(exact, rel=1e-3)

    zieglers = {"kl_target": true_kl / 1.1, "kl_horizon": 8}
    trainer = Trainer(models, zieglers, global_batch_size=2, grpo_iterations=3)
    assert ["kl/mean" in step for step in trainer.rollout(sampler=models.sampler)] == [False] * 5 + [True]
    assert trainer.hooks.state.controller.value == pytest.approx(0.5 * (1 + 0.1 * 4 / 8), rel=1e-4)
    trainer = Trainer(models, zieglers)
    trainer.skipped = True
    trainer.rollout()
    assert trainer.hooks.state.controller.value == 0.5

    trainer = Trainer(models, {"kl_penalty_step_lag": 1})
    means = [trainer.rollout(meanwhile=models.sampler)[0]["kl/mean"] for _ in range(3)]
    assert means == pytest.approx([0, oracle.k3(sampler, p).mean().item(), 0], rel=1e-3)
    assert trainer.ref_state_dict == trainer.policy_copy == {}  # the host keeps and copies no weights for its swap


def test_the_controller_gets_each_sequence_once_and_the_reference_rolls(tiny):
    on_ranks(1, _controller, oracle.Models.of(tiny))


ROW_OF = torch.tensor([index for index, row in enumerate(oracle.ROWS) for _ in row["loss_mask"]])[oracle.MASK]


def _with_a_fraction(models, settings, **changes):
    """Return a trainer, and a list that gets an entry for each of its passes without a gradient."""
    from tests.hosts.rl_stand_in import Trainer

    torch.manual_seed(0)
    trainer = Trainer(models, settings, **changes)
    passes = []
    trainer.model.register_forward_pre_hook(lambda *_: None if torch.is_grad_enabled() else passes.append(1))
    return trainer, passes


def _drawn(logged):
    return [row for row, kl in logged.items() if kl != 0]


def _shares_gradients(models):
    q, sampler = oracle.scored(models.reference), oracle.scored(models.sampler)
    for estimator, term in [
        (None, lambda _, p: oracle.k3(p, q)),
        ("k3+", lambda _, p: oracle.true_kl(p, q, sampler)),
        ("full", lambda policy, _: exact_kl(policy, load(models.reference))),
    ]:
        trainer, passes = _with_a_fraction(models, {"kl_fraction": 0.5, "kl_estimator": estimator})
        (metrics,) = trainer.rollout(sampler=models.sampler)
        (logged,) = trainer.logged
        assert (len(_drawn(logged)), len(passes)) == (2, 4 + 2)
        policy = load(models.policy)
        p = oracle.scored(policy)
        in_share = torch.isin(ROW_OF, torch.tensor(_drawn(logged)))
        kl = term(policy, p)[in_share]
        (0.5 * 2 * kl.sum() - (REWARDS * p).sum()).backward()
        trainer.loop.check_grads(policy)
        assert sum(logged.values()) == pytest.approx(2 * kl.sum().item(), rel=1e-3)
        unweighted = kl if estimator == "full" else oracle.k3(p, q)[in_share]
        assert metrics["kl/mean"] == pytest.approx(unweighted.mean().item(), rel=1e-3)


def test_with_a_fraction_the_reference_runs_on_a_share_whose_kl_is_reweighted(tiny):
    on_ranks(1, _shares_gradients, oracle.Models.of(tiny))


def _shares_of_steps(models, saved):
    from tests.hosts.rl_stand_in import Trainer

    k3 = oracle.k3(oracle.scored(models.policy), oracle.scored(models.reference))
    few = {"kl_fraction": 0.01}
    epochs = {"global_batch_size": 2, "grpo_iterations": 2}
    trainer, passes = _with_a_fraction(models, few, **epochs)
    for per_step in (3, 2):  # with 3, the steps wrap around
        passes.clear()
        trainer.rollout(per_step=per_step)
        drawn = [row for logged in trainer.logged for row in _drawn(logged)]
        assert [len(_drawn(logged)) for logged in trainer.logged] == [1] * 4
        wanted = [per_step * k3[row == ROW_OF].sum().item() for row in drawn]
        assert [sum(logged.values()) for logged in trainer.logged] == pytest.approx(wanted, rel=1e-3)
        assert len(passes) == 4 + len(set(drawn))
    assert drawn[:2] == drawn[2:]

    # Ziegler's rule counts all four sequences. The error is clipped to 0.2.
    zieglers = few | {"kl_target": 1e-6, "kl_horizon": 8}
    trainer, _ = _with_a_fraction(models, zieglers)
    trainer.rollout()
    assert trainer.hooks.state.controller.value == pytest.approx(0.5 * (1 + 0.2 * 4 / 8))

    def next_draws(trainer):
        return [(trainer.rollout(), _drawn(*trainer.logged))[1] for _ in range(4)]

    saving.save_beside(trainer.hooks.state, saved)
    whole = next_draws(trainer)
    assert len({row for (row,) in whole}) > 1
    torch.manual_seed(1)
    resumed = Trainer(models, zieglers)
    saving.restore(resumed.hooks.state, str(saved / saving.OWN_FOLDER))
    assert next_draws(resumed) == whole

    with pytest.raises(ValueError, match="in the order it scored them"):
        resumed.rollout(order=[1, 2, 3, 0])
    dropping = Trainer(models, few)
    dropping.drops_kl = True
    with pytest.raises(ValueError, match="didn't reach the loss"):
        dropping.rollout()
    for changes, message in [
        ({"iterations_to_skip": [3]}, "can't with --iterations-to-skip"),
        ({"cuda_graph_impl": "full_iteration"}, "can't with a CUDA graph"),
        ({"grpo_kl_beta": 0.0}, "kl_fraction can't act"),
    ]:
        with pytest.raises(ValueError, match=message):
            Trainer(models, few, **changes)


def test_every_step_of_every_epoch_has_a_share_and_a_resume_draws_the_same(tiny, tmp_path):
    on_ranks(1, _shares_of_steps, oracle.Models.of(tiny), tmp_path)


def _refusals(models):
    from tests.hosts.rl_stand_in import Trainer

    target = {"kl_target": 0.01}
    for changes, message in [
        ({"rl_default_top_p": 0.8}, "can't show with --rl-default-top-p 0.8"),
        ({"rl_default_top_k": 20}, "can't show with --rl-default-top-k 20"),
        ({"rl_partial_rollouts": True}, "can't show with --rl-partial-rollouts"),
        ({"rl_inference_logprobs_is_correction": True}, "logprobs at temperature 1"),
        ({"edit": oracle.add_dropout}, "TransformerLayer.hidden_dropout is 0.1"),
    ]:
        with pytest.raises(ValueError, match=message):
            Trainer(models, target, **changes)
        Trainer(models, {}, **changes)  # with no setting of ours, the job is the host's

    with pytest.raises(ValueError, match="the training pass is random"):
        Trainer(models, target, edit=oracle.add_unnamed_noise).rollout()
    for settings in (target, {"kl_estimator": "k3+"}, {"kl_estimator": "full"}):
        trainer = Trainer(models, settings)
        trainer.drops_kl = True
        with pytest.raises(ValueError, match="didn't reach the loss"):
            trainer.rollout()


def _scoring_order(models):
    from tests.hosts import rl_stand_in

    def reference_first(model, ref_state_dict, per_step):
        model.load_state_dict(ref_state_dict)
        return [rl_stand_in.score(model) for _ in range(2)]

    rl_stand_in.prepare_data_for_update = reference_first
    with pytest.raises(ValueError, match=r"ran the scoring passes \['REFERENCE', 'REFERENCE'\]"):
        rl_stand_in.Trainer(models, {}).rollout()


def test_a_pass_is_known_by_the_weights_that_the_host_loaded_and_not_by_its_place(tiny):
    on_ranks(1, _scoring_order, oracle.Models.of(tiny))


def test_a_kl_that_cannot_act_is_refused_at_start_up_or_in_the_first_step(tiny):
    on_ranks(1, _refusals, oracle.Models.of(tiny))
