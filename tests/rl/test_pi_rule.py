"""PI control in closed loops with simple policies. Each has a target of 1, which a coefficient of 1 holds."""

import itertools
import json
import math
import random
import statistics

import pytest

from megatron_kl import AdaptiveKLController, PIKLController
from tests.support.oracle import _PI


class Adam:
    """One weight, which is pulled one way by the task and back by a KL of its square."""

    def __init__(self, lr):
        self.lr = lr
        self.weight = self.momentum = self.square = self.steps = 0

    def __call__(self, coef):
        kl = self.weight**2
        gradient = coef * self.weight - 1
        self.steps += 1
        self.momentum += 0.1 * (gradient - self.momentum)
        self.square += 0.001 * (gradient**2 + 1 - self.square)  # 1 stands for the gradient's noise
        scale = math.sqrt(self.square / (1 - 0.999**self.steps))
        self.weight -= self.lr * self.momentum / (1 - 0.9**self.steps) / scale
        return kl


class Lag:
    """At each step it goes `share` of the way to 1 / coefficient. The KL is that to the `power`."""

    def __init__(self, share, power=2):
        self.share = share
        self.power = power
        self.tilt = 0

    def __call__(self, coef):
        self.tilt += self.share * (1 / coef - self.tilt)
        return self.tilt**self.power


def run(controller, policy, steps, *, noise=0.03, seed=0):
    """The true KLs and the coefficients. The noise is log-normal, with a mean of 1."""
    generator = random.Random(seed)
    kls = []
    coefs = []
    for _ in range(steps):
        coefs.append(controller.value)
        kls.append(policy(controller.value))
        controller.update(kls[-1] * generator.lognormvariate(-(noise**2) / 2, noise), 1)
    return kls, coefs


def settling_step(kls):
    return max(step for step, kl in enumerate(kls) if abs(kl - 1) > 0.15) + 1


@pytest.mark.parametrize("start", [0.1, 10])
@pytest.mark.parametrize("lr", [0.07, 0.03, 0.01, 0.003, 0.001])
@pytest.mark.filterwarnings("error")
def test_it_peaks_below_one_and_a_half_targets_and_settles_twice_as_soon_as_the_2019_rule(lr, start):
    steps = int(8 / lr) + 400
    kls, _ = run(PIKLController(start, 1), Adam(lr), steps)
    assert max(kls) < 1.5
    rivals = [AdaptiveKLController(start, 1, horizon) for horizon in (5, 10, 20, 40)]
    with pytest.warns(UserWarning, match="KL"):
        best = min(settling_step(run(rival, Adam(lr), steps)[0]) for rival in rivals)
    assert 2 * settling_step(kls) <= best


@pytest.mark.parametrize("policy", [lambda: Adam(1e-2), lambda: Adam(1e-4), lambda: Lag(3e-4), lambda: Lag(1e-4, 1)])
@pytest.mark.filterwarnings("error")
def test_the_coefficient_is_not_lowered_while_the_kl_climbs(policy):
    kls, coefs = run(PIKLController(0.1, 1), policy(), 12000)
    climbing = next(step for step, kl in enumerate(kls) if kl > 0.4)
    assert min(coefs[:climbing]) == 0.1
    assert max(kls) < 1.5


@pytest.mark.parametrize("start", [0.1, 1.1, 1.3, 10])
@pytest.mark.parametrize("share", [1, 0.6])
def test_swings_die_down_where_the_policy_answers_within_a_batch(share, start):
    kls, coefs = run(PIKLController(start, 1), Lag(share), 300)
    assert all(abs(kl - 1) < 0.1 for kl in kls[150:])
    assert sum(abs(math.log2(after / before)) > 0.99 for before, after in itertools.pairwise(coefs[50:])) == 0


def test_it_holds_the_arithmetic_mean_of_a_noisy_input():
    kls, _ = run(PIKLController(0.1, 1), Adam(0.05), 4000, noise=0.7)
    assert statistics.fmean(kls[500:]) == pytest.approx(1, rel=0.08)  # holding the geometric mean would give 1.28


