import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_kl import kl_estimate

BASES = ["k1", "k2", "k3", "low_var_kl", "abs"]
NAMES = BASES + [f"{name}+" for name in BASES]


def value_and_grad(logprobs, ref, name, dtype=torch.float32, **options):
    logprobs = torch.tensor(logprobs, dtype=dtype, requires_grad=True)
    options = {key: torch.tensor(value, dtype=dtype) for key, value in options.items()}
    value = kl_estimate(logprobs, torch.tensor(ref, dtype=dtype), name, **options)
    value.sum().backward()
    return value.tolist(), logprobs.grad.tolist()


def by_definition(d, name):
    """(value, slope) at 60 digits."""
    with mpmath.workdps(60):
        d = mpmath.mpf(d)
        u = min(-d, 20)
        k3 = (mpmath.exp(u) - 1 - u, 1 - mpmath.exp(u))
        table = {"k1": (d, 1), "k2": (d * d / 2, d), "k3": k3, "abs": (abs(d), mpmath.sign(d))}
        value, slope = {**table, "low_var_kl": k3 if k3[0] <= 10 else (10, 0)}[name.rstrip("+")]
        return float(value), float(d if name.endswith("+") else slope)


@pytest.mark.parametrize("name", NAMES)
@given(exponent=st.floats(-12, 9), sign=st.sampled_from([-1, 1]))
def test_value_and_gradient_at_every_scale(name, exponent, sign):
    d = torch.tensor(sign * 10**exponent).item()
    (value,), (grad,) = value_and_grad([d], [0.0], name)
    assert (value, grad) == pytest.approx(by_definition(d, name), rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("shift", "k2_bias", "deviations"), [(0.1, 0.0025, (20, 1.42, 1.42)), (1.0, 0.25, (2, 1.73, 1.7))]
)
def test_schulmans_table(shift, k2_bias, deviations):
    torch.manual_seed(0)
    policy, reference = torch.distributions.Normal(0.0, 1.0), torch.distributions.Normal(shift, 1.0)
    x, true = policy.sample((4_000_000,)).double(), shift**2 / 2
    for name, deviation in zip(("k1", "k2", "k3"), deviations, strict=True):
        relative = kl_estimate(policy.log_prob(x), reference.log_prob(x), name) / true
        assert relative.std().item() == pytest.approx(deviation, rel=0.01)
        assert relative.mean().item() - 1 == pytest.approx(k2_bias * (name == "k2"), abs=4 * deviation / 2000)


@pytest.mark.parametrize(
    ("name", "sampler", "expected"),
    [("k1", None, 0), ("k3", None, 0.3), ("k2", None, 0.22181), ("k1+", None, 0.22181), ("k3+", [0.6, 0.4], 0.22181)],
)
def test_expected_gradient(name, sampler, expected):
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    drawn = torch.tensor(sampler or [0.8, 0.2])
    kl = kl_estimate(logits.log_softmax(0), torch.tensor([0.5, 0.5]).log(), name, old_logprobs=drawn.log())
    (drawn * kl).sum().backward()
    assert logits.grad[0].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("garbage", [-1e10, math.nan, -math.inf, math.inf])
def test_a_mask_hides_anything_and_is_no_weight(name, garbage):
    got = value_and_grad([-1, garbage], [-2, garbage], name, mask=[0.3, 0], old_logprobs=[-1, garbage])
    assert got == tuple([x[0], 0] for x in value_and_grad([-1], [-2], name))


@pytest.mark.parametrize("name", NAMES)
def test_extremes_stay_finite_and_nan_stays_nan(name):
    value, grad = value_and_grad([-1e9, 0, -30, -1], [0, -1e9, 0, math.nan], name, old_logprobs=[-2e9, -1e9, -60, -1])
    assert all(map(math.isfinite, value[:3] + grad[:3]))
    assert math.isnan(value[3])
    if name == "k3":
        assert 0 < value[2] <= math.exp(20)
        assert -math.exp(20) * 1.0001 <= grad[2] < 0


def test_dtypes_aliases_and_where_gradient_flows():
    logprobs, ref, old = (torch.tensor([-10.0], requires_grad=True) for _ in range(3))
    assert kl_estimate(torch.tensor([-10.03]), ref.bfloat16(), "KL").item() == pytest.approx(-0.03, abs=1e-5)
    assert kl_estimate(logprobs.half(), ref.half()).dtype == torch.float32
    assert kl_estimate(logprobs.double(), ref).dtype == torch.float64
    kl_estimate(logprobs, ref - 1, "Mse_KL+", old_logprobs=old).backward()
    assert (logprobs.grad.item(), ref.grad, old.grad) == (1, None, None)


@pytest.mark.parametrize(
    ("ref", "name", "message"),
    [
        (torch.zeros(2), "k4", "Valid: k1, k2, k3"),
        (torch.zeros(2), "k3++", "unknown"),
        (torch.zeros(2), "full", "needs logits"),
        (torch.zeros(2, 1), "k3", "shape"),
        (torch.zeros(2, dtype=torch.long), "k3", "dtype"),
    ],
)
def test_bad_input(ref, name, message):
    with pytest.raises(ValueError, match=message):
        kl_estimate(torch.zeros(2), ref, name)
