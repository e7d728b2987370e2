"""An estimator that a user registers from outside the package."""

import pytest
import torch

from megatron_kl import kl_estimate, register_estimator, score_hidden, score_logits
from megatron_kl.ops import divergences
from tests.support.scoring import BACKENDS, DEVICE


@pytest.fixture(autouse=True)
def _log_cosh(monkeypatch):
    monkeypatch.setattr(divergences, "DIVERGENCES", list(divergences.DIVERGENCES))
    register_estimator("log_cosh", value=lambda d: d.cosh().log(), slope=torch.tanh)


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_ops_give_its_value_and_gradient(backend):
    torch.manual_seed(0)
    hidden = torch.randn(6, 8, device=DEVICE, requires_grad=True)
    weight = torch.randn(40, 8, device=DEVICE)
    labels = torch.arange(6, device=DEVICE)
    ref = -torch.rand(6, device=DEVICE)
    wanted = ((hidden.double() @ weight.double().T).log_softmax(1).diagonal() - ref).cosh().log()
    (wanted_grad,) = torch.autograd.grad(wanted.sum(), hidden)
    options = {"ref_logprobs": ref, "estimator": "log_cosh", "backend": backend}
    for scores in (score_logits(hidden @ weight.T, labels, **options), score_hidden(hidden, weight, labels, **options)):
        torch.testing.assert_close(scores.kl, wanted.float())
        torch.testing.assert_close(torch.autograd.grad(scores.kl.sum(), hidden)[0], wanted_grad)


def test_it_has_a_plus_form_and_hides_masked_tokens():
    logprobs = torch.tensor([-1.0, torch.nan], requires_grad=True)
    kl = kl_estimate(logprobs, torch.tensor([-3.0, 0.0]), "Log_Cosh+", mask=torch.tensor([1, 0]))
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([1.3250027, 0])
    assert logprobs.grad.tolist() == [2, 0]


def test_registering_a_name_again_replaces_it():
    register_estimator("log_cosh", value=torch.square, slope=lambda d: 2 * d)
    assert kl_estimate(torch.tensor(-1.0), torch.tensor(-4.0), "log_cosh") == 9


@pytest.mark.parametrize(
    ("name", "value", "slope", "message"),
    [
        ("mine", torch.square, lambda d: d, "is -27.1 at d = -27.1, but its value's derivative is -54.2"),
        ("mine", lambda d: d.clamp(-5, 5), torch.ones_like, "its value's derivative is 0"),
        ("mine", torch.abs, lambda d: d / d.abs(), "slope of mine isn't finite at d = 0"),
        ("mine", lambda d: d.mul_(2), lambda d: 0 * d + 2, "changes its argument in place"),
        ("mine", lambda d: d.square().sum(), lambda d: 2 * d, "value of mine must return a tensor"),
        ("mine", lambda d: d, lambda d: 1, "slope of mine must return a tensor"),
        ("mine", lambda d: d.detach(), torch.ones_like, "computed from its argument"),
        ("mse", torch.square, lambda d: 2 * d, "already is an estimator named mse"),
        ("Mine+", torch.square, lambda d: 2 * d, "lower-case letters"),
    ],
)
def test_a_faulty_one_is_refused(name, value, slope, message):
    before = len(divergences.DIVERGENCES)
    with pytest.raises(ValueError, match=message):
        register_estimator(name, value=value, slope=slope)
    assert len(divergences.DIVERGENCES) == before
