import json
import math

import pytest
import torch
import torch.distributed as dist

import megatron_kl
from megatron_kl import AdaptiveKLController, FixedKLController, PIKLController, kl_penalized_advantages
from megatron_kl.rl.controllers import make_controller
from megatron_kl.settings import KLSettings
from tests.support.ranks import on_ranks
from tests.support.scoring import collectives

KL = torch.tensor([[1.0, math.nan, math.inf], [3.0, 3.0, 3.0], [9.0, 9.0, 9.0]])
MASK = torch.tensor([[0.5, 0, 0], [1, 1, 1], [0, 0, 0]])
MEANS = {"token": 2.5, "sequence_mean": 2.0, "sequence_sum": 5.0}


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(("kl", "expected"), [(0.5, 0.102), (0.11, 0.101), (0.0, 0.098), (math.nan, 0.1)])
def test_the_2019_rule(kind, kl, expected):
    controller = AdaptiveKLController(0.1, 0.1, 100)
    controller.update(kind(kl), kind(10))
    assert type(controller.value) is float
    assert controller.value == pytest.approx(expected)


@pytest.mark.parametrize(("unit", "mean"), MEANS.items())
def test_units_padded_and_packed(unit, mean):
    padded, packed = (AdaptiveKLController(1, 0.1, 10, unit=unit) for _ in range(2))
    padded.observe(KL, MASK)
    for kl, lengths in (([1.0, 3.0], [1, 3]), ([3.0, 3.0], [3, 3])):
        packed.observe(torch.tensor([kl]), torch.ones(1, 2), seq_tokens=torch.tensor([lengths]))
    for controller in (padded, packed):
        assert controller.step() == pytest.approx(mean)
        assert controller.value == 1 + 0.2 * 2 / 10  # the empty row is no sequence


def _on_three_ranks():
    rank, world, results = dist.get_rank(), dist.group.WORLD, {}
    for unit in MEANS:
        controller = AdaptiveKLController(1, 0.1, 10, unit=unit, group=world)
        with collectives() as made:
            if rank < 2:
                controller.observe(KL[rank, None], MASK[rank, None])
            results[unit] = controller.step(), controller.value
        assert made == ["c10d::allreduce_"]
    advantages = kl_penalized_advantages(torch.ones(1, 1), KL[rank, None], MASK[rank, None], 0.1, group=world)
    return results, advantages[0].tolist()


def test_sums_are_reduced_over_ranks_and_a_rank_may_have_nothing():
    results, advantages = zip(*on_ranks(3, _on_three_ranks), strict=True)
    assert list(results) == [{unit: (mean, 1.04) for unit, mean in MEANS.items()}] * 3
    torch.testing.assert_close(torch.tensor(advantages), torch.tensor([[1.15, 1, 1], [0.95] * 3, [1] * 3]))


def _leave_out_the_group():
    layer = torch.nn.Linear(2, 2)
    labels = torch.tensor([0])
    optimizer = torch.optim.SGD(layer.parameters())
    layer.bias.sum().backward()
    compiled = torch.compile(lambda *args, **kwargs: megatron_kl.score_logits(*args, **kwargs), backend="eager")
    calls = [
        (FixedKLController, [0.1], "group"),
        (AdaptiveKLController, [0.1, 0.1, 10], "group"),
        (PIKLController, [0.1, 0.1], "group"),
        (megatron_kl.RollingReference, [layer], "group"),
        (kl_penalized_advantages, [KL, KL, MASK, 0.1], "group"),
        (megatron_kl.scaled_step, [torch.amp.GradScaler(enabled=False), optimizer], "group"),
        (megatron_kl.score_logits, [torch.zeros(1, 2), labels], "tp_group"),
        (megatron_kl.score_hidden, [torch.zeros(1, 2), layer.weight, labels], "tp_group"),
    ]
    for function, arguments, name in calls:
        with pytest.raises(ValueError, match=f"{function.__name__} was called without {name}="):
            function(*arguments)
        with collectives() as made:
            function(*arguments, **{name: None})
        assert not made
    with pytest.raises(ValueError, match="without tp_group="):
        compiled(torch.zeros(1, 2), labels)


def test_a_job_of_several_ranks_must_name_its_groups():
    on_ranks(2, _leave_out_the_group)


def test_no_mask_counts_every_token():
    kl = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
    controller = FixedKLController(0.1, unit="sequence_sum")
    controller.observe(kl, None)
    assert controller.step() == 6
    advantages = kl_penalized_advantages(torch.ones(2, 1), kl, None, 0.1)
    torch.testing.assert_close(advantages, torch.tensor([[1.2, 1.1], [1.0, 0.7]]))


def test_nothing_nan_and_report_only_leave_the_coefficient():
    controller = AdaptiveKLController(0.1, 0.1, 1)
    assert controller.step() is None
    controller.observe(KL, torch.ones(3, 3))
    assert controller.step() is None
    controller.observe(KL, MASK)
    assert controller.step(update=False) == 2.5
    assert (controller.step(), controller.value) == (None, 0.1)