def _stubborn():
    """It is held at first, and then its KL grows to 5 whatever the coefficient."""
    held = Adam(0.07)
    return lambda coef: max(held(coef), min((held.steps - 150) / 20, 5))


@pytest.mark.filterwarnings("ignore:The KL")
@pytest.mark.parametrize(("policy", "steps"), [(_stubborn, 300), (lambda: lambda _: 5, 200)])
def test_it_backs_off_where_raising_does_not_lower_the_kl_and_tries_again_later(policy, steps):
    with pytest.warns(UserWarning, match="didn't bring the KL down"):
        _, coefs = run(PIKLController(0.5, 1, max_coef=500), policy(), 900)
    assert max(coefs[:steps]) == 500
    assert max(coefs[steps : steps + 400]) < 2
    assert max(coefs[steps + 400 :]) == 500


@pytest.mark.filterwarnings("ignore:The KL")
@pytest.mark.parametrize(("policy", "start"), [(lambda: Lag(0.003, 1), 0.003), (lambda: Adam(0.07), 0.003)])
def test_it_does_not_back_off_from_a_rise_that_works(policy, start):
    kls, _ = run(PIKLController(start, 1, max_coef=100), policy(), 1500)
    assert statistics.fmean(kls[-200:]) == pytest.approx(1, rel=0.05)


def test_a_kl_that_stays_low_at_any_coefficient_lowers_it_only_once():
    with pytest.warns(UserWarning, match="moves too little"):
        _, coefs = run(PIKLController(1, 1), lambda _: 0.02, 1000)
    assert min(coefs) == pytest.approx(0.02, rel=0.1)


def test_it_comes_down_from_a_coefficient_whose_own_instability_keeps_the_kl_up():
    kls, _ = run(PIKLController(10, 1), lambda coef: 0.25 if coef > 4 else coef**-2, 100)
    assert settling_step(kls) < 60


@pytest.mark.parametrize("start", [0.1, 10])
def test_against_the_oracle(start):
    controller, oracle, policy = PIKLController(start, 1), _PI(start), Adam(0.03)
    policy(start)
    for step in range(300):
        kl = policy(controller.value) * (1 + 0.05 * math.sin(step))
        expected = oracle.answer(controller.value, kl)
        controller.update(kl, 1)
        assert controller.value == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", [0.1, 10])
def test_a_resume_at_any_step_is_exact(start):
    whole, resumed, policy = PIKLController(start, 1), PIKLController(start, 1), _stubborn()
    for _ in range(400):
        state = json.loads(json.dumps(resumed.state_dict()))
        resumed = PIKLController(3, 1)
        resumed.load_state_dict(state)
        kl = policy(whole.value)
        for controller in (whole, resumed):
            controller.update(kl, 1)
        assert resumed.value == whole.value
    assert state["rule"]["paused_batches"]


@pytest.mark.parametrize("more", [{}, {"approach": {"haste": 0.8, "slope": -0.1, "last_error": 0.3}}])
def test_the_states_of_earlier_releases_go_on_from_their_coefficient(more):
    controller = PIKLController(1, 1)
    controller.load_state_dict({"format_version": 1, "value": 0.3, "base": 0.2, **more})
    controller.update(1, 1)
    assert controller.value == 0.3


@pytest.mark.parametrize("damage", [{"gain": math.nan}, {"base": None}, {"level": "1"}, {"mean": -1}, {"other": 1}])
def test_a_damaged_state_is_refused(damage):
    controller = PIKLController(1, 1)
    state = controller.state_dict()
    with pytest.raises(ValueError, match=f"damaged: its rule has {next(iter(damage))}"):
        controller.load_state_dict({**state, "value": 2.0, "rule": state["rule"] | damage})
    assert controller.state_dict() == state
