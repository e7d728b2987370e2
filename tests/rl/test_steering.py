"""PI control steers by the true KL, whatever the estimator, and ignores what can't be one."""

import math

import pytest
import torch

from megatron_kl import AdaptiveKLController, FixedKLController, PIKLController, kl_estimate
from megatron_kl.rl import batch_kl

TOKENS = 2048


def sample(policy, reference, generator):
    """Logprobs of tokens drawn from `policy`, and the true KL."""
    drawn = torch.multinomial(policy.exp(), TOKENS, replacement=True, generator=generator).view(-1, 8)
    return policy[drawn], reference[drawn], (policy.exp() * (policy - reference)).sum().item()


def show(controller, logprobs, ref_logprobs, estimator, *, with_log_ratio=True):
    log_ratio = logprobs - ref_logprobs if with_log_ratio else None
    controller.observe(kl_estimate(logprobs, ref_logprobs, estimator), None, log_ratio=log_ratio)
    return controller.step()


@pytest.mark.parametrize("target", [1e-2, 1e-3, 1e-4])
@pytest.mark.parametrize(("estimator", "with_log_ratio"), [("k1", False), ("k1", True), ("abs", True)])
def test_the_true_kl_settles_on_target_and_the_coefficient_is_calm(target, estimator, with_log_ratio):
    generator = torch.Generator().manual_seed(0)
    logits, rewards = torch.randn(2, 50, dtype=torch.float64, generator=generator)
    controller, tilt, kls, coefs = PIKLController(1.0, target), 0.0, [], []
    for _ in range(300):
        tilt += 0.1 * (1 / controller.value - tilt)  # towards the optimum, reference * e^(rewards / coef)
        logprobs, ref_logprobs, kl = sample((logits + tilt * rewards).log_softmax(0), logits.log_softmax(0), generator)
        show(controller, logprobs, ref_logprobs, estimator, with_log_ratio=with_log_ratio)
        kls.append(kl)
        coefs.append(controller.value)
    assert torch.tensor(kls[150:]).mean() == pytest.approx(target, rel=0.05)
    assert (torch.tensor(coefs).log().diff().abs() > 0.69).float().mean() < 0.05


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "low_var_kl", "abs"])
@pytest.mark.parametrize(
    ("policy", "reference"),
    [
        ([0.5, 0.5], [0.49, 0.51]),  # k1 is all noise
        ([0.6, 0.4 - 1e-9, 1e-9], [0.3, 0.2, 0.5]),  # k3 never meets the token that holds most of its mean
        ([0.9, 0.1 - 5e-4, 5e-4], [0.3, 0.2, 0.5]),  # k3 meets it once or twice, or not at all
    ],
)
def test_the_input_is_near_the_true_kl_in_every_batch(estimator, policy, reference):
    generator, controller = torch.Generator().manual_seed(1), PIKLController(1.0, 0.1)
    inputs = []
    for _ in range(10):
        *logprobs, kl = sample(torch.tensor(policy).log(), torch.tensor(reference).log(), generator)
        mean = show(controller, *logprobs, estimator)
        assert mean == pytest.approx(kl_estimate(*logprobs, estimator).double().mean().item())
        inputs.append(controller.last_input)
    assert inputs == pytest.approx([kl] * 10, rel=0.1)
    assert controller.value != 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_another_samplers_tokens_give_the_policys_kl(estimator):
    policy = torch.tensor([0.7, 0.2, 0.1], dtype=torch.float64)
    reference = torch.tensor([0.3, 0.3, 0.4], dtype=torch.float64)
    sampler = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    drawn = torch.arange(3).repeat_interleave(torch.tensor([200, 300, 500]))[None]  # in the sampler's proportions
    kl = kl_estimate(policy.log()[drawn], reference.log()[drawn], estimator)
    ratios = {"log_ratio": (policy / reference).log()[drawn], "importance_ratio": (policy / sampler)[drawn]}
    controller = PIKLController(1.0, 0.1)
    controller.observe(kl, None, **ratios)
    assert controller.step() == pytest.approx(kl.mean().item())
    assert controller.last_input == pytest.approx((policy * (policy / reference).log()).sum().item())


@pytest.mark.parametrize(("unit", "expected"), [("token", 1 / 4), ("sequence_mean", 1 / 2), ("sequence_sum", 1 / 2)])
def test_the_input_is_in_the_controllers_unit(unit, expected):
    controller = PIKLController(1.0, 0.1, unit=unit)
    log_ratio = torch.tensor([[0.5, math.nan, math.inf], [0, 0, 0]])
    controller.observe(log_ratio.abs(), torch.tensor([[1, 0, 0], [1, 1, 1]]), log_ratio=log_ratio)
    controller.step()
    assert controller.last_input == pytest.approx(expected * (math.exp(-0.5) - 0.5))


@pytest.mark.filterwarnings("ignore:The mean KL estimate")
@pytest.mark.parametrize("impossible", [-0.405, -1e-6, math.nan, math.inf, -math.inf])
def test_an_impossible_measurement_moves_nothing(impossible):
    controller = PIKLController(0.1, 0.01)
    controller.update(0.2, 8)
    before = controller.state_dict()
    values = impossible * torch.linspace(-0.5, 2.5, 64)
    controller.update(impossible, 8)
    for log_ratio in (None, values):
        controller.observe(values, None, log_ratio=log_ratio)
        controller.step()
        assert controller.last_input is None
    assert controller.state_dict() == before


def test_the_2019_rule_answers_the_estimators_own_mean_as_verl_does():
    controller = AdaptiveKLController(0.1, 0.01, 100)
    values = torch.tensor([[-1.0, 0.9]] * 10)
    controller.observe(values, None, log_ratio=values)
    assert controller.step() == pytest.approx(-0.05)
    assert controller.value == pytest.approx(0.098)


def test_observe_copies_its_input_and_sums_a_long_batch_in_parts(monkeypatch):
    monkeypatch.setattr(batch_kl, "_MOST_WAITING", 500)
    controller = FixedKLController(0.1, unit="sequence_sum")
    buffer = torch.zeros(1, 301, dtype=torch.bfloat16, requires_grad=True)  # which can't hold the number 301
    for value in (1, 2, 6):
        buffer.data.fill_(value)
        controller.observe(buffer, None)
    buffer.data.zero_()
    assert controller.step() == 3 * 301