def test_one_update_at_most_halves_or_doubles_and_never_reaches_zero():
    controller = AdaptiveKLController(0.1, 0.1, 100)
    controller.update(0, 1024)
    assert controller.value == 0.05
    controller.update(9, 1024)
    assert controller.value == 0.1
    with pytest.warns(UserWarning, match="KL"):
        [controller.update(0, 1024) for _ in range(2000)]
    assert controller.value > 0


@pytest.mark.parametrize(("kl", "bound"), [(0.06, 1e-4), (0.14, 100)])
@pytest.mark.parametrize("horizon", [None, 10])
def test_default_bounds_warn_and_leave_no_windup(kl, bound, horizon):
    controller = make_controller(KLSettings(kl_coef=0.1, kl_target=0.1, kl_horizon=horizon), None)
    with pytest.warns(UserWarning, match="KL") as caught:
        [controller.update(kl, 10) for _ in range(500)]
    assert controller.value == pytest.approx(bound)
    assert ["sits at its bound" in str(warning.message) for warning in caught] == [True]
    controller.update(0.11 if kl < 0.1 else 0.09, 10)
    assert controller.value != pytest.approx(bound, rel=0.05)


@pytest.mark.parametrize("horizon", [None, 10])
def test_a_policy_that_does_not_move_is_named_and_moves_nothing(horizon):
    controller = make_controller(KLSettings(kl_coef=0.1, kl_target=0.1, kl_horizon=horizon), None)
    before = controller.state_dict()

    def run():
        for _ in range(200):
            controller.observe(torch.zeros(2, 3), None)
            assert controller.step() == controller.last_input == 0

    with pytest.warns(UserWarning, match="the policy doesn't move") as caught:
        run()
    assert len(caught) == 1
    assert controller.state_dict() == before


def test_a_target_out_of_reach_is_reported():
    controller = AdaptiveKLController(0.1, 0.1, 1e6)
    with pytest.warns(UserWarning, match="far below its target.*out of reach"):
        [controller.update(0.01, 1) for _ in range(100)]


def test_the_pi_rule():
    controller = PIKLController(1.0, 0.1, kp=2, ki=0.1)
    controller.update(0.12, 8)
    assert math.log(controller.value) == pytest.approx(0.1 * 2.5 * 0.2)
    controller.update(0.13, 8)
    slowness = 1 + 1 / 30
    level = 1.2 + 0.1 / (3 + (slowness - 1) / 4)
    change = 2 * slowness * math.log((level + 0.05) / 1.25)
    assert math.log(controller.value) == pytest.approx(0.1 * 2.5 * (0.2 + level - 1) + (1 + 3) * change)


@pytest.mark.parametrize("make", [lambda: AdaptiveKLController(0.1, 0.1, 100), lambda: PIKLController(0.1, 0.45)])
def test_a_resumed_controller_goes_on_alike(make):
    first, second = make(), make()
    for _ in range(10):
        first.update(0.5, 10)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert isinstance(first, PIKLController) or second.value == pytest.approx(0.12190, abs=1e-5)
    for controller in (first, second):
        controller.update(0.4, 10)
    assert first.value == second.value
    with pytest.raises(ValueError, match="format version 2"):
        second.load_state_dict({**first.state_dict(), "format_version": 2})


def test_a_clearly_negative_k1_names_the_sampling_settings(recwarn):
    controller = FixedKLController(0.1)
    controller.observe(torch.tensor([-0.5, 0.4, -0.1, 0.1]), torch.ones(4))
    assert controller.step() < 0
    assert not recwarn
    controller.observe(torch.full([8], -0.405), torch.ones(8))
    with pytest.warns(UserWarning, match="top-k, top-p, temperature"):
        controller.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdaptiveKLController(0, 0.1, 10), "coef"),
        (lambda: AdaptiveKLController(0.1, 0, 10), "target"),
        (lambda: AdaptiveKLController(0.1, 0.1, -1), "horizon"),
        (lambda: AdaptiveKLController(0.1, 0.1, 10, min_coef=0.2), "between"),
        (lambda: PIKLController(0.1, 0.1, ki=0), "ki"),
        (lambda: FixedKLController(math.nan), "coef"),
        (lambda: FixedKLController(0.1, unit="batch"), "token, sequence_mean"),
        (lambda: FixedKLController(0.1).observe(KL, MASK[0]), "shape"),
        (lambda: FixedKLController(0.1).observe(KL, MASK, importance_ratio=KL), "needs log_ratio"),
        (lambda: make_controller(KLSettings(kl_target=0.1, kl_rest="truncate"), None), "Use kl_rest tail"),
        (lambda: make_controller(KLSettings(kl_horizon=10), None), "set kl_target"),
    ],
)
def test_settings_that_cannot_work(make, message):
    with pytest.raises(ValueError, match=message):
        make()
